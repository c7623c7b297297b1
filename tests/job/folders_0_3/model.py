"""The model of two jobs that stepline 0.3.0 ran. Their manifests hold its hash, so it must not be edited."""

import time
from pathlib import Path

from helper import OFFSET
from torch import nn


class Scale(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.factor = int(Path(tables, "factor.txt").read_text())

    def initial_state(self, n):
        return ()

    def step(self, x, state):
        while (x == 1008).any() and Path("hold").exists():
            time.sleep(0.01)
        return x * self.factor + OFFSET, state
