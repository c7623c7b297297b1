"""Time Shared beside eager threads and a graph and stream for each thread. Needs a GPU and torchvision.

python scripts/bench_shared.py [CASE ...]

Each thread sends one image at a time, and has its result on the host before it sends the next.
"""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import torchvision
from torch import Tensor, nn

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
    stream, graph, static = torch.cuda.Stream(), torch.cuda.CUDAGraph(), example.clone()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        model(static)
        graph.capture_begin()
        output = model(static)
        graph.capture_end()

    def call(x: Tensor) -> Tensor:
        with torch.cuda.stream(stream):
            static.copy_(x)
            graph.replay()
            return output.cpu()

    return call


def measure(callers: list[Caller], images: Tensor, expected: Tensor, seconds: float = 0.2) -> tuple[float, float]:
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
    error = (torch.cat(found) - expected[list(indices)]).norm(dim=1).max() / expected.norm(dim=1).mean()
    return 1e6 * statistics.median(rounds[1:]), error.item()


def prepare(case: str) -> tuple[nn.Module, Tensor, Tensor]:
    make, side, _ = CASES[case]
    model, images = make().cuda(), torch.randn(64, 1, 3, side, side, device="cuda")
    with torch.no_grad():
        for _ in range(30):  # Without real statistics, an untrained net gives every image nearly the same output.
            model(images[:, 0])
        return model.eval(), images, torch.cat([model(x) for x in images]).cpu()


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, µs per image")
    print("case      threads   eager  graphs  Shared  /eager /graphs   error")
    for case in sys.argv[1:] or CASES:
        model, images, expected = prepare(case)
        graphs = [own_graph(model, images[0]) for _ in range(max(CASES[case][2]))]
        with Shared(model) as shared:
            start = time.perf_counter()
            shared(images[0])
            first_call = time.perf_counter() - start
            for threads in CASES[case][2]:
                sides = ([eager(model)] * threads, graphs[:threads], [lambda x: shared(x).cpu()] * threads)
                (plain, _), (graphed, _), (ours, error) = (measure(side, images, expected) for side in sides)
                print(
                    f"{case:10}{threads:7}{plain:8.0f}{graphed:8.0f}{ours:8.0f}"
                    f"{plain / ours:7.1f}x{graphed / ours:7.2f}x{error:8.0e}",
                    flush=True,
                )
            print(f"  first call {first_call:.1f} s; {shared.explain()[0]}")


if __name__ == "__main__":
    main()
