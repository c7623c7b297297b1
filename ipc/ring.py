"""What a link needs from ring memory, wherever that lies.

A ring is `depth` entries of `rows` rows, allocated once by its reader and used in turn. The reader makes an
offer, the writer attaches to it and gives an answer, and the reader accepts that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NoReturn, Protocol

import numpy as np

_ALIGNMENT = 256
_PATTERN_ROWS = 4096
_KEPT_VIEWS = 256


@dataclass(frozen=True)
class RingShape:
    depth: int
    rows: int
    row_bytes: int

    @cached_property
    def entry_bytes(self) -> int:
        return -(-self.rows * self.row_bytes // _ALIGNMENT) * _ALIGNMENT

    @property
    def total_bytes(self) -> int:
        return self.depth * self.entry_bytes

    def blocks(self, memory: Any) -> Callable[[int, int], Any]:
        """From an entry and a number of rows to a view of flat `uint8` memory. Making one is slow, so some are kept."""

        @lru_cache(_KEPT_VIEWS)
        def block(entry: int, size: int) -> Any:
            start = entry * self.entry_bytes
            return memory[start : start + size * self.row_bytes].reshape(size, self.row_bytes)

        return block

    def pattern(self) -> np.ndarray:
        """Rows that a broken copy would not reproduce."""
        return np.random.default_rng(0).integers(1, 256, (min(self.rows, _PATTERN_ROWS), self.row_bytes), np.uint8)


@dataclass(frozen=True)
class CudaOffer:
    """It passes through the supervisor, which would import torch to unpickle it from `ipc.cuda`."""

    shape: RingShape
    pid: int
    address: int
    handle: bytes
    read: list[bytes]
    """The handles of the reader's events. An unfenced reader has none."""


class Reader(Protocol):
    def offer(self) -> Any: ...

    def accept(self, answer: Any) -> bool:
        """False if what the writer copies does not arrive intact."""

    def read(self, entry: int, size: int) -> Any:
        """A `uint8[size, row_bytes]` view, valid until `release`."""

    def release(self, entry: int) -> None: ...


class Writer(Protocol):
    fenced: bool
    """Whether the reader waits for a write by itself, so that it may be announced before it has run."""

    def answer(self) -> Any: ...

    def write(self, entry: int, block: Any) -> None:
        """Start copying a contiguous `uint8[size, row_bytes]`."""

    def publish(self, entry: int) -> None:
        """Called just before the entry is announced."""

    def close(self) -> None: ...


class NoRing:
    """Both ends of a lane that no seat uses. It has no memory, and its offer is None."""

    fenced = True

    def offer(self) -> None:
        pass

    def answer(self) -> None:
        pass

    def accept(self, answer: None) -> bool:
        return True

    def close(self) -> None:
        pass

    def _unused(self, *args: Any) -> NoReturn:
        raise RuntimeError("rows were sent between two replicas that share no seat")

    read = release = write = publish = _unused
