"""What the CPU and GPU backends share: the form of a call of a layer, and the cache of packed weights."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from stepline.workers.torch_internals import version
from stepline.workers.values import is_plain

T = TypeVar("T")

Kind = Literal["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "linear"]

GATES: dict[Kind, int] = {"lstm_cell": 4, "gru_cell": 3, "rnn_tanh_cell": 1, "rnn_relu_cell": 1, "linear": 1}

# The limit on a process's packed weights. Layers past it are left to torch, so a large model is not held twice.
BUDGET_BYTES = 512 * 2**20


class Weights(NamedTuple):
    """A layer's parameters, named and ordered as in `torch.lstm_cell`. A linear layer has only the input's."""

    w_ih: Tensor
    w_hh: Tensor | None = None
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None


def fits(kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> bool:
    """Whether the call is well formed and of one type. Any other is left to torch, which broadcasts or explains."""
    tensors = x, *weights, *state
    if not all(tensor is None or is_plain(tensor) for tensor in tensors):
        return False
    if x.dim() != 2 or weights.w_ih.dim() != 2 or len(state) != {"linear": 0, "lstm_cell": 2}.get(kind, 1):
        return False
    (batch, inputs), rows = x.shape, len(weights.w_ih)
    width, extra = divmod(rows, GATES[kind])
    if extra or not (batch and inputs and width):
        return False
    shapes = x.shape, (rows, inputs), (rows, width), (rows,), (rows,), (batch, width), (batch, width)
    dtype, device = x.dtype, x.device
    return all(
        tensor is None or (tensor.shape == shape and tensor.dtype == dtype and tensor.device == device)
        for tensor, shape in zip(tensors, shapes, strict=False)
    )


@dataclass
class _Entry:
    stamp: list[tuple[int, int]]
    packed: Any
    size: int


_entries: dict[tuple[object, ...], _Entry] = {}


def packed_copy(weights: Weights, form: object, size: int, pack: Callable[[], T | None]) -> T | None:
    """The cached result of `pack`, which has about `size` bytes. None where a copy could go stale or would not fit.

    A copy is made once, shared by the whole process, and freed with the parameters. Only parameters count as constant,
    since pruning and weight norm compute a new tensor for each call.
    """
    present = [tensor for tensor in weights if tensor is not None]
    if any(type(tensor) is not nn.Parameter for tensor in present):
        return None
    key = (form, *map(id, weights))
    stamp = [(tensor.data_ptr(), version(tensor)) for tensor in present]
    if entry := _entries.get(key):
        # A stale copy stays allocated, because a captured graph may still read it.
        return entry.packed if entry.stamp == stamp else None
    if weights.w_ih.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    # The copy counts twice, to leave room for the temporaries of packing.
    if 2 * size + sum(entry.size for entry in list(_entries.values())) > BUDGET_BYTES:
        return None
    packed = pack()
    _entries[key] = _Entry(stamp, packed, 0 if packed is None else size)
    for tensor in present:
        weakref.finalize(tensor, _entries.pop, key, None)
    return packed
