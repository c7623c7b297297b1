"""Packed copies of weights: made once, shared by the whole process, and freed with the parameters."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from stepline.workers.kernels.layer import Weights

T = TypeVar("T")

# Per process. Layers past it run as plain operations, so a large model is not held twice.
BUDGET_BYTES = 512 * 2**20


@dataclass
class _Entry:
    stamp: list[tuple[int, int]]
    packed: Any
    size: int


_entries: dict[tuple[object, ...], _Entry] = {}


def packed_copy(weights: Weights, form: object, size: int, pack: Callable[[], T | None]) -> T | None:
    """The result of `pack`, about `size` bytes, or None where a copy could go stale or would not fit.

    Only parameters count as constant: pruning and weight norm compute a new tensor for each call.
    """
    present = [tensor for tensor in weights if tensor is not None]
    if any(type(tensor) is not nn.Parameter for tensor in present):
        return None
    key = (form, *map(id, weights))
    stamp = [(tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in present]
    if entry := _entries.get(key):
        # A stale copy stays allocated, because a captured graph may still read it.
        return entry.packed if entry.stamp == stamp else None
    if weights.w_ih.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    # Twice its size, to leave room for the temporaries of packing.
    if 2 * size + sum(entry.size for entry in list(_entries.values())) > BUDGET_BYTES:
        return None
    packed = pack()
    _entries[key] = _Entry(stamp, packed, 0 if packed is None else size)
    for tensor in present:
        weakref.finalize(tensor, _entries.pop, key, None)
    return packed
