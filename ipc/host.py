"""A ring in shared memory. Copies are complete when they return, so the index alone orders them.

The memory is a memfd: it has no name to leak, only its owner can open it, and the size of /dev/shm does not bind it.
"""

import ctypes
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepline.ipc.ring import RingShape

_VECTORS_PER_READ = os.sysconf("SC_IOV_MAX")
# `os.preadv` wants a Python object for each place.
_preadv = ctypes.CDLL(None, use_errno=True).preadv
_preadv.argtypes, _preadv.restype = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64), ctypes.c_ssize_t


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
        self._block = shape.blocks(np.frombuffer(mmap.mmap(self._file, 0), np.uint8))
        self._gaps = np.empty(shape.entry_bytes, np.uint8).ctypes  # It keeps its array alive.

    def offer(self) -> HostOffer:
        return HostOffer(self._shape, f"/proc/{os.getpid()}/fd/{self._file}")

    def accept(self, answer: None) -> bool:
        return True

    def scatter(self, entry: int, starts: np.ndarray, sizes: np.ndarray, addresses: np.ndarray) -> None:
        """Copy ascending stretches of an entry to `addresses`. The kernel does it, so other threads run meanwhile."""
        # A read has no gaps, so what lies before each stretch goes to a place of its own.
        vectors = np.empty((len(starts), 2, 2), np.int64)  # [stretch, gap or not, address or size]
        vectors[:, 0, 0], vectors[:, 0, 1] = self._gaps.data, starts
        vectors[1:, 0, 1] -= (starts + sizes)[:-1]
        vectors[:, 1, 0], vectors[:, 1, 1] = addresses, sizes
        _read_into(
            self._file, entry * self._shape.entry_bytes, vectors.reshape(-1, 2), starts.item(-1) + sizes.item(-1)
        )

    def read(self, entry: int, size: int) -> np.ndarray:
        return self._block(entry, size)

    def release(self, entry: int) -> None:
        pass


def _read_into(file: int, offset: int, vectors: np.ndarray, total: int) -> None:
    """Fill each `(address, size)` in turn. One call takes only so many of them, and under 2 GiB."""
    while True:
        count = _preadv(file, vectors.ctypes.data, min(len(vectors), _VECTORS_PER_READ), offset)
        if count <= 0:
            raise OSError(ctypes.get_errno(), "reading the outputs from shared memory failed")
        if not (total := total - count):
            return
        ends = vectors[:_VECTORS_PER_READ, 1].cumsum()
        filled = ends.searchsorted(count, "right")
        offset, vectors, begun = offset + count, vectors[filled:], count - (ends[filled - 1] if filled else 0)
        if begun:
            vectors[0] += begun, -begun


class HostWriter:
    fenced = False

    def __init__(self, offer: HostOffer) -> None:
        self._block = offer.shape.blocks(np.asarray(np.memmap(offer.path, np.uint8, "r+")))

    def answer(self) -> None:
        pass

    def write(self, entry: int, block: Any) -> None:
        self._block(entry, block.shape[0])[:] = np.asarray(block)

    def publish(self, entry: int) -> None:
        pass

    def close(self) -> None:
        pass
