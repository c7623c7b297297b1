"""Whole sequences that wait to go down a link, and leave in pieces as its credit allows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from stepline.ipc.link import LinkConfig

# A request with this little left keeps its turn. A consumer of whole inputs would else get them all at the very end.
_ENTRIES_TO_FINISH = 4


class SendQueue:
    """A queue of rows for each request. Rows are arrays or tensors, whose first dimension counts them."""

    def __init__(self, link: LinkConfig) -> None:
        self.waiting = np.zeros(link.max_requests, np.int64)
        """The steps that each request has yet to send."""
        self._pieces: list[list[Any]] = [[] for _ in range(link.max_requests)]
        # For requests that came joined: the rows that they share, a number for those, and where each one's rows end.
        self._joined = np.empty(link.max_requests, object)
        self._group, self._end = np.zeros((2, link.max_requests), np.int64)
        self._groups = 0
        self._capacity = link.ring.rows
        # Waiting for half a window keeps messages few. The other half is a full chunk, so the consumer is not idle.
        self._portion = (link.window or 2) // 2
        self._next_request = 0

    def add(self, requests: Sequence[int], pieces: Sequence[Any]) -> None:
        """Append one piece to the queue of each of these requests, none of which may repeat."""
        for request, piece in zip(requests, pieces, strict=True):
            self._pieces[request].append(piece)
        self.waiting[requests] += np.fromiter(map(len, pieces), np.int64, len(pieces))

    def add_joined(self, requests: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> None:
        """The only rows of these requests, end to end. They are never cut apart, which is slow for short ones."""
        self._groups += 1
        self._joined[requests], self._group[requests] = _boxed(rows), self._groups
        self._end[requests], self.waiting[requests] = counts.cumsum(), counts
        self._forget(requests[counts == 0])

    def drop(self, requests: Sequence[int]) -> None:
        for request in requests:
            self._pieces[request].clear()
        self.waiting[requests] = 0
        self._forget(requests)

    def choose(self, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The requests whose rows go into the next ring entry, and how many of each."""
        requests = self.waiting.nonzero()[0]
        requests = requests[room[requests] >= np.minimum(self.waiting[requests], self._portion)]
        counts = np.minimum(self.waiting[requests], room[requests])
        if counts.sum() > self._capacity:
            # Requests take turns, so that a long sequence holds up no other.
            turn = -int(np.searchsorted(requests, self._next_request))
            requests, counts = np.roll(requests, turn), np.roll(counts, turn)
            counts = np.diff(np.minimum(counts.cumsum(), self._capacity), prepend=0)
            requests, counts = requests[counts > 0], counts[counts > 0]
            left = self.waiting[requests[-1]] - counts[-1]
            self._next_request = requests[-1] + (not 0 < left <= _ENTRIES_TO_FINISH * self._capacity)
        order = self._group[requests].argsort(kind="stable")
        return requests[order], counts[order]

    def take(self, requests: np.ndarray, counts: np.ndarray) -> list[Any]:
        """Remove what `choose` chose, and return it in pieces, in that order."""
        self.waiting[requests] -= counts
        apart = int(self._group[requests].searchsorted(1))
        taken: list[Any] = []
        for request, count, left in np.array([requests, counts, self.waiting[requests]])[:, :apart].T.tolist():
            queue = self._pieces[request]
            if not left:
                taken += queue
                queue.clear()
                continue
            while len(queue[0]) <= count:
                count -= len(queue[0])
                taken.append(queue.pop(0))
            taken.append(queue[0][:count])
            queue[0] = queue[0][count:]
        return taken + self._take_joined(requests[apart:], counts[apart:]) if apart < len(requests) else taken

    def _take_joined(self, requests: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        ends = counts.cumsum()
        places = (self._end[requests] - self.waiting[requests] - ends).repeat(counts) + np.arange(ends[-1])
        lasts = np.diff(self._group[requests], append=0).nonzero()[0]
        groups = zip(self._joined[requests[lasts]], pairwise([0, *ends[lasts].tolist()]), strict=True)
        taken = [rows.take(places[start:end], 0) for rows, (start, end) in groups]
        self._forget(requests[self.waiting[requests] == 0])
        return taken

    def _forget(self, requests: Any) -> None:
        self._joined[requests], self._group[requests] = None, 0


def _boxed(value: Any) -> np.ndarray:
    """An array whose one item is `value`, which NumPy would otherwise unpack."""
    return np.fromiter([value], object)
