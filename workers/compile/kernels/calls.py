"""Reads a call of one of torch's recurrent operations as a list of cells, one for each layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.workers.compile.kernels.layer import Kind, Weights

_CELLS: dict[Any, Kind] = {
    torch.lstm_cell: "lstm_cell",
    torch.gru_cell: "gru_cell",
    torch.rnn_tanh_cell: "rnn_tanh_cell",
    torch.rnn_relu_cell: "rnn_relu_cell",
}
_STACKS: dict[Any, Kind] = {
    torch.lstm: "lstm_cell",
    torch.gru: "gru_cell",
    torch.rnn_tanh: "rnn_tanh_cell",
    torch.rnn_relu: "rnn_relu_cell",
}

CellState = tuple[Tensor, ...]
"""`(h, c)` or `(h,)`, each `[n, width]`."""


class Recurrence(NamedTuple):
    """One step of a cell, or of an `nn.LSTM`, `nn.GRU` or `nn.RNN`."""

    kind: Kind
    x: Tensor
    states: list[CellState]
    weights: list[Weights]
    time: int | None
    """The dimension of the single step in a stack's input and output. None for a cell."""

    def through_layers(self, cell: Callable[[Kind, Tensor, CellState, Weights], CellState | None]) -> Any:
        """What the operation returns when `cell` computes each layer, or None once `cell` declines."""
        x, states = self.x, []
        for state, weights in zip(self.states, self.weights, strict=True):
            if (new := cell(self.kind, x, state, weights)) is None:
                return None
            x = new[0]
            states.append(new)
        if self.time is None:
            return states[0] if self.kind == "lstm_cell" else x
        return x.unsqueeze(self.time), *map(torch.stack, zip(*states, strict=True))


def as_recurrence(func: Any, args: Sequence[Any], kwargs: Any) -> Recurrence | None:
    """The call as a `Recurrence`, or None unless it is one step of a cell or of a stack of cells."""
    if kwargs:
        return None
    if func in _CELLS:
        x, hx, *weights = args
        return Recurrence(_CELLS[func], x, [_parts(hx)], [Weights(*weights)], None)
    return _of_stack(_STACKS[func], *args) if func in _STACKS else None


def run_cell(kind: Kind, x: Tensor, state: CellState, weights: Weights) -> CellState:
    """Run one cell with torch's own operation."""
    return _parts(getattr(torch, kind)(x, state if kind == "lstm_cell" else state[0], *weights))


def _of_stack(kind: Kind, xs: Tensor, hx: Any, parameters: Sequence[Tensor], *flags: Any) -> Recurrence | None:
    has_biases, layers, dropout, training, bidirectional, batch_first = flags
    if not isinstance(has_biases, bool):  # The overload for packed sequences.
        return None
    per_layer, time, parts = 4 if has_biases else 2, int(batch_first), _parts(hx)
    one_step = xs.dim() == 3 and xs.shape[time] == 1 and all(len(part) == layers for part in parts)
    if not one_step or bidirectional or (dropout and training) or len(parameters) != layers * per_layer:
        return None
    states = [tuple(part[i] for part in parts) for i in range(layers)]
    weights = [Weights(*parameters[i * per_layer : (i + 1) * per_layer]) for i in range(layers)]
    return Recurrence(kind, xs.select(time, 0), states, weights, time)


def _parts(hx: Tensor | Sequence[Tensor]) -> CellState:
    return (hx,) if isinstance(hx, Tensor) else tuple(hx)
