"""Timing a run, and checking what it gave."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import click
import torch
from torch import Tensor

T = TypeVar("T")

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05, "float16": 0.01}


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """`work` must return only once its results are on the host."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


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


def hardware() -> str:
    return f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"
