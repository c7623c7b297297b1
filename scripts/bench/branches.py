"""Time Branches beside the plain loop and make_graphed_callables, through the module call. Needs a GPU.

python scripts/bench/branches.py [CASE ...]
python scripts/bench/branches.py --compiled convs nets    # beside Inductor, at a batch that the GPU's time sets
"""

import statistics
import time
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import product

import click
import torch
from timing import hardware
from torch import Tensor, nn
from turns import take_turns

from stepline import Branches

Step = Callable[[], list[Tensor]]


class Loop(nn.ModuleList):
    def __init__(self, modules: list[nn.Module], dim: int | None) -> None:
        super().__init__(modules)
        self.dim = dim

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = [module(inputs[index % len(inputs)]) for index, module in enumerate(self)]
        return tuple(outputs) if self.dim is None else torch.cat(outputs, self.dim)


def convs(channels: int, filters: int, length: int, kernels: tuple[int, ...], activation: type) -> list[nn.Module]:
    return [nn.Sequential(nn.Conv1d(channels, filters, k), activation(), nn.MaxPool1d(length - k + 1)) for k in kernels]


def net(channels: int = 1, first: int = 10, second: int = 20, side: int = 4) -> nn.Module:
    features = [nn.Conv2d(channels, first, 5), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(second * side**2, 100), nn.ReLU(), nn.Linear(100, 10))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(128, 200), nn.LayerNorm(200), nn.GELU(), nn.Linear(200, 64))


# The modules, one sample's shape, the number of inputs, dim, and the batch sizes. The last four were not tuned on.
CASES = {
    "convs": (lambda: convs(50, 64, 21, (3, 4, 5, 6), nn.Tanh), (50, 21), 1, 1, (1, 64, 2048, 16384)),
    "nets": (lambda: [net() for _ in range(4)], (1, 28, 28), 1, None, (64, 2048)),
    "nets-own-inputs": (lambda: [net() for _ in range(4)], (1, 28, 28), 4, None, (64, 2048)),
    "net-repeated": (lambda: [net()] * 4, (1, 28, 28), 4, None, (64, 2048)),
    "text-convs": (lambda: convs(300, 100, 57, (3, 4, 5), nn.ReLU), (300, 57), 1, 1, (50, 2048)),
    "long-convs": (lambda: convs(128, 192, 90, (2, 3, 7), nn.ReLU), (128, 90), 1, 1, (32, 2048)),
    "colour-nets": (lambda: [net(3, 6, 16, 5) for _ in range(3)], (3, 32, 32), 1, None, (100, 1500)),
    "mlps": (lambda: [mlp() for _ in range(6)], (128,), 1, 1, (64, 2048)),
    "wide-layers": (lambda: [nn.Linear(2048, 2048) for _ in range(2)], (2048,), 2, None, (1, 4096)),
}


def step_of(model: nn.Module, inputs: tuple[Tensor, ...], training: bool) -> Step:
    parameters, seeds = list(model.parameters()), []

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(training):
            result = model(*inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        if not training:
            return outputs
        if not seeds:
            generator = torch.Generator("cuda").manual_seed(0)
            seeds.extend(torch.randn(y.shape, device="cuda", generator=generator) for y in outputs)
        for parameter in parameters:
            parameter.grad = None
        torch.autograd.backward(outputs, seeds)
        return outputs + [parameter.grad for parameter in parameters]

    return step


def microseconds(steps: dict[str, Step]) -> tuple[dict[str, float], dict[str, list[Tensor]]]:
    """Medians of five interleaved rounds, and each one's last results."""
    times, results = {name: [] for name in steps}, {}
    for _ in range(6):
        for name, step in steps.items():
            calls = max(3, int(0.015 / times[name][-1])) if times[name] else 6
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                results[name] = step()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: 1e6 * statistics.median(values[1:]) for name, values in times.items()}, results


def steps_of(case: str, batch: int, training: bool) -> tuple[dict[str, Step], Branches]:
    make, shape, count, dim, _ = CASES[case]
    torch.manual_seed(0)
    modules = [module.cuda().requires_grad_(training) for module in make()]
    inputs = tuple(torch.randn(batch, *shape, device="cuda") for _ in range(count))
    with warnings.catch_warnings(action="ignore"):  # About its own streams and, in inference, its empty backward.
        graphed = torch.cuda.make_graphed_callables(Loop(deepcopy(modules), dim), tuple(x.clone() for x in inputs))
    # The loop has the very same weights, since where they lie decides how much of them the card's cache keeps.
    models = {"loop": Loop(modules, dim), "graphed": graphed, "ours": Branches(modules, dim)}
    return {name: step_of(model, inputs, training) for name, model in models.items()}, models["ours"]


def measure(case: str, batch: int, training: bool) -> str:
    steps, branches = steps_of(case, batch, training)
    times, results = microseconds(steps)
    error = max((a - b).norm() / b.norm() for a, b in zip(results["ours"], results["loop"], strict=True))
    return (
        f"{case:16}{batch:6} {'train' if training else 'infer'}{times['loop']:8.0f}{times['graphed']:8.0f}"
        f"{times['ours']:9.0f}{times['loop'] / times['ours']:7.2f}x{times['graphed'] / times['ours']:7.2f}x"
        f"{error:8.0e}  {branches.explain()[-1].partition(': ')[2]}"
    )


def run_case(case: str, wait: Callable[[], None]) -> None:
    rows = [(batch, training) for batch in CASES[case][-1] for training in (False, True)]
    for row in rows:  # This compiles the kernels. The timed Branches are new ones, which choose on an idle GPU.
        step = steps_of(case, *row)[0]["ours"]
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    wait()
    for row in rows:
        print(measure(case, *row))


def run_beside_inductor(case: str, training: bool, wait: Callable[[], None]) -> None:
    make, shape, count, dim, batches = CASES[case]
    batch, modules = min(2048, batches[-1]), [module.cuda().requires_grad_(training) for module in make()]
    inputs = tuple(torch.randn(batch, *shape, device="cuda") for _ in range(count))
    compiled = step_of(torch.compile(Loop(deepcopy(modules), dim), mode="reduce-overhead"), inputs, training)
    for step in (compiled, step_of(Branches(modules, dim), inputs, training)):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    wait()
    times, results = microseconds({"compiled": compiled, "ours": step_of(Branches(modules, dim), inputs, training)})
    error = max((a - b).norm() / b.norm() for a, b in zip(results["ours"], results["compiled"], strict=True))
    print(
        f"{case:16}{batch:6} {'train' if training else 'infer'}{times['compiled']:9.0f}{times['ours']:9.0f}"
        f"{times['compiled'] / times['ours']:9.2f}x{error:7.0e}"
    )


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--compiled", is_flag=True, help="Compare with the loop under torch.compile, in CUDA graphs.")
def main(cases: tuple[str, ...], compiled: bool) -> None:
    print(f"{hardware()}, µs per call")
    if compiled:
        print(f"{'case':16} batch       compiled Branches /compiled  error", flush=True)
        take_turns(partial(run_beside_inductor, *each) for each in product(cases or CASES, (False, True)))
    else:
        print(f"{'case':16} batch         loop graphed Branches   /loop /graphed  error  runs as", flush=True)
        take_turns(partial(run_case, case) for case in cases or CASES)


if __name__ == "__main__":
    main()
