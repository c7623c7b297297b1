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
        self._discards = np.zeros(inlet.plan.seats, bool)
        self._listeners: dict[int, Callable[[Steps], None]] = {}
        self._arriving: deque[tuple[Parcel, Future[None] | None]] = deque()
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
        kept = ~self._discards[parcel.seats]
        if not kept.any():
            return None
        row_bytes = self._gives.row_bytes
        seats, sizes = parcel.seats, parcel.counts * kept * row_bytes
        if self._arriving and self._outputs.would_move(seats, sizes):
            wait([copy for _, copy in self._arriving if copy])
        owners, earlier_rows, starts, lengths = _runs(parcel, kept)
        places = self._outputs.extend(seats, sizes)[owners] + earlier_rows * row_bytes

        def copy(_: Outputs = self._outputs) -> None:  # The places must outlive it, even if the chain does not.
            reader.scatter(entry, starts * row_bytes, lengths * row_bytes, places)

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


def _runs(parcel: Parcel, kept: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each stretch of adjacent rows of one kept seat: that seat's index in the parcel, how many of its rows come
    before, and where the stretch starts in the entry and how long it is."""
    counts, positions = parcel.counts, parcel.positions
    ends = counts.cumsum()
    firsts = seat_firsts = ends - counts
    if positions is not None:
        begins = np.ones(len(positions), bool)
        begins[1:] = positions[1:] != positions[:-1] + 1
        begins[seat_firsts] = True
        firsts = begins.nonzero()[0]
    owners, lengths = ends.searchsorted(firsts, "right"), np.concatenate([firsts[1:], ends[-1:]]) - firsts
    runs = owners, firsts - seat_firsts[owners], firsts if positions is None else positions[firsts], lengths
    return runs if kept.all() else tuple(column[kept[owners]] for column in runs)
