"""Which request has which row of the search's state, and which range of the pool of keys and values."""

from bisect import bisect
from itertools import count

import numpy as np


class Ranges:
    """Hands out ranges of `size` places. The lowest that fits goes first, so that a CPU commits little memory."""

    def __init__(self, size: int) -> None:
        self._starts, self._ends = [0], [size]

    def take(self, size: int) -> int | None:
        for i, (start, end) in enumerate(zip(self._starts, self._ends, strict=True)):
            if end - start >= size:
                self._starts[i] += size
                if end - start == size:
                    del self._starts[i], self._ends[i]
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        i, end = bisect(self._starts, start), start + size
        if i < len(self._starts) and self._starts[i] == end:
            end = self._ends.pop(i)
            del self._starts[i]
        if i and self._ends[i - 1] == start:
            self._ends[i - 1] = end
        else:
            self._starts.insert(i, start)
            self._ends.insert(i, end)


class Slots:
    """Arrays by request index. A request reserves all that it may need when it joins, so it never has to give way."""

    def __init__(self, slots: int, places: int, max_requests: int) -> None:
        self.count = slots
        self._free, self._ranges, self._tickets = list(reversed(range(slots))), Ranges(places), count(1)
        self.row, self.start, self._size = np.zeros((3, max_requests), np.int64)
        self.ticket = np.zeros(max_requests, np.int64)
        """New for each stay in a slot, and 0 without one. It tells news of an earlier stay from that of this one."""
        self.length, self.limit = np.zeros((2, max_requests), np.int64)
        """The tokens that it will have if it runs through the steps launched so far, and the most that it may have."""
        self.first_step, self.retry = np.zeros((2, max_requests), np.int64)
        """Of its present `Attempt`."""

    @property
    def free(self) -> int:
        return len(self._free)

    def reserve(self, requests: np.ndarray, sizes: np.ndarray) -> int:
        """Serve the requests in order, until one does not fit. Returns how many were served."""
        starts = []
        for size in sizes[: self.free].tolist():
            if (start := self._ranges.take(size)) is None:
                break
            starts.append(start)
        served = requests[: len(starts)]
        self.start[served], self._size[served], self.length[served] = starts, sizes[: len(starts)], 1
        self.row[served], self.ticket[served] = [self._free.pop() for _ in starts], next(self._tickets)
        return len(starts)

    def release(self, requests: np.ndarray) -> None:
        held = requests[self.ticket[requests] > 0]
        self._free += self.row[held].tolist()
        for start, size in zip(self.start[held].tolist(), self._size[held].tolist(), strict=True):
            self._ranges.give_back(start, size)
        self.ticket[held] = 0
