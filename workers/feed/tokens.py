"""Tokenized texts, end to end and without padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Tokens(NamedTuple):
    names: tuple[str, ...]
    """The encoder's keywords: `input_ids`, then any others with a value per token."""
    values: np.ndarray
    """`int32[names, tokens]`"""
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return starts(self.lengths)


def join(parts: Sequence[Tokens]) -> Tokens:
    values = np.concatenate([part.values for part in parts], axis=1)
    return Tokens(parts[0].names, values, np.concatenate([part.lengths for part in parts]))


def starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def heights_of(lengths: np.ndarray, pool: str | None) -> np.ndarray:
    """The rows that each text has in a window of features."""
    return lengths if pool is None else np.ones_like(lengths)


def spans(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges that begin at `first`, concatenated."""
    return np.arange(lengths.sum()) + np.repeat(first - starts(lengths), lengths)
