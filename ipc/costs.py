"""How long a stage's batches take. The supervisor imports this, so it needs no torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# What the host spends to plan a batch and hand it on, whatever the model.
_HOST_SECONDS, _HOST_SECONDS_PER_ROW = 400e-6, 1e-6
_FULL_ENOUGH = 0.85


class Timing(NamedTuple):
    """A batch of `rows` queries takes `fixed` seconds to fetch and store their state, and `step` for each step."""

    rows: int
    fixed: float
    step: float


@dataclass(frozen=True)
class Costs:
    timings: tuple[Timing, ...]
    """Narrowest first."""
    gpu_sharers: int = 0
    """The stages on this one's GPU, itself included; 0 on the CPU."""
    host_sharers: int = 1
    """The stages in its process."""

    def seconds(self, rows: int, steps: int) -> float:
        """From the start of one batch to the start of the next."""
        widths, *times = zip(*self.timings, strict=True)
        # On its share of a card, a batch takes about as long as one that many times wider does alone.
        width = rows * max(1, self.gpu_sharers)
        fixed, step = (float(np.interp(width, widths, each)) for each in times)
        device = (fixed + steps * step) * max(1, width / widths[-1])
        host = _HOST_SECONDS + rows * _HOST_SECONDS_PER_ROW
        if not self.gpu_sharers:
            return device + host
        # The host works while the GPU does, but the closer their times, the more often one waits for the other.
        return math.hypot(device, host * self.host_sharers)

    def best_steps(self, counts: np.ndarray, longest: int, halvings: int = 3) -> int:
        """`longest`, or one step, or `longest` halved up to so many times: whichever does most useful steps a second.

        `counts` is the steps of input that each row has.
        """
        if counts.sum() >= _FULL_ENOUGH * longest * len(counts):
            return longest
        choices = [*(max(1, longest >> times) for times in range(halvings + 1)), 1]
        return max(choices, key=lambda steps: np.minimum(counts, steps).sum() / self.seconds(len(counts), steps))
