"""Regrouping a window's texts by length, so that the encoder computes almost no padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepline.workers.feed.tokens import Tokens

# A block is `int64[fields, texts, width]`: the tokenizer's fields, and then these two.
MASK, TARGET = -2, -1
SCRATCH = 0
"""The row of the window that takes the features of padding."""


class Group(NamedTuple):
    texts: np.ndarray
    width: int


@dataclass(frozen=True)
class Grouping:
    budget: int
    """The tokens in a group, padding included. A longer text is a group by itself."""
    least_fill: float
    """The share of its group's width that a text must fill. With 0, every group but the last is full."""
    round_up_to: int = 0
    """Widths up to this one are rounded, so that there are few of them."""

    def cut(self, texts: np.ndarray, lengths: np.ndarray) -> Iterator[Group]:
        """Groups of `texts`, widest first. `lengths` is indexed by text."""
        texts = texts[np.argsort(-lengths[texts], kind="stable")]
        while len(texts):
            width = self._width(int(lengths[texts[0]]))
            count = np.count_nonzero(lengths[texts[: self.height(width)]] >= self.least_fill * width)
            yield Group(texts[:count], width)
            texts = texts[count:]

    def height(self, width: int) -> int:
        return max(1, self.budget // width)

    def _width(self, length: int) -> int:
        step = max(8, 2 ** (length - 1).bit_length() // 32)
        return max(length, min(length + -length % step, self.round_up_to))


class Blocks:
    """Lays groups out for the encoder. `targets` is the first row of each text's features."""

    def __init__(self, tokens: Tokens, targets: np.ndarray, pad_id: int) -> None:
        self._tokens, self._starts, self._targets, self._pad_id = tokens, tokens.starts, targets, pad_id

    def of(self, group: Group) -> np.ndarray:
        texts, columns = group.texts[:, None], np.arange(group.width)
        real = columns < self._tokens.lengths[texts]
        block = np.empty((len(self._tokens.names) + 2, *real.shape), np.int64)
        block[:MASK] = self._tokens.values[:, (self._starts[texts] + columns) * real] * real
        block[0, ~real] = self._pad_id
        block[MASK] = real
        block[TARGET] = np.where(real, self._targets[texts] + columns, SCRATCH)
        return block
