"""A model for trying the batch job itself: it costs almost nothing, and its outputs are exact."""

import os
import time

import torch
from torch import Tensor, nn


class Checksum(nn.Module):
    """Each output depends on every input so far. It can be slowed, and made to fail on one input value."""

    def __init__(self, step_seconds: float = 0, raises_on: int | None = None, dies_on: int | None = None) -> None:
        super().__init__()
        self.step_seconds, self.raises_on, self.dies_on = step_seconds, raises_on, dies_on

    def initial_state(self, n: int) -> Tensor:
        return torch.zeros(n, dtype=torch.int64)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.step_seconds:
            time.sleep(self.step_seconds)
        if self.raises_on is not None and (x == self.raises_on).any():
            raise ValueError(f"cannot take {self.raises_on}")
        if self.dies_on is not None and (x == self.dies_on).any():
            os._exit(1)
        state = (3 * state + x) % 1009
        return state, state


class Widened(Checksum):
    """Hands on 4 KiB a step, so that outputs which pile up would show in memory."""

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, state = super().step(x, state)
        return y[:, None].repeat(1, 512), state


class Narrowed(Checksum):
    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return super().step(x[:, -1], state)


class Frames(Checksum):
    """Gives 80 bfloat16 numbers a step, each the low byte of the checksum."""

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, state = super().step(x, state)
        return (y % 256).bfloat16()[:, None].expand(-1, 80), state


def double(x: Tensor) -> Tensor:
    return 2 * x


def triple(x: Tensor) -> Tensor:
    return 3 * x


class Rejoined(Checksum):
    """The end of a diamond. It gets the first stage's steps back only if the two branches are in step."""

    def step(self, x: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        return super().step(x["whole"] - x["stepwise"], state)


class Spelled(Checksum):
    """Takes numbers, also as text. Its text has several bytes to a character, and many characters to a step."""

    def encode(self, value: str | list[int]) -> Tensor:
        return torch.tensor(list(map(int, value.split())) if isinstance(value, str) else value, dtype=torch.int64)

    def decode(self, steps: Tensor) -> str:
        return "".join(chr(0x4E00 + step) * 8 for step in steps.tolist())
