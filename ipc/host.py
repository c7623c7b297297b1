"""A ring in shared memory. Copies are complete when they return, so the index alone orders them.

The memory is a memfd: it has no name to leak, only its owner can open it, and the size of /dev/shm does not bind it.
"""

import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepline.ipc.ring import RingShape


@dataclass(frozen=True)
class HostOffer:
    shape: RingShape
    path: str


class HostReader:
    def __init__(self, shape: RingShape) -> None:
        self._shape = shape
        self._file = os.fdopen(os.memfd_create("stepline-ring"), "r+b")
        os.fchmod(self._file.fileno(), 0o600)
        self._file.truncate(shape.total_bytes)
        self._memory = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.uint8)

    def offer(self) -> HostOffer:
        return HostOffer(self._shape, f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def accept(self, answer: None) -> bool:
        self._file.close()
        return True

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
