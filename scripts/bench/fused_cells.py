"""Times two recurrent models on one GPU, with plain and with fused cells. No scheduler, input or output.

python scripts/bench/fused_cells.py                          # the shapes of docs/performance.md, and more
python scripts/bench/fused_cells.py gru,float16,768,2,100    # cell, dtype, width, layers, batch
python scripts/bench/fused_cells.py --eviction               # what the cache hint gains
"""

import copy
import statistics
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import click
import torch
from baselines import capture
from timing import DEVICE, gpu_seconds, hardware
from torch import Tensor, nn

from stepline.workers.compile.fuse import Fuser

STEPS = 16
CASES = [
    *(f"lstm,bfloat16,1024,3,{batch}" for batch in (1, 16, 64, 256, 1024, 4096)),
    *(f"lstm,float32,1024,3,{batch}" for batch in (1, 64, 256, 1024)),
    "lstm,bfloat16,1000,3,64",
    "lstm,bfloat16,200,2,64",
    "gru,bfloat16,512,1,64",
    "gru,float32,512,1,64",
    # Shapes that the tiles were not chosen on.
    "gru,bfloat16,1024,3,256",
    "gru,float16,768,2,100",
    "lstm,float16,2048,2,48",
    "lstm,bfloat16,650,2,700",
    "lstm,float32,300,2,20",
]
EVICTION_CASES = ["lstm,bfloat16,1024,3,64", "lstm,bfloat16,1024,3,256", "lstm,float32,1024,3,64"]


class Stack(nn.Module):
    """Cells and a linear head, whose output is added to the next input."""

    def __init__(self, cell: str, width: int, layers: int) -> None:
        super().__init__()
        self.cells = nn.ModuleList({"lstm": nn.LSTMCell, "gru": nn.GRUCell}[cell](width, width) for _ in range(layers))
        self.head = nn.Linear(width, width)

    def forward(self, xs: Tensor) -> Tensor:
        y = torch.zeros_like(xs[0])
        states = [(y, y) if isinstance(cell, nn.LSTMCell) else y for cell in self.cells]
        for x in xs:
            x = x + y
            for i, cell in enumerate(self.cells):
                states[i] = cell(x, states[i])
                x = states[i][0] if isinstance(cell, nn.LSTMCell) else states[i]
            y = self.head(x).tanh()
        return y


class Replay:
    """A model's steps as a CUDA graph, with a stream of its own."""

    def __init__(self, model: Stack, xs: Tensor, mode: AbstractContextManager[object]) -> None:
        self.stream = torch.cuda.Stream()
        with mode:
            self.graph, self.output = capture(lambda: model(xs), self.stream)


def step_time(*replays: Replay) -> float:
    """Microseconds per step with these graphs running at once: the median of 5 runs of about 20 ms."""

    def launch() -> None:
        for replay in replays:
            with torch.cuda.stream(replay.stream):
                replay.graph.replay()

    repeats = max(2, round(0.02 / gpu_seconds(launch, 2)))
    return statistics.median(gpu_seconds(launch, repeats) for _ in range(5)) / STEPS * 1e6


def build(case: str) -> tuple[str, list[Stack], Tensor]:
    """The start of the case's row in the table, its two models, and their input."""
    cell, dtype, width, layers, batch = case.split(",")
    with torch.device("cuda"):
        models = [Stack(cell, int(width), int(layers)).to(getattr(torch, dtype)) for _ in range(2)]
        xs = torch.randn(STEPS, int(batch), int(width), dtype=getattr(torch, dtype))
    return f"| {cell} {dtype} {layers} x {width} | {batch}", models, xs


def measure(case: str) -> str:
    label, models, xs = build(case)
    plain = [Replay(model, xs, nullcontext()) for model in models]
    fused = [Replay(model, xs, Fuser(xs.device, neighbours=1)) for model in models]
    alone = Replay(models[0], xs, Fuser(xs.device))
    series, streams, together = 2 * step_time(plain[0]), step_time(*plain), step_time(*fused)

    exact = copy.deepcopy(models[0]).double()(xs.double())
    plain_error, fused_error = (((r.output - exact).norm() / exact.norm()).item() for r in (plain[0], fused[0]))
    if not fused_error < max(1e-5, 2 * plain_error):
        raise click.ClickException(f"{case}: the fused error is {fused_error:.1e}, the plain one {plain_error:.1e}")
    return (
        f"{label} | {series:.0f} | {streams:.0f} | {together:.0f} "
        f"| {series / together:.2f} | {streams / together:.2f} | {step_time(alone):.0f} "
        f"| {plain_error:.0e} | {fused_error:.0e} |"
    )


def measure_eviction(case: str) -> str:
    """Time the fused pair with and without the cache hint. They take turns, so a drifting clock affects both."""
    label, models, xs = build(case)
    hinted = [Replay(model, xs, Fuser(xs.device, neighbours=1)) for model in models]
    with patch("stepline.workers.compile.kernels.eviction.with_weight_policy", return_value=None):
        unhinted = [Replay(model, xs, Fuser(xs.device, neighbours=1)) for model in models]
    rounds = [(step_time(*hinted), step_time(*unhinted)) for _ in range(3)]
    with_hint, without = map(statistics.median, zip(*rounds, strict=True))
    return f"{label} | {with_hint:.1f} | {without:.1f} | {without / with_hint:.2f} |"


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--eviction", is_flag=True, help="Time the fused models with and without the cache hint.")
def main(cases: tuple[str, ...], eviction: bool) -> None:
    if DEVICE != "cuda":
        raise click.ClickException("this benchmark needs a GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{hardware()}; microseconds per step\n")
    if eviction:
        header, row, cases = "With the hint | Without | x", measure_eviction, cases or tuple(EVICTION_CASES)
    else:
        header = "Series | Streams | Fused | x series | x streams | One, fused | Plain error | Fused error"
        row, cases = measure, cases or tuple(CASES)
    print(f"| Model | Batch | {header} |\n" + "|---" * (header.count("|") + 3) + "|")
    for case in cases:
        print(row(case), flush=True)


if __name__ == "__main__":
    main()
