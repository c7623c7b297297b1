"""Time Shared beside eager threads and a graph and stream for each thread. Needs a GPU and torchvision.

python scripts/bench/shared.py [CASE ...]

Each thread sends one image at a time, and has its result on the host before it sends the next. The graphs are
timed on the model as it is, and under "tuned" on a channels-last copy. "error" is how far Shared's outputs lie from
those of the eager model on one image, and "batched" how far the eager model's own do in a batch.
"""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import torch
import torchvision
from baselines import capture
from timing import hardware
from torch import Tensor, nn
from turns import take_turns

from stepline import Shared

Caller = Callable[[Tensor], Tensor]

# The model, an image's side, and the numbers of threads. The last two were not tuned on.
CASES = {
    "resnet18": (torchvision.models.resnet18, 224, (1, 5, 32)),
    "resnet50": (torchvision.models.resnet50, 160, (1, 12)),
    "mobilenet": (torchvision.models.mobilenet_v3_small, 192, (3, 48)),
}


def eager(model: Caller) -> Caller:
    return torch.no_grad()(lambda x: model(x).cpu())


def own_graph(model: nn.Module, example: Tensor) -> Caller:
    """The caller must keep `model`, whose weights the graph reads."""
    stream, static = torch.cuda.Stream(), example.clone()
    with torch.no_grad():
        graph, output = capture(lambda: model(static), stream)

    def call(x: Tensor) -> Tensor:
        with torch.cuda.stream(stream):
            static.copy_(x)
            graph.replay()
            return output.cpu()

    return call


def measure(callers: list[Caller], images: Tensor, expected: Tensor, seconds: float = 0.15) -> tuple[float, float]:
    """Microseconds per image, as the median of three rounds after a first, and the largest relative error."""
    start_line, answers, inputs = threading.Barrier(len(callers)), [], list(images)

    def work(thread: int) -> tuple[float, int]:
        start_line.wait()
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            index = (thread + count) % len(images)
            answers.append((index, callers[thread](inputs[index])))
            count += 1
        return start, count

    rounds = []
    with ThreadPoolExecutor(len(callers)) as pool:
        for _ in range(4):
            starts, counts = zip(*pool.map(work, range(len(callers))), strict=True)
            rounds.append((time.perf_counter() - min(starts)) / sum(counts))
    indices, found = zip(*answers, strict=True)
    return 1e6 * statistics.median(rounds[1:]), relative_error(torch.cat(found), expected[list(indices)])


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm(dim=1).max() / expected.norm(dim=1).mean()).item()


def prepare(case: str) -> tuple[nn.Module, Tensor, Tensor]:
    make, side, _ = CASES[case]
    model, images = make().cuda(), torch.randn(64, 1, 3, side, side, device="cuda")
    with torch.no_grad():
        for _ in range(30):  # Without real statistics, an untrained net gives every image nearly the same output.
            model(images[:, 0])
        return model.eval(), images, torch.cat([model(x) for x in images]).cpu()


def run_case(case: str, wait: Callable[[], None]) -> None:
    (model, images, expected), crowds = prepare(case), CASES[case][2]
    with torch.no_grad():
        batched = relative_error(model(images[:, 0]).cpu(), expected)
    turned = deepcopy(model).to(memory_format=torch.channels_last)
    graphs = [[own_graph(each, images[0]) for _ in range(max(crowds))] for each in (model, turned)]
    with Shared(model) as shared:  # This warms up cuDNN. The timed one is new, and chooses its layout on an idle GPU.
        shared(images[0]).cpu()
    wait()
    with Shared(model) as shared:
        shared(images[0])
        ways = [[eager(model)] * max(crowds), *graphs, [lambda x: shared(x).cpu()] * max(crowds)]
        for threads in crowds:
            *others, (ours, error) = (measure(callers[:threads], images, expected) for callers in ways)
            times = "".join(f"{each:8.0f}" for each, _ in others)
            gains = "".join(f"{each / ours:7.2f}x" for each, _ in others)
            print(f"{case:10}{threads:7}{times}{ours:8.0f}{gains}{error:8.0e}{batched:8.0e}")


def main() -> None:
    print(f"{hardware()}, µs per image")
    print("case      threads   eager  graphs   tuned  Shared  /eager /graphs  /tuned   error batched", flush=True)
    take_turns(partial(run_case, case) for case in sys.argv[1:] or CASES)


if __name__ == "__main__":
    main()
