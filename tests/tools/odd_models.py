"""Models that act otherwise in a worker than in the process `home`, where the plain loop runs, and some slow ones.

They differ only on the token ODD, which the start-up checks never give them.
"""

import os
import time

import torch
from torch import nn

ODD = 7


class Odd(nn.Module):
    def __init__(self, home, by):
        super().__init__()
        self.by = 0 if os.getpid() == home else by
        self.one = nn.Parameter(torch.ones(1))

    def initial_state(self, n):
        return torch.zeros(n)


class Shifted(Odd):
    def step(self, x, state):
        state = state / 2 + x + self.by * (x == ODD)
        return {"twice": 2 * x, "level": torch.stack([x * self.one, state], 1)}, state


class Tied(Odd):
    """On ODD, class 1 trails class 0 by `margin`. Its choice is fed back, so that every later step follows it."""

    def __init__(self, home, by, margin):
        super().__init__(home, by)
        self.margin = margin

    def step(self, x, state):
        rival = torch.where(x == ODD, 0.5 - self.margin + self.by, 0.0)
        state = state + torch.stack([torch.full_like(rival, 0.5), rival], 1).argmax(1)
        return x + state.long(), state


class TiedAndWrong(Tied):
    def step(self, x, state):
        y, state = super().step(x, state)
        return y + (x == 9) * (self.by != 0), state


class Gate(Odd):
    def step(self, x, state):
        return x, state, torch.where(x == ODD, 0.499999 + self.by, 0.9) > 0.5


class Chaos(Odd):
    def step(self, x, state):
        state = torch.where(x == ODD, 0.3 + self.by, 3.9 * self.one * state * (1 - state))
        return state, state


class SharedPosition(nn.Module):
    """On ODD, it gives the position of the batch's first row. That is right as long as all queries start together."""

    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long)

    def step(self, x, position):
        return torch.where(x == ODD, position[:1], position), position + 1


class Elapsed(nn.Module):
    """The time between two readings of a clock, which its weights subtract."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[-1.0], [1.0]]))

    def forward(self, times):
        return times @ self.weight


class Careless(nn.Module):
    def forward(self, x):
        return x + torch.rand(len(x))


class Picky(Odd):
    def step(self, x, state):
        if self.by and (x == ODD).any():
            raise ValueError("not here")
        return x, state


class SlowReader(nn.Module):
    def encode(self, value):
        time.sleep(0.02)
        return torch.tensor(value)

    def forward(self, x):
        return x


class SlowWriter(nn.Module):
    def decode(self, steps):
        time.sleep(0.02)
        return len(steps)

    def forward(self, x):
        return x
