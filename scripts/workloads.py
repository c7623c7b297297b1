"""The models and queries that the benchmarks share."""

from typing import Any

import torch
from torch import Tensor, nn

TOKENS, FEATURES = 256, 80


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


def chain(layers: tuple[int, ...] = (3, 3), width: int = 1024, cell: str = "lstm") -> list[Stack]:
    """From tokens to 80 floats a step, with this many cells in each model."""
    torch.manual_seed(0)
    last = len(layers) - 1
    return [
        Stack(width, depth, cell, TOKENS * (i == 0), FEATURES * (i == last)).eval().requires_grad_(False)
        for i, depth in enumerate(layers)
    ]


def token_queries(count: int = 4096, shortest: int = 100, longest: int = 1000) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator)
    return list(torch.randint(TOKENS, (int(lengths.sum()),), generator=generator).split(lengths.tolist()))
