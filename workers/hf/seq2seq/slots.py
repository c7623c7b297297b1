"""Which request has which row of the search's state, and which range of the pool of keys and values."""

from itertools import count

import numpy as np


class Slots:
    """Arrays by request index. A request reserves all that it may need when it joins, so it never has to give way."""

    def __init__(self, slots: int, places: int, max_requests: int) -> None:
        self.count = slots
        self._free, self._places, self._tickets = list(reversed(range(slots))), places, count(1)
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
        """Serve the requests in order, until one does not fit. Returns how many were served.

        Each gets the lowest range that fits, so that a CPU commits little memory.
        """
        ends, room = self._gaps(sizes.min())
        starts = []
        for size in sizes[: self.free].tolist():
            if (left := room.item(gap := (room >= size).argmax())) < size:
                break
            starts.append(ends.item(gap) - left)
            room[gap] = left - size
        served = requests[: len(starts)]
        self.start[served], self._size[served], self.length[served] = starts, sizes[: len(starts)], 1
        self.row[served], self.ticket[served] = [self._free.pop() for _ in starts], next(self._tickets)
        return len(starts)

    def release(self, requests: np.ndarray) -> None:
        held = requests[self.ticket[requests] > 0]
        self._free += self.row[held].tolist()
        self.ticket[held] = 0

    def _gaps(self, smallest: int) -> tuple[np.ndarray, np.ndarray]:
        """The end and the size of each free range that is not too small, in order. The last is there in any case."""
        held = self.ticket.nonzero()[0]
        ends = np.append(np.sort(self.start[held]), self._places)
        sizes = ends - np.append(0, np.sort(self.start[held] + self._size[held]))
        is_kept = (sizes >= smallest) | (ends == self._places)
        return ends[is_kept], sizes[is_kept]
