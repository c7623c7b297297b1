"""One call of a cell or a linear layer, in the form that every backend takes."""

from typing import Literal, NamedTuple

from torch import Tensor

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
    if x.dim() != 2 or weights.w_ih.dim() != 2 or len(state) != {"linear": 0, "lstm_cell": 2}.get(kind, 1):
        return False
    (batch, inputs), rows = x.shape, weights.w_ih.shape[0]
    width, extra = divmod(rows, GATES[kind])
    if extra or not (batch and inputs and width):
        return False
    shapes = (rows, inputs), (rows, width), (rows,), (rows,), (batch, width), (batch, width)
    dtype, device = x.dtype, x.device
    return all(
        tensor is None or (tensor.shape == shape and tensor.dtype == dtype and tensor.device == device)
        for tensor, shape in zip((*weights, *state), shapes, strict=False)
    )
