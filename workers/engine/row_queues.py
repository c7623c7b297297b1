"""Queues of rows on a device, one for each request, of any length."""

import numpy as np
import torch
from torch import Tensor

from stepline.workers.cuda.device import Device

_PAGE_BYTES, _LONGEST_PAGE = 2**14, 64


class RowQueues:
    """Rows lie in pages of one pool, which doubles when it is full. No operation loops over requests."""

    def __init__(self, requests: int, row_bytes: int, device: Device) -> None:
        self._device, self._page = device, max(1, min(_LONGEST_PAGE, _PAGE_BYTES // row_bytes))
        self._pool = torch.empty(0, row_bytes, dtype=torch.uint8, device=device.torch_device)
        self._free: list[int] = []
        self._pages = np.zeros((requests, 1), np.int64)
        """Each request's pages, in a circle: its n-th lies in column `n % width`."""
        self.pushed, self.popped = np.zeros((2, requests), np.int64)

    def push(self, requests: np.ndarray, counts: np.ndarray, rows: Tensor) -> None:
        """`rows` holds `counts` rows of each request, end to end."""
        starts = self.pushed[requests]
        self.pushed[requests] += counts
        first, end = self._pages_for(starts), self._pages_for(starts + counts)
        while (end - self.popped[requests] // self._page).max() > self._pages.shape[1]:
            self._pages = np.tile(self._pages, 2)
        owners, numbers = _spans(requests, first, end - first)
        self._pages[owners, numbers % self._pages.shape[1]] = self._allocate(len(owners))
        self._pool.index_copy_(0, self._places(requests, starts, counts), rows)

    def pop(self, requests: np.ndarray, counts: np.ndarray) -> Tensor:
        starts = self.popped[requests]
        self.popped[requests] += counts
        self._release(requests, starts // self._page, (starts + counts) // self._page)
        return self._pool.index_select(0, self._places(requests, starts, counts))

    def clear(self, requests: np.ndarray) -> None:
        self._release(requests, self.popped[requests] // self._page, self._pages_for(self.pushed[requests]))
        self.pushed[requests] = self.popped[requests] = 0

    def _pages_for(self, rows: np.ndarray) -> np.ndarray:
        return -(-rows // self._page)

    def _places(self, requests: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Tensor:
        owners, steps = _spans(requests, starts, counts)
        pages = self._pages[owners, steps // self._page % self._pages.shape[1]]
        return self._device.upload(pages * self._page + steps % self._page)

    def _allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            before = len(self._pool) // self._page
            more = max(count, before)
            self._pool = torch.cat([self._pool, self._pool.new_empty(more * self._page, self._pool.shape[1])])
            self._free += range(before, before + more)
        return [self._free.pop() for _ in range(count)]

    def _release(self, requests: np.ndarray, first: np.ndarray, end: np.ndarray) -> None:
        owners, numbers = _spans(requests, first, end - first)
        self._free += self._pages[owners, numbers % self._pages.shape[1]].tolist()


def _spans(requests: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each request, `counts` numbers from `starts` on. Returns each number's request, and the numbers."""
    return requests.repeat(counts), np.arange(counts.sum()) + (starts - (counts.cumsum() - counts)).repeat(counts)
