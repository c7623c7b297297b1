"""The plain loop: what Branches means, and what it falls back on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


def run_loop(modules: Iterable[nn.Module], dim: int | None, inputs: Sequence[Any]) -> Any:
    count = len(inputs)
    return join([module(inputs[index % count]) for index, module in enumerate(modules)], dim)


def join(outputs: list[Any], dim: int | None) -> Any:
    return tuple(outputs) if dim is None else torch.cat(outputs, dim)


class Loop(NamedTuple):
    modules: tuple[nn.Module, ...]
    dim: int | None

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return run_loop(self.modules, self.dim, inputs)

    def pairs(self, inputs: Sequence[Any]) -> list[tuple[nn.Module, Any]]:
        return [(module, inputs[index % len(inputs)]) for index, module in enumerate(self.modules)]
