"""Each seat's output, as it grows."""

import numpy as np

_NOTHING = memoryview(bytearray())


class Outputs:
    """Sizes are in bytes. Every chunk of every query passes through `add`, so its loop does nothing but copy."""

    def __init__(self, seats: int) -> None:
        self._memory = [_NOTHING] * seats
        self._capacity = np.zeros(seats, np.int64)
        self._size = np.zeros(seats, np.int64)
        self._expected = [0] * seats

    def expect(self, seat: int, size: int) -> None:
        """With a right guess, each byte is copied once."""
        self._expected[seat] += size

    def add(self, seats: np.ndarray, source: memoryview, starts: np.ndarray, sizes: np.ndarray) -> None:
        filled = self._size[seats]
        self._size[seats] = needed = filled + sizes
        for i in (needed > self._capacity[seats]).nonzero()[0].tolist():
            self._grow(seats.item(i), filled.item(i), needed.item(i))
        memory = self._memory
        columns = np.array([seats, filled, needed, starts, starts + sizes]).tolist()
        for seat, here, until, start, end in zip(*columns, strict=True):
            memory[seat][here:until] = source[start:end]

    def take(self, seat: int) -> np.ndarray:
        """The seat's bytes, which leaves it empty for the next query."""
        taken = np.frombuffer(self._memory[seat], np.uint8, self._size.item(seat))
        self._memory[seat] = _NOTHING
        self._capacity[seat] = self._size[seat] = self._expected[seat] = 0
        return taken

    def _grow(self, seat: int, filled: int, needed: int) -> None:
        self._capacity[seat] = capacity = max(needed, self._expected[seat], 2 * filled)
        larger = np.empty(capacity, np.uint8).data
        larger[:filled] = self._memory[seat][:filled]
        self._memory[seat] = larger
