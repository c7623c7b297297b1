"""Each seat's output, as it grows."""

import ctypes

import numpy as np

_NOTHING = np.empty(0, np.uint8)


class Outputs:
    """Sizes are in bytes. Places are addresses, so that a chunk takes no Python object for each of its queries."""

    def __init__(self, seats: int) -> None:
        self._memory = [_NOTHING] * seats
        self._address, self._capacity, self._size = np.zeros((3, seats), np.int64)
        self._expected = [0] * seats

    def expect(self, seat: int, size: int) -> None:
        """With a right guess, each byte is copied once."""
        self._expected[seat] += size

    def join(self, seats: list[int], sizes: np.ndarray) -> np.ndarray:
        """Lay outputs of exactly these sizes end to end in the array that is returned, until `release`."""
        index, ends = np.array(seats), sizes.cumsum()
        joined = np.empty(ends[-1], np.uint8)
        for seat in seats:
            self._memory[seat] = joined
        self._address[index], self._capacity[index] = joined.ctypes.data + ends - sizes, sizes
        return joined

    def release(self, seats: list[int]) -> None:
        for seat in seats:
            self._memory[seat] = _NOTHING
        index = np.array(seats)
        self._capacity[index] = self._size[index] = 0

    def would_move(self, seats: np.ndarray, sizes: np.ndarray) -> bool:
        """Whether `extend` would move an output, whose earlier places must then have been filled."""
        filled = self._size[seats]
        return bool(filled[filled + sizes > self._capacity[seats]].any())

    def extend(self, seats: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The place for each seat's next bytes. It is valid until the output moves or is taken."""
        filled = self._size[seats]
        self._size[seats] = needed = filled + sizes
        if (short := needed > self._capacity[seats]).any():
            grown = list(map(self._grow, *np.array([seats, filled, needed])[:, short].tolist()))
            self._address[seats[short]] = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in grown]  # type: ignore[arg-type]
            self._capacity[seats[short]] = list(map(len, grown))
        return self._address[seats] + filled

    def take(self, seat: int) -> np.ndarray:
        """The seat's bytes, which leaves it empty for the next query."""
        taken, self._memory[seat] = self._memory[seat][: self._size.item(seat)], _NOTHING
        self._capacity[seat] = self._size[seat] = self._expected[seat] = 0
        return taken

    def _grow(self, seat: int, filled: int, needed: int) -> np.ndarray:
        larger = np.empty(max(needed, self._expected[seat], 2 * filled), np.uint8)
        if filled:
            larger[:filled] = self._memory[seat][:filled]
        self._memory[seat] = larger
        return larger
