"""Two character-level LSTMs: `Repair` mends typing mistakes, and `Capitals` restores capital letters.

A step takes one Unicode code point and gives one. Each model answers DELAY characters late, so that it has seen the
rest of the word. Only the letters a to z are ever changed; everything else passes through.

So they fix wrong and swapped letters, but not missing or extra ones, and pull other languages towards English. They
have 1.1M and 0.3M parameters. `scripts/demo/train.py` says how they were trained, and how often they are right.
"""

import torch
from torch import Tensor, nn

PAD = 0
DELAY = 7
BEHIND = 3
WINDOW = BEHIND + 1 + DELAY
CHAIN_DELAY = 2 * DELAY
OTHER = 127  # How the models see any character beyond ASCII.
TO_LOWER = ord("a") - ord("A")

State = tuple[Tensor, Tensor, tuple[Tensor, Tensor]]


def within(chars: Tensor, first: str, last: str) -> Tensor:
    return (chars >= ord(first)) & (chars <= ord(last))


def lower(chars: Tensor) -> Tensor:
    return torch.where(within(chars, "A", "Z"), chars + TO_LOWER, chars)


class Editor(nn.Module):
    """Decides on one character from the window around it, its own last output and an LSTM's memory."""

    def __init__(self, width: int, choices: int) -> None:
        super().__init__()
        seen = width * 3 // 2
        self.embed = nn.Embedding(OTHER + 1, 24)
        self.mix = nn.Sequential(nn.Flatten(-2), nn.Linear(24 * (WINDOW + 1), seen), nn.ReLU())
        self.cell = nn.LSTMCell(seen, width)
        self.head = nn.Sequential(nn.Linear(seen + width, 2 * width), nn.ReLU(), nn.Linear(2 * width, choices))

    def initial_state(self, n: int) -> State:
        width = self.cell.hidden_size
        return torch.full((n, WINDOW), PAD), torch.full((n,), PAD), (torch.zeros(n, width), torch.zeros(n, width))

    def step(self, char: Tensor, state: State) -> tuple[Tensor, State]:
        window, last, memory = state
        window = torch.cat([window[:, 1:], char[:, None]], 1)
        seen = self.look(window, last)
        memory = self.cell(seen, memory)
        scores = self.head(torch.cat([seen, memory[0]], -1))
        typed = window[:, BEHIND]
        edited = torch.where(within(typed, "a", "z"), self.edit(typed, scores), typed)
        return edited, (window, edited, memory)

    def look(self, window: Tensor, last: Tensor) -> Tensor:
        chars = lower(torch.cat([window, last[..., None]], -1)).clamp(max=OTHER)
        chars = chars.masked_fill(within(chars, "\t", "\r"), ord(" "))
        return self.mix(self.embed(chars))

    def edit(self, typed: Tensor, scores: Tensor) -> Tensor:
        raise NotImplementedError


class Repair(Editor):
    def __init__(self) -> None:
        super().__init__(width=256, choices=26)

    def encode(self, text: str) -> Tensor:
        # The padding pushes the last characters through both models.
        return torch.tensor([*map(ord, text), *[PAD] * CHAIN_DELAY])

    def edit(self, typed: Tensor, scores: Tensor) -> Tensor:
        # A doubtful letter stays: spoiling a right word is worse than missing a wrong one.
        confidence, letter = scores.softmax(-1).max(-1)
        return torch.where(confidence > 0.6, letter + ord("a"), typed)


class Capitals(Editor):
    def __init__(self) -> None:
        super().__init__(width=128, choices=2)

    def edit(self, typed: Tensor, scores: Tensor) -> Tensor:
        return typed - TO_LOWER * scores.argmax(-1)

    def decode(self, chars: Tensor) -> str:
        return "".join(map(chr, chars[CHAIN_DELAY:].tolist()))
