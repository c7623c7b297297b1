"""The end of a chain: it moves rows out of the last ring, and passes each marker on once its rows have arrived."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from stepline.ipc.layout import Steps
from stepline.ipc.link import Inlet
from stepline.ipc.messages import Parcel
from stepline.runtime.copiers import Copiers
from stepline.runtime.outputs import Outputs
from stepline.workers.plans import Traits

# A large parcel is copied in another thread. Most of its cost is the first touch of each page of the outputs.
_LARGE_BYTES = 2**19
# The kernel cuts a longer read short.
_HUGE_BYTES = 2**30


class Sink:
    def __init__(self, inlet: Inlet, traits: Traits, copiers: Copiers) -> None:
        self._inlet, self._gives, self._has_emit, self._copiers = inlet, traits.gives, traits.has_emit, copiers
        self._outputs = Outputs(inlet.plan.seats)
        self._discards = np.zeros(inlet.plan.seats, bool)
        self._listeners: dict[int, Callable[[Steps], None]] = {}
        self._arriving: deque[tuple[Parcel, Future[None] | None]] = deque()
        self._padding = np.empty(inlet.plan.ring.entry_bytes, np.uint8).data
        self.expect = self._outputs.expect

    def listen(self, seat: int, listener: Callable[[Steps], None], keep: bool) -> None:
        """Report the seat's steps as they come. Unless `keep`, they are not gathered as well."""
        self._listeners[seat], self._discards[seat] = listener, not keep

    def mute(self, seat: int) -> None:
        """Drop whatever still arrives for the seat."""
        self._listeners.pop(seat, None)
        self._discards[seat] = True

    def take(self, seat: int) -> np.ndarray:
        """The bytes of a seat whose last marker has been passed on. It is then ready for the next query."""
        self._listeners.pop(seat, None)
        self._discards[seat] = False
        return self._outputs.take(seat)

    def receive(self, parcel: Parcel) -> None:
        self._arriving.append((parcel, self._collect(parcel) if parcel.size else None))

    def endings(self) -> Iterator[list[Any]]:
        while self._arriving:
            parcel, copy = self._arriving[0]
            if copy and not copy.done():
                return
            if copy:
                copy.result()
            self._arriving.popleft()
            if parcel.size:
                self._inlet.release(parcel)
            yield from parcel.endings

    def _collect(self, parcel: Parcel) -> Future[None] | None:
        reader, entry = self._inlet.claim(parcel)
        block, seats, counts = reader.read(entry, parcel.size), parcel.seats, parcel.counts
        starts, in_ring = counts.cumsum() - counts, parcel.positions is None or not self._has_emit
        if not in_ring:
            block = block.take(parcel.positions, 0)
        elif parcel.positions is not None:  # Only padding lies between the seats' runs of rows.
            starts = parcel.positions[starts]
        flat, starts, sizes = block.reshape(-1), starts * self._gives.row_bytes, counts * self._gives.row_bytes
        if self._listeners:
            for seat, start, size in zip(seats.tolist(), starts.tolist(), sizes.tolist(), strict=True):
                if listener := self._listeners.get(seat):
                    listener(self._gives.unpack(flat[start : start + size].copy()))
        if (discarded := self._discards[seats]).any():
            seats, starts, sizes = seats[~discarded], starts[~discarded], sizes[~discarded]
        if not len(seats):
            return None
        if self._arriving and self._outputs.would_move(seats, sizes):
            wait([copy for _, copy in self._arriving if copy])
        places = self._outputs.extend(seats, sizes)
        if in_ring and _LARGE_BYTES <= len(flat) <= _HUGE_BYTES:
            return self._copiers.start(partial(reader.scatter, entry, self._padded(places, starts, sizes)))
        source = flat.data
        for place, start, end in zip(places, starts.tolist(), (starts + sizes).tolist(), strict=True):
            place[:] = source[start:end]
        return None

    def _padded(self, places: list[memoryview], starts: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        """With a place for every gap too, so that one read fills them all."""
        gaps = np.diff(starts, prepend=0)
        gaps[1:] -= sizes[:-1]
        for i in gaps.nonzero()[0][::-1].tolist():
            places.insert(i, self._padding[: gaps.item(i)])
        return places
