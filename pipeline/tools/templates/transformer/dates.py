"""A small transformer that writes a date out in words, and a model that adds capitals while it is still writing.

The transformer has no state of its own, no mask and no batching code: `kv` holds each query's position, keys and
values. Every tensor is one step of n unrelated queries.
"""

from datetime import date

import torch
from torch import Tensor, nn

from stepline import KV

YEARS = range(1100, 2100)
CHARACTERS, POSITIONS = 128, 80


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, kv: KV) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)  # each [n, heads, width / heads]
        x = x + self.out(kv.attend(q, k, v).flatten(1))
        return x + self.mlp(x)


class Writer(nn.Module):
    """Reads `1987-03-21`, and goes on with `the twenty-first of march, nineteen eighty-seven.` and a newline."""

    def __init__(self, width: int = 64, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.embed, self.place = nn.Embedding(CHARACTERS, width), nn.Embedding(POSITIONS, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))

    def encode(self, text: str) -> Tensor:
        day = date.fromisoformat(text)
        if day.year not in YEARS:
            raise ValueError(f"the model knows only the years {YEARS[0]} to {YEARS[-1]}")
        return torch.tensor([*map(ord, day.isoformat())])

    def step(self, char: Tensor, kv: KV) -> Tensor:
        return self.scores(char, kv).argmax(1)

    def scores(self, char: Tensor, kv: KV) -> Tensor:
        x = self.embed(char) + self.place(kv.position)
        for block in self.blocks:
            x = block(x, kv)
        return self.head(x)


class Capitals(nn.Module):
    """Gives a capital to the first letter, and to the one after "of ". Its state is the last three characters."""

    trigger: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("trigger", torch.tensor([*map(ord, "of ")]))

    def initial_state(self, n: int) -> Tensor:
        return self.trigger.repeat(n, 1)

    def step(self, char: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        written = torch.where((last == self.trigger).all(1), char + ord("A") - ord("a"), char)
        return written, torch.cat([last[:, 1:], char[:, None]], 1)

    def decode(self, chars: Tensor) -> str:
        return "".join(map(chr, chars.tolist()))
