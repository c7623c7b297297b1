"""The models and queries that the benchmarks share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

TOKENS, FEATURES = 256, 80
# As torch initialises them, six LSTM layers pass on less of their input than bfloat16's rounding adds, and no check
# could tell one query's output from another's.
LSTM_INPUT_GAIN = 2.5


class CustomCell(nn.Module):
    """A gated cell with layer norm, which no kernel covers."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gates, self.norm = nn.Linear(inputs + width, 4 * width), nn.LayerNorm(4 * width)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        keep, new, scale, shift = self.norm(self.gates(torch.cat([x, h], 1))).chunk(4, 1)
        return torch.lerp((0.25 * new).tanh() * scale.sigmoid() + 0.1 * shift.tanh(), h, keep.sigmoid())


CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "custom": CustomCell}


class Stack(nn.Module):
    """Cells and a linear head. The top cell's output is added to the next input.

    The reference workload is `Stack(tokens=256)` into `Stack(outputs=80)`.
    """

    def __init__(
        self, width: int = 1024, layers: int = 3, cell: str = "lstm", tokens: int = 0, outputs: int = 0
    ) -> None:
        super().__init__()
        self.width, self.has_memory = width, cell == "lstm"
        self.embed = nn.Embedding(tokens, width) if tokens else nn.Identity()
        self.cells = nn.ModuleList(CELLS[cell](width, width) for _ in range(layers))
        self.head = nn.Linear(width, outputs or width)
        if self.has_memory:
            _amplify(self.cells)

    def initial_state(self, n: int) -> list[Any]:
        zeros = self.head.weight.new_zeros
        shape = n, self.width
        return [(zeros(shape), zeros(shape)) if self.has_memory else zeros(shape) for _ in self.cells]

    def step(self, x: Tensor, state: list[Any]) -> tuple[Tensor, list[Any]]:
        x, new = self.embed(x) + self._output(state[-1]), []
        for cell, layer in zip(self.cells, state, strict=True):
            new.append(cell(x, layer))
            x = self._output(new[-1])
        return self.head(x), new

    def _output(self, layer: Any) -> Tensor:
        return layer[0] if self.has_memory else layer


class Layered(nn.Module):
    """An `nn.LSTM` and a linear head, with no feedback, so that cuDNN can take many steps in a call."""

    def __init__(self, width: int = 1024, layers: int = 3, tokens: int = 0, outputs: int = 0) -> None:
        super().__init__()
        self.embed = nn.Embedding(tokens, width) if tokens else nn.Identity()
        self.lstm, self.head = nn.LSTM(width, width, layers), nn.Linear(width, outputs or width)
        _amplify(self.lstm)

    def initial_state(self, n: int) -> list[Tensor]:
        return [self.head.weight.new_zeros(n, self.lstm.num_layers, self.lstm.hidden_size) for _ in range(2)]

    def step(self, x: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        ys, state = self.steps(x[None], state)
        return ys[0], state

    def steps(self, xs: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        ys, new = self.lstm(self.embed(xs), [part.transpose(0, 1).contiguous() for part in state])
        return self.head(ys), [part.transpose(0, 1) for part in new]


def _amplify(lstm: nn.Module) -> None:
    for name, weight in lstm.named_parameters():
        if "weight_ih" in name:
            weight.detach().mul_(LSTM_INPUT_GAIN)


def link(index: int, layers: Sequence[int], width: int, cell: str) -> nn.Module:
    """One model of `chain`, with the same weights in any process."""
    torch.manual_seed(index)
    ends = {"tokens": TOKENS * (index == 0), "outputs": FEATURES * (index == len(layers) - 1)}
    model = Layered(width, layers[index], **ends) if cell == "nn.LSTM" else Stack(width, layers[index], cell, **ends)
    return model.eval().requires_grad_(False)


def chain(layers: Sequence[int] = (3, 3), width: int = 1024, cell: str = "lstm") -> list[Any]:
    """From tokens to 80 floats a step, with this many cells in each model."""
    return [link(index, layers, width, cell) for index in range(len(layers))]


def token_queries(count: int = 4096, shortest: int = 100, longest: int = 1000) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator)
    return list(torch.randint(TOKENS, (int(lengths.sum()),), generator=generator).split(lengths.tolist()))
