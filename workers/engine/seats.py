"""The queries that a stage knows of, a seat each."""

import numpy as np

from stepline.ipc.messages import Terms


class Seats:
    """Arrays indexed by seat, so that planning a chunk takes no loop over queries."""

    def __init__(self, count: int) -> None:
        self.taken = np.zeros(count, bool)
        self.key = np.zeros(count, np.int64)
        self.terms: dict[int, Terms] = {}
        self.serial = np.zeros(count, np.int64)
        """Changes whenever a seat is given up, which voids what is still in flight for it."""
        self.running = np.zeros(count, bool)
        """There is work left to launch."""
        self.ended = np.zeros(count, bool)
        """All input has arrived."""
        self.received = np.zeros(count, np.int64)
        self.truncated = np.zeros(count, bool)
        self.live = np.zeros(count, bool)
        self.solo = np.zeros(count, bool)
        """It was in a batch that raised, and runs alone to show whether it was the cause."""
        self._last_run = np.zeros(count, np.int64)
        self._clock = 0
        self.completed: list[int] = []
        """Seats whose last output has been launched, for the engine to end."""
        self.failed: list[tuple[int, str]] = []

    def open(self, seats: np.ndarray, keys: list[int], terms: list[Terms]) -> None:
        self.taken[seats] = self.running[seats] = True
        self.ended[seats] = self.truncated[seats] = self.solo[seats] = False
        self.key[seats], self.received[seats] = keys, 0
        # A newcomer joins the back of the queue. At the front, a stream of short queries would starve the rest.
        self._last_run[seats] = self._clock
        for each in terms:
            self.terms[each.seat], self.live[each.seat] = each, each.live

    def vacate(self, seats: np.ndarray) -> None:
        self.taken[seats] = self.running[seats] = self.live[seats] = False
        self.serial[seats] += 1
        for seat in seats.tolist() if self.terms else ():
            self.terms.pop(seat, None)

    def complete(self, seats: np.ndarray) -> None:
        self.running[seats] = False
        self.completed += seats.tolist()

    def fail(self, seat: int, reason: str) -> None:
        self.running[seat] = False
        self.failed.append((seat, reason))

    def choose(self, ready: np.ndarray, limit: int) -> np.ndarray:
        """Up to `limit` of the `ready` seats, those that ran least recently first."""
        if len(ready) > 1:
            ready = ready[self._last_run[ready].argsort(kind="stable")[:limit]]
            if (solo := self.solo[ready]).any():
                return ready[solo][:1]
        return ready

    def ran(self, seats: np.ndarray) -> None:
        self._clock += 1
        self._last_run[seats] = self._clock
        self.solo[seats] = False
