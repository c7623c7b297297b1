"""Which tile the GPU kernel uses for a product, and which products are left to cuBLAS. Measured on an H100."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple


class Tile(NamedTuple):
    """The part of a product that one block of threads computes, and how many `stages` of its loads are in flight."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Card(NamedTuple):
    """The properties of a GPU that tiles are chosen by."""

    processors: int
    shared_bytes: int
    cache_bytes: int
    major: int  # Of its compute capability.

    @property
    def hopper(self) -> bool:
        """Whether it is Hopper or later, and so has TMA and can start a kernel before the previous one ends."""
        return self.major >= 9


# By the number of float16 terms in a weight. A 16-bit weight counts as one.
THIN_TILE = {1: Tile(16, 64, 128, 4, 5), 2: Tile(16, 64, 128, 4, 4)}
WIDE_TILES = {
    1: [
        Tile(128, 256, 64, 8, 4),
        Tile(128, 128, 64, 8, 7),
        Tile(64, 128, 128, 4, 4),
        Tile(64, 64, 128, 4, 5),
        Tile(32, 64, 128, 4, 4),
    ],
    2: [Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 4), Tile(64, 64, 128, 4, 3), Tile(64, 32, 128, 4, 4)],
}
SMALLEST_TILE = Tile(16, 32, 32, 4, 2)
_THIN_BATCH = 32
# Multiplications that a processor does in the time it takes to load one value.
_BALANCE = 72


def beats_plain(linear: bool, batch: int, columns: int, depth: int, terms: int) -> bool:
    """Whether our kernel is faster than torch's operations for a product of this size."""
    if depth > max(2048, 2 * columns):
        return False  # Few, long tiles leave the card idle, where cuBLAS would split the depth.
    if not linear:
        return True
    if terms == 2:
        return columns * depth >= 2**15  # Below this, splitting the input takes longer than cuBLAS does.
    # With no gates to fuse, the gain is the early start: a microsecond, which counts only in a small layer.
    return batch <= 512 and columns * depth <= 2**22


def max_registers(tile: Tile, terms: int, card: Card) -> int | None:
    """A limit on a thread's registers, which leaves room for the next layer's `join_and_split` on the same processor.

    Only Hopper can meet it without spilling.
    """
    return 208 if tile.warps == 8 and terms == 2 and card.major == 9 else None


def tiles_to_try(
    linear: bool, batch: int, columns: int, depth: int, terms: int, card: Card, neighbours: int
) -> Iterator[Tile]:
    """Yields the fastest tile for a product, and then ever smaller ones.

    Only the compiler knows how much memory a tile needs, which varies with the card and with Triton's release. So the
    caller takes the first tile that turns out to fit.
    """
    tile = choose_tile(linear, batch, columns, depth, terms, card, neighbours)
    yield tile
    while tile.stages > 2:
        yield (tile := tile._replace(stages=tile.stages - 1))
    while tile[:3] != SMALLEST_TILE[:3]:
        rows, columns, depth = (max(side // 2, least) for side, least in zip(tile[:3], SMALLEST_TILE, strict=False))
        yield (tile := SMALLEST_TILE._replace(rows=rows, columns=columns, depth=depth))


def choose_tile(linear: bool, batch: int, columns: int, depth: int, terms: int, card: Card, neighbours: int) -> Tile:
    """The fastest tile among those whose operands fit in shared memory."""
    # Larger tiles load less in all, so stages that share a card do best on a share of it each. Two-term tiles have
    # no such gain, as they wait on arithmetic. A linear layer leaves room for the cells that it overlaps.
    processors = max(1, card.processors // (1 + neighbours if terms == 1 else 1) // (2 if linear else 1))

    def stages_that_fit(tile: Tile) -> int:
        return (card.shared_bytes - 1024) // ((tile.rows + tile.columns) * tile.depth * 2 * terms)

    def duration(tile: Tile) -> float:
        waves = ceil(ceil(batch / tile.rows) * ceil(columns / tile.columns) / processors)
        return waves * max(tile.rows + tile.columns, tile.rows * tile.columns / _BALANCE)

    candidates = [THIN_TILE[terms]] if batch <= _THIN_BATCH else WIDE_TILES[terms]
    tile = min((tile for tile in candidates if stages_that_fit(tile) >= 2), key=duration, default=SMALLEST_TILE)
    # A short product ends before a long pipeline has filled. A linear layer has no early half to hide its loads in.
    stages = 3 if depth <= 512 else 8 if linear and terms == 1 else tile.stages
    return tile._replace(stages=min(stages, stages_that_fit(tile)))
