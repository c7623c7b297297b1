"""A ring in shared memory. Copies are complete when they return, so the index alone orders them.

The memory is a memfd: it has no name to leak, only its owner can open it, and the size of /dev/shm does not bind it.
"""

import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepline.ipc.ring import RingShape

_PLACES_PER_READ = os.sysconf("SC_IOV_MAX")


@dataclass(frozen=True)
class HostOffer:
    shape: RingShape
    path: str


class HostReader:
    def __init__(self, shape: RingShape) -> None:
        self._shape = shape
        self._file = os.memfd_create("stepline-ring")
        weakref.finalize(self, os.close, self._file).atexit = False
        os.fchmod(self._file, 0o600)
        os.ftruncate(self._file, shape.total_bytes)
        self._memory = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)

    def offer(self) -> HostOffer:
        return HostOffer(self._shape, f"/proc/{os.getpid()}/fd/{self._file}")

    def accept(self, answer: None) -> bool:
        return True

    def scatter(self, entry: int, places: list[memoryview]) -> None:
        """Fill `places` in turn from the start of an entry. The kernel does it, so other threads run meanwhile."""
        offset = entry * self._shape.entry_bytes
        end = offset + sum(map(len, places))
        for first in range(0, len(places), _PLACES_PER_READ):
            offset += os.preadv(self._file, places[first : first + _PLACES_PER_READ], offset)
        if offset != end:
            raise OSError("a read of shared memory came up short, as it does when memory has run out")

    def read(self, entry: int, size: int) -> np.ndarray:
        return self._shape.block(self._memory, entry, size)

    def release(self, entry: int) -> None:
        pass


class HostWriter:
    fenced = False

    def __init__(self, offer: HostOffer) -> None:
        self._shape = offer.shape
        self._memory = np.asarray(np.memmap(offer.path, np.uint8, "r+"))

    def answer(self) -> None:
        pass

    def write(self, entry: int, block: Any) -> None:
        self._shape.block(self._memory, entry, len(block))[:] = np.asarray(block)

    def publish(self, entry: int) -> None:
        pass

    def close(self) -> None:
        pass
