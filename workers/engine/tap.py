"""Keeping what a stage receives, so that `verify` can judge each stage on the input that it really had."""

from collections import defaultdict

import numpy as np
from torch import Tensor

from stepline.ipc.messages import Parcel
from stepline.workers.engine.seats import Seats


class Tap:
    def __init__(self, table: Seats) -> None:
        self._table = table
        self._parcels: list[tuple[list[int | None], Parcel, Tensor]] = []

    def copy(self, parcel: Parcel, block: Tensor) -> None:
        """The copy stays on the device. Waiting for it here would hide the races that `verify` is there to find."""
        keys = [self._table.key.item(seat) if self._table.taken[seat] else None for seat in parcel.seats.tolist()]
        self._parcels.append((keys, parcel, block.clone()))

    def rows(self) -> dict[int | None, np.ndarray]:
        """Each query's input as `uint8[T, row_bytes]`, by its key."""
        pieces = defaultdict(list)
        for keys, parcel, block in self._parcels:
            rows = block.cpu().numpy()[slice(None) if parcel.positions is None else parcel.positions]
            for key, piece in zip(keys, np.split(rows, parcel.counts.cumsum()), strict=False):
                pieces[key].append(piece)
        return {key: np.concatenate(parts) for key, parts in pieces.items()}
