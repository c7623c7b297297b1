"""A model that draws at random, is as slow as its node says, and leaves a trace of its work."""

import os
import time
from pathlib import Path

import torch
from torch import nn


class Traced(nn.Module):
    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long)

    def step(self, x, state, rng):
        if (x == 2000).any():
            raise ValueError("poisoned")
        if node := os.environ.get("TEST_NODE"):
            # A query's tokens are all its row, from 100 on. The start-up checks use smaller ones.
            with Path(f"rows-{node}").open("a") as trace:
                trace.writelines(f"{row}\n" for row in x[x >= 100].tolist())
            while (x > 500).any() and Path("hold").exists():
                time.sleep(0.01)
            time.sleep(0.05 if node == "slow" and (x >= 100).any() else 0)
        state = (3 * state + x + (rng.uniform(1)[:, 0] * 100).long()) % 1009
        return state, state
