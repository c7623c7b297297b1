"""Each seat's output, as it grows."""

import numpy as np

_NOTHING = memoryview(bytearray())


class Outputs:
    """Sizes are in bytes. Every chunk of every query passes through here, so the loops do nothing but slice."""

    def __init__(self, seats: int) -> None:
        self._memory = [_NOTHING] * seats
        self._capacity = np.zeros(seats, np.int64)
        self._size = np.zeros(seats, np.int64)
        self._expected = [0] * seats

    def expect(self, seat: int, size: int) -> None:
        """With a right guess, each byte is copied once."""
        self._expected[seat] += size

    def would_move(self, seats: np.ndarray, sizes: np.ndarray) -> bool:
        """Whether `extend` would copy what is there already, which must then have arrived."""
        filled = self._size[seats]
        return bool(filled[filled + sizes > self._capacity[seats]].any())

    def extend(self, seats: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        """The places for each seat's next bytes."""
        filled = self._size[seats]
        self._size[seats] = needed = filled + sizes
        capacities, memory = self._capacity[seats], self._memory
        if (short := needed > capacities).any():
            columns = np.array([seats, filled, needed])[:, short].tolist()
            self._capacity[seats[short]] = list(map(self._grow, *columns))
        columns = np.array([seats, filled, needed]).tolist()
        return [memory[seat][start:end] for seat, start, end in zip(*columns, strict=True)]

    def take(self, seat: int) -> np.ndarray:
        """The seat's bytes, which leaves it empty for the next query."""
        memory, size = self._memory[seat], self._size.item(seat)
        self._memory[seat] = _NOTHING
        self._capacity[seat] = self._size[seat] = self._expected[seat] = 0
        return memory.obj[:size] if size else np.empty(0, np.uint8)  # type: ignore[index]

    def _grow(self, seat: int, filled: int, needed: int) -> int:
        larger = np.empty(max(needed, self._expected[seat], 2 * filled), np.uint8).data
        if filled:
            larger[:filled] = self._memory[seat][:filled]
        self._memory[seat] = larger
        return len(larger)
