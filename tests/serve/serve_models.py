"""Models that a test can hold still, by making a file in the server's folder."""

import os
import time
from pathlib import Path

import torch
from torch import nn

RAISES, DIES = 2000, 3000


def wait_while(name):
    while Path(name).exists():
        time.sleep(0.005)


class Gated(nn.Module):
    """The arithmetic of `expected_output`."""

    def __init__(self):
        super().__init__()
        wait_while("hold-loading")

    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long)

    def step(self, x, state):
        wait_while("hold-steps")
        if (x == RAISES).any():
            raise ValueError("poisoned")
        if (x == DIES).any():
            os._exit(1)
        state = (3 * state + x) % 1009
        return state, state


class Shift(nn.Module):
    """Text in and out, moved along the alphabet by the query's own `by`."""

    def encode(self, text):
        return torch.tensor(list(text.encode()))

    def decode(self, codes):
        return bytes(codes.tolist()).decode()

    def initial_state(self, n, by):
        return by

    def step(self, x, state):
        return x + state, state


class Wide(nn.Module):
    """Gives 16 KiB a step: the token, 4,096 times."""

    def forward(self, x):
        return x[:, None].int().expand(-1, 4096)
