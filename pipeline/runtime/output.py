"""A query's output, as it grows."""

import numpy as np


class OutputBuffer:
    __slots__ = ("_expected", "_memory", "size")

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())
        self._expected = self.size = 0

    def expect(self, size: int) -> None:
        """A right guess means that each byte is copied once."""
        self._expected += size

    def append(self, piece: memoryview) -> None:
        start, self.size = self.size, self.size + len(piece)
        if self.size > len(self._memory):
            larger = np.empty(max(self.size, self._expected, 2 * start), np.uint8).data
            larger[:start], self._memory = self._memory[:start], larger
        self._memory[start : self.size] = piece

    def bytes(self) -> np.ndarray:
        return np.frombuffer(self._memory, np.uint8, self.size)
