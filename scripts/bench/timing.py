"""Timing a run, and checking what it gave."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import click
import torch
from torch import Tensor

from stepline.supervisor import mps

T = TypeVar("T")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05, "float16": 0.01}


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """`work` must return only once its results are on the host."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def fastest(work: Callable[[], T], runs: int) -> tuple[float, T]:
    return min((timed(work) for _ in range(runs)), key=lambda run: run[0])


def gpu_seconds(launch: Callable[[], object], repeats: int) -> float:
    """The mean time of a call that only queues work on the GPU, with the wait for that work."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def check(name: str, outputs: Sequence[Tensor], expected: Sequence[Tensor], dtype: str) -> float:
    """The largest relative error of any query."""
    worst = 0.0
    for output, wanted in zip(outputs, expected, strict=True):
        if output.shape != wanted.shape:
            raise click.ClickException(f"{name}: an output has shape {list(output.shape)}, not {list(wanted.shape)}")
        error = float((output.float() - wanted).norm() / wanted.float().norm())
        if not error <= TOLERANCE[dtype]:
            raise click.ClickException(f"{name}: an output is wrong, by {error:.1e}")
        worst = max(worst, error)
    return worst


class Expected:
    """As `check`, for gigabytes of `[steps, features]` outputs: the right ones stay on `device`, in large blocks."""

    _BLOCK = 256

    def __init__(self, outputs: Sequence[Tensor], device: str, tolerance: float) -> None:
        self._device, self._tolerance = device, tolerance
        self._shapes, self._blocks = [output.shape for output in outputs], self._join(outputs)

    def check(self, name: str, outputs: Sequence[Tensor], count: int | None = None) -> float:
        """`count` says that these are the outputs of only the first so many queries."""
        shapes = self._shapes[:count]
        if [output.shape for output in outputs] != shapes:
            raise click.ClickException(f"{name}: the outputs differ in number or in shape")
        pairs = [(got, want[: len(got)]) for got, want in zip(self._join(outputs), self._blocks, strict=False)]
        lengths = torch.tensor([shape[0] for shape in shapes], device=self._device)

        def squares(blocks: Iterable[Tensor]) -> Tensor:
            by_step = torch.cat([block.float().square().sum(1) for block in blocks])
            return torch.segment_reduce(by_step, "sum", lengths=lengths)

        wrong, size = squares(got - want.float() for got, want in pairs), squares(want for _, want in pairs)
        error = float((wrong / size).max().sqrt())
        if not error <= self._tolerance:
            raise click.ClickException(f"{name}: an output is wrong, by {error:.1e}")
        return error

    def _join(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        def join(start: int) -> Tensor:
            return torch.cat(outputs[start : start + self._BLOCK]).to(self._device)

        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(join, range(0, len(outputs), self._BLOCK)))


def share_mps(stack: ExitStack, folder: Path) -> None:
    """One MPS daemon for all the processes that start from now on, until the stack closes."""
    if DEVICE == "cuda" and mps.is_installed() and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        stack.callback(mps.Daemon(folder, {}).stop)
        os.environ.update(mps.pipe_environment(folder))


def verdict(speedup: float, target: float | None) -> str:
    if target is None:
        return f"{speedup:.2f}x"
    return f"{speedup:.2f}x, target {target:.2g}x: {'met' if speedup >= target else 'MISSED'}"


def hardware() -> str:
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, torch {torch.__version__}"
