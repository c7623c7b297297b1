"""The end of a chain: it moves rows out of the last ring, and passes each marker on once its rows have arrived."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

import numpy as np

from stepline.ipc.layout import Layout, Steps
from stepline.ipc.link import Inlet
from stepline.ipc.messages import Parcel
from stepline.runtime.copiers import Copiers
from stepline.runtime.outputs import Outputs

# A large parcel is copied in another thread. Most of its cost is the first touch of each page of the outputs.
_LARGE_BYTES = 2**19


class Sink:
    def __init__(self, inlet: Inlet, gives: Layout, copiers: Copiers) -> None:
        self._inlet, self._gives, self._copiers = inlet, gives, copiers
        self._outputs = Outputs(inlet.plan.seats)
        self._discarded: set[int] = set()
        self._listeners: dict[int, Callable[[Steps], None]] = {}
        self._arriving: deque[tuple[Parcel, Future[None] | None]] = deque()
        self.expect, self.join, self.release = self._outputs.expect, self._outputs.join, self._outputs.release

    def listen(self, seat: int, listener: Callable[[Steps], None], keep: bool) -> None:
        """Report the seat's steps as they come. Unless `keep`, they are not gathered as well."""
        self._listeners[seat] = listener
        if not keep:
            self._discarded.add(seat)

    def mute(self, seat: int) -> None:
        """Drop whatever still arrives for the seat."""
        self._listeners.pop(seat, None)
        self._discarded.add(seat)

    def take(self, seat: int) -> np.ndarray:
        """The bytes of a seat whose last marker has been passed on. It is then ready for the next query."""
        self._listeners.pop(seat, None)
        self._discarded.discard(seat)
        return self._outputs.take(seat)

    def receive(self, parcel: Parcel) -> None:
        self._arriving.append((parcel, self._collect(parcel) if parcel.size else None))

    def arrived(self) -> Iterator[Parcel]:
        while self._arriving:
            parcel, copy = self._arriving[0]
            if copy and not copy.done():
                return
            if copy:
                copy.result()
            self._arriving.popleft()
            if parcel.size:
                self._inlet.release(parcel)
            yield parcel

    def _collect(self, parcel: Parcel) -> Future[None] | None:
        reader, entry = self._inlet.claim(parcel)
        if self._listeners:
            self._tell_listeners(parcel, reader.read(entry, parcel.size))
        if self._discarded:
            kept = np.array([seat not in self._discarded for seat in parcel.seats.tolist()], bool)
            if not kept.any():
                return None
            parcel = _only(parcel, kept)
        if not len(parcel.seats):
            return None
        row_bytes = self._gives.row_bytes
        sizes, copies = parcel.counts * row_bytes, [copy for _, copy in self._arriving if copy]
        if copies and self._outputs.would_move(parcel.seats, sizes):
            wait(copies)
        stretches = _stretches(parcel, self._outputs.extend(parcel.seats, sizes), row_bytes)

        def copy(_: Outputs = self._outputs) -> None:  # The places must outlive it, even if the chain does not.
            reader.scatter(entry, *stretches)

        if parcel.size * row_bytes >= _LARGE_BYTES:
            return self._copiers.start(copy)
        copy()
        return None

    def _tell_listeners(self, parcel: Parcel, block: np.ndarray) -> None:
        end = 0
        for seat, count in zip(parcel.seats.tolist(), parcel.counts.tolist(), strict=True):
            start, end = end, end + count
            if listener := self._listeners.get(seat):
                rows = block[start:end].copy() if parcel.positions is None else block[parcel.positions[start:end]]
                listener(self._gives.unpack(rows))


def _stretches(parcel: Parcel, places: np.ndarray, row_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each run of one seat's adjacent rows starts in the entry, its size, and its place in that seat's output."""
    counts, positions = parcel.counts, parcel.positions
    ends = counts.cumsum()
    firsts = ends - counts
    starts = firsts if positions is None else positions[firsts]
    if positions is None or (positions[ends - 1] - starts < counts).all():
        return starts * row_bytes, counts * row_bytes, places
    # An `emit` mask has left holes among a seat's rows.
    begins = np.diff(positions, prepend=0) != 1
    begins[firsts] = True
    cuts = begins.nonzero()[0]
    owners = ends.searchsorted(cuts, "right")
    sizes = np.diff(cuts, append=ends[-1]) * row_bytes
    return positions[cuts] * row_bytes, sizes, places[owners] + (cuts - firsts[owners]) * row_bytes


def _only(parcel: Parcel, kept: np.ndarray) -> Parcel:
    positions = np.arange(parcel.size) if parcel.positions is None else parcel.positions
    positions = positions[kept.repeat(parcel.counts)]
    return parcel._replace(seats=parcel.seats[kept], counts=parcel.counts[kept], positions=positions)
