"""One call of a cell or a linear layer, in the form that every backend takes."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Kind = Literal["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "linear"]

GATES: dict[Kind, int] = {"lstm_cell": 4, "gru_cell": 3, "rnn_tanh_cell": 1, "rnn_relu_cell": 1, "linear": 1}


class Weights(NamedTuple):
    """Named and ordered as in `torch.lstm_cell`. A linear layer has only the input's half."""

    w_ih: Tensor
    w_hh: Tensor | None = None
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None


def fits(kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> bool:
    """Whether the call is well formed and of one type. Any other is left to torch, which broadcasts or explains."""
    tensors = x, *weights, *state
    if not all(tensor is None or is_ordinary(tensor) for tensor in tensors):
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


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
