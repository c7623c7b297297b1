"""Where a stage keeps the input that has left the ring and not yet been run."""

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.layout import Layout
from stepline.ipc.link import LinkPlan
from stepline.ipc.messages import Parcel
from stepline.workers.device import Device

_LOOSE_PIECES = 32


def _word(row_bytes: int) -> torch.dtype:
    """The widest integer that tiles a row. Gathering bytes one by one would be several times slower."""
    return next(word for word in (torch.int64, torch.int32, torch.int16, torch.uint8) if row_bytes % word.itemsize == 0)


class WindowInbox:
    """A circular buffer of one window per seat, in one tensor whose address a graph can keep."""

    def __init__(self, link: LinkPlan, device: Device, idle_row: Tensor) -> None:
        self.available = np.zeros(link.seats, np.int64)
        self._device, self._window = device, link.window or 1
        self._head = np.zeros(link.seats, np.int64)
        self._base = np.arange(link.seats) // len(link.consumers) * self._window
        self._trash = int(self._base[-1]) + self._window
        self.idle_index = self._trash + 1
        word = _word(link.ring.row_bytes)
        self._rows = idle_row.new_empty(self.idle_index + 1, link.ring.row_bytes // word.itemsize, dtype=word)
        self._bytes = self._rows.view(torch.uint8)
        self._bytes[self.idle_index] = idle_row[0]

    def accept(self, parcel: Parcel, block: np.ndarray | Tensor, wanted: np.ndarray) -> None:
        """Copy in the rows of the parcel's seats that are `wanted`."""
        seats, counts = parcel.seats, parcel.counts
        if len(seats) == 1 and parcel.positions is None and wanted[0] and self._append(int(seats[0]), block):
            return
        first_rows = counts.cumsum() - counts
        steps = np.arange(counts.sum()) + (self._head[seats] + self.available[seats] - first_rows).repeat(counts)
        targets = self._base[seats].repeat(counts) + steps % self._window
        if not wanted.all():
            targets[~wanted.repeat(counts)] = self._trash
        if parcel.positions is not None:
            real, targets = targets, np.full(parcel.size, self._trash)
            targets[parcel.positions] = real
        self._rows.index_copy_(0, self._device.upload(targets), self._device.upload(block).view(self._rows.dtype))
        self.available[seats] += counts * wanted

    def _append(self, seat: int, block: np.ndarray | Tensor) -> bool:
        """A lone query's rows take one plain copy, unless they wrap round. Its latency is all launches."""
        start, count = (self._head.item(seat) + self.available.item(seat)) % self._window, block.shape[0]
        if start + count > self._window:
            return False
        start += self._base.item(seat)
        self._device.copy(self._bytes[start : start + count], block)
        self.available[seat] += count
        return True

    def indices(self, seats: np.ndarray, counts: np.ndarray, steps: int) -> np.ndarray:
        """`[steps, len(seats)]` for `gather`. Steps past a seat's count get a row that is valid for the model."""
        offsets = np.arange(steps)[:, None]
        rows = self._base[seats] + (self._head[seats] + offsets) % self._window
        return np.where(offsets < counts, rows, self.idle_index)

    def gather(self, indices: Tensor) -> Tensor:
        return self._rows.index_select(0, indices).view(torch.uint8)

    def consume(self, seats: np.ndarray, counts: np.ndarray) -> None:
        self._head[seats] += counts
        self.available[seats] -= counts

    def drop(self, seats: np.ndarray) -> np.ndarray:
        """Forget the seats' input, and return the steps of credit that each held."""
        counts, self.available[seats] = self.available[seats], 0
        return counts


class WholeInbox:
    """Gathers each query's input until all of it is there."""

    def __init__(self, takes: Layout, device: Device) -> None:
        self._device = device
        self._nothing = torch.empty(0, takes.row_bytes, dtype=torch.uint8, device=device.torch_device)
        self._pieces: dict[int, list[Tensor]] = {}

    def accept(self, parcel: Parcel, block: np.ndarray | Tensor, wanted: np.ndarray) -> None:
        rows = self._device.upload(block)
        rows = rows.clone() if parcel.positions is None else rows[self._device.upload(parcel.positions.copy())]
        for seat, piece, keep in zip(parcel.seats.tolist(), rows.split(parcel.counts.tolist()), wanted, strict=True):
            if keep:
                pieces = self._pieces.setdefault(seat, [])
                pieces.append(piece)
                # Each piece is a view that keeps its whole parcel alive, which a long query must not do for ever.
                if len(pieces) % _LOOSE_PIECES == 0:
                    pieces[-_LOOSE_PIECES:] = [
                        torch.cat(pieces[-_LOOSE_PIECES:]),
                        *[self._nothing] * (_LOOSE_PIECES - 1),
                    ]

    def whole(self, seat: int) -> Tensor:
        return torch.cat(self._pieces.get(seat) or [self._nothing])

    def drop(self, seats: np.ndarray) -> np.ndarray:
        for seat in seats.tolist():
            self._pieces.pop(seat, None)
        return np.zeros_like(seats)
