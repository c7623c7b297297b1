"""Handing out what a graph computed. These run at every call, where microseconds count."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

Rebuild = Callable[[Sequence[Any]], Any]


def flatten(result: Any) -> tuple[list[Any], Rebuild]:
    """The result's leaves, and a function that puts others in their places."""
    leaves, nest = tree_flatten(result)
    if nest.is_leaf():
        return leaves, itemgetter(0)
    if type(result) is tuple and all(isinstance(item, Tensor) for item in result):
        return leaves, tuple
    return leaves, nest.unflatten


def fresh_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Clones, made by one kernel where torch can."""
    if len(tensors) > 1 and all(map(Tensor.is_floating_point, tensors)):
        return list(torch._foreach_mul(tuple(tensors), 1))
    return [tensor.clone() for tensor in tensors]
