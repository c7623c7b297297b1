"""Which tile the GPU kernel uses for a product."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    swap: bool = False
    promote: bool = True


def choose_tile(kind: str, batch: int, columns: int, depth: int, terms: int, processors: int) -> Tile | None:
    if batch <= 16:
        return Tile(16, 32, 128, 4, 4)
    if batch <= 128 or kind == "linear":
        return Tile(64, 64, 128 // terms, 4, 3)
    return Tile(128, 128, 64 // terms, 8, 3)
