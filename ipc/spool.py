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
        self._capacity = plan.ring.rows
        # Waiting for half a window keeps parcels few. The other half is a full chunk, so the consumer is not idle.
        self._portion = (plan.window or 2) // 2
        self._next_seat = 0

    def add(self, seat: int, rows: Any) -> None:
        if len(rows):
            self._pieces[seat].append(rows)
            self.waiting[seat] += len(rows)

    def drop(self, seat: int) -> None:
        self._pieces[seat].clear()
        self.waiting[seat] = 0

    def take(self, room: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]] | None:
        """Up to one ring entry of rows: their seats, each seat's count, and the pieces in that order."""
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

    def _share(self, seats: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fill one entry, starting after the seat served last, so that a long sequence holds up no other."""
        turn = -int(np.searchsorted(seats, self._next_seat))
        seats, counts = np.roll(seats, turn), np.roll(counts, turn)
        counts = np.diff(np.minimum(counts.cumsum(), self._capacity), prepend=0)
        seats, counts = seats[counts > 0], counts[counts > 0]
        self._next_seat = seats[-1] + 1
        return seats, counts
