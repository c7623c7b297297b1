"""Whole sequences, paid out to a link as its credit allows."""

from collections import deque
from typing import Any

import numpy as np

from stepline.ipc.link import LinkPlan


class Spool:
    def __init__(self, plan: LinkPlan) -> None:
        self.waiting = np.zeros(plan.seats, np.int64)
        """The steps that each seat has yet to send."""
        self._pieces: list[deque[Any]] = [deque() for _ in range(plan.seats)]
        self._joined: deque[tuple[np.ndarray, np.ndarray, Any]] = deque()
        self._capacity = plan.ring.rows
        # Waiting for half a window keeps parcels few. The other half is a full chunk, so the consumer is not idle.
        self._portion = (plan.window or 2) // 2
        self._next_seat = 0

    def add(self, seat: int, rows: Any) -> None:
        if len(rows):
            self._pieces[seat].append(rows)
            self.waiting[seat] += len(rows)

    def add_joined(self, seats: np.ndarray, counts: np.ndarray, rows: Any) -> None:
        """The only rows of each of these seats, end to end. Where they fit, they are sent without being cut apart."""
        self._joined.append((seats, counts, rows))
        self.waiting[seats] = counts

    def drop(self, seat: int) -> None:
        while self._joined:
            self._cut_apart(*self._joined.popleft())
        self._pieces[seat].clear()
        self.waiting[seat] = 0

    def take(self, room: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]] | None:
        """Up to one ring entry of rows: their seats, each seat's count, and the pieces in that order."""
        while self._joined:
            seats, counts, rows = self._joined.popleft()
            if len(rows) <= self._capacity and (counts <= room[seats]).all():
                self.waiting[seats] = 0
                return seats, counts, [rows]
            self._cut_apart(seats, counts, rows)
        seats = self.waiting.nonzero()[0]
        seats = seats[room[seats] >= np.minimum(self.waiting[seats], self._portion)]
        if not len(seats):
            return None
        counts = np.minimum(self.waiting[seats], room[seats])
        if counts.sum() > self._capacity:
            seats, counts = self._share(seats, counts)
        self.waiting[seats] -= counts
        pieces: list[Any] = []
        for seat, count in zip(seats.tolist(), counts.tolist(), strict=True):
            queue = self._pieces[seat]
            while count:
                piece = queue.popleft()
                if len(piece) > count:
                    queue.appendleft(piece[count:])
                    piece = piece[:count]
                pieces.append(piece)
                count -= len(piece)
        return seats, counts, pieces

    def _cut_apart(self, seats: np.ndarray, counts: np.ndarray, rows: Any) -> None:
        for seat, count, end in zip(seats.tolist(), counts.tolist(), counts.cumsum().tolist(), strict=True):
            self._pieces[seat].append(rows[end - count : end])

    def _share(self, seats: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fill one entry, starting after the seat served last, so that a long sequence holds up no other."""
        turn = -int(np.searchsorted(seats, self._next_seat))
        seats, counts = np.roll(seats, turn), np.roll(counts, turn)
        counts = np.diff(np.minimum(counts.cumsum(), self._capacity), prepend=0)
        seats, counts = seats[counts > 0], counts[counts > 0]
        self._next_seat = seats[-1] + 1
        return seats, counts
