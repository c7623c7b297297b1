"""Reductions for the small arrays that describe a batch.

A method such as `any` takes microseconds even for one element, and a live step would pass through dozens of them.
"""

import numpy as np

_SHORT = 32


def any_of(values: np.ndarray) -> bool:
    return any(values.tolist()) if len(values) < _SHORT else bool(np.count_nonzero(values))


def all_of(values: np.ndarray) -> bool:
    return all(values.tolist()) if len(values) < _SHORT else bool(np.count_nonzero(values) == len(values))


def total(counts: np.ndarray) -> int:
    return sum(counts.tolist()) if len(counts) < _SHORT else int(counts.sum())


def largest(counts: np.ndarray) -> int:
    return max(counts.tolist()) if len(counts) < _SHORT else counts.item(counts.argmax())


def span(flags: np.ndarray) -> slice:
    """From the first of the flags that is set to the last."""
    data = flags.tobytes()
    return slice(max(0, data.find(1)), data.rfind(1) + 1)
