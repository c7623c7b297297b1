"""The plain loop: what Branches means, and what it falls back on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


class Loop(NamedTuple):
    modules: tuple[nn.Module, ...]
    dim: int | None

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.join([module(x) for module, x in self.pairs(inputs)])

    def pairs(self, inputs: Sequence[Any]) -> list[tuple[nn.Module, Any]]:
        if len(inputs) == 1:
            return [(module, inputs[0]) for module in self.modules]
        return list(zip(self.modules, inputs, strict=True))

    def join(self, outputs: list[Any]) -> Any:
        return tuple(outputs) if self.dim is None else torch.cat(outputs, self.dim)
