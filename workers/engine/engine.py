"""The loop of one stage: take input in, launch work, hand results on."""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from stepline.ipc.link import Inlet, Outlet
from stepline.ipc.messages import Credit, Ending, Opening, Outcome, Parcel
from stepline.workers.device import Device, Fence
from stepline.workers.engine.batch import Batch, Batcher
from stepline.workers.engine.recorder import Recorder
from stepline.workers.engine.seats import Seats
from stepline.workers.engine.tap import Tap

# One batch runs while the next waits behind it, so the device never waits for the host.
_QUEUED_BATCHES = 2


@dataclass
class Flight:
    """A batch on the device, and the seats whose end must follow its rows."""

    batch: Batch
    serials: np.ndarray
    fence: Fence
    announced: bool = False
    endings: list[tuple[int, int]] = field(default_factory=list)


class Engine:
    """Never waits: `tick` does what can be done now, and reads a batch's masks only once the device is past it."""

    def __init__(
        self,
        label: str,
        device: Device,
        inlet: Inlet,
        outlet: Outlet,
        table: Seats,
        batcher: Batcher,
        max_input: int | None,
    ) -> None:
        self._label, self._device, self._inlet, self._outlet = label, device, inlet, outlet
        self._table, self._batcher, self._max_input = table, batcher, max_input
        self._flights: deque[Flight] = deque()
        self.tap: Tap | None = None
        self.recorder: Recorder | None = None
        self._changed = False
        self._moved_at = time.monotonic()

    @property
    def in_flight(self) -> bool:
        return bool(self._flights)

    @property
    def serves_live_input(self) -> bool:
        return bool(self._table.live.any())

    def stuck_for(self) -> float:
        """Seconds for which the device has had work and finished none."""
        return time.monotonic() - self._moved_at if self._flights else 0.0

    def receive(self, message: Parcel | Credit) -> None:
        self._changed = True
        if isinstance(message, Credit):
            self._outlet.credit(message)
            return
        self._device.activate()
        for fields in message.openings:
            self._table.open(opening := Opening(*fields))
            self._outlet.open(opening)
        if message.size:
            self._accept(message)
        for fields in message.endings:
            self._end_input(Ending(*fields))

    def tick(self) -> bool:
        """Returns whether another tick may find more to do at once."""
        self._hand_on()
        if not self._changed:
            return False
        self._device.activate()
        self._changed = self._launch()
        self._batcher.sweep()
        self._end_queries()
        self._hand_on()
        self._outlet.flush()
        self._inlet.flush()
        return self._changed

    def _accept(self, parcel: Parcel) -> None:
        table, seats, counts = self._table, parcel.seats, parcel.counts
        table.received[seats] += counts
        if self._max_input is not None:
            for seat in seats[table.running[seats] & (table.received[seats] > self._max_input)].tolist():
                reason = f"{self._label}: its input is over max_input, {self._max_input} steps"
                self._abort(Ending(seat, Outcome.FAILED, reason, refused=True))
        wanted = table.running[seats]
        reader, entry = self._inlet.claim(parcel)
        block = reader.read(entry, parcel.size)
        self._batcher.inbox.accept(parcel, block, wanted)
        if self.tap:
            self.tap.copy(parcel, self._device.upload(block))
        self._inlet.release(parcel)
        if np.count_nonzero(wanted) < len(wanted):
            self._inlet.consumed(seats[~wanted], counts[~wanted])

    def _end_input(self, ending: Ending) -> None:
        if ending.outcome in (Outcome.FAILED, Outcome.CANCELLED):
            self._abort(ending)
        else:
            self._table.ended[ending.seat] = True
            self._table.truncated[ending.seat] |= ending.outcome == Outcome.TRUNCATED

    def _launch(self) -> bool:
        if len(self._flights) >= _QUEUED_BATCHES + self._small_flights() or not self._outlet.has_entry:
            if self.recorder:
                self.recorder.hold_back(self._outlet)
            return False
        batch = (self.recorder or self._batcher).launch(self._outlet, busy=bool(self._flights))
        if batch is None:
            return False
        if batch.steps is not None:
            self._inlet.consumed(batch.seats, batch.steps)
        if len(batch.seats):
            self._outlet.spend(batch.seats, batch.counts)
            if batch.block is not None:
                self._outlet.load(batch.block)
            if not self._flights:
                self._moved_at = time.monotonic()
            self._flights.append(Flight(batch, self._table.serial[batch.seats], self._device.fence()))
        return True

    def _small_flights(self) -> int:
        """Flights that take no steps are over in a moment, and must not stand in for the batch that waits."""
        return sum(flight.batch.steps is None for flight in self._flights)

    def _hand_on(self) -> None:
        while self._flights:
            flight = self._flights[0]
            # Where the ring orders the rows by itself, the consumer can queue its work behind ours.
            if not flight.announced and flight.batch.report is None and self._outlet.fenced:
                self._announce(flight)
            if not flight.fence.query():
                return
            if not flight.announced:
                self._announce(flight)
            self._flights.popleft()
            self._changed, self._moved_at = True, time.monotonic()

    def _announce(self, flight: Flight) -> None:
        batch, flight.announced = flight.batch, True
        current = self._table.serial[batch.seats] == flight.serials
        counts, positions = batch.counts * current, None
        if batch.report is not None:
            real = batch.report[:, :-1].astype(bool) & current[:, None]
            counts, positions = real.sum(1), real.ravel().nonzero()[0]
            self._batcher.settle(batch.seats[current], counts[current], batch.report[current, -1])
            self._end_queries(behind=flight)
        elif batch.block is not None and counts.sum() < batch.block.shape[0]:
            if batch.columns is None:
                positions = current.repeat(batch.counts).nonzero()[0]
            else:
                positions = (np.arange(batch.columns) < counts[:, None]).ravel().nonzero()[0]
        self._outlet.spend(batch.seats, counts - batch.counts)
        for seat, serial in flight.endings:
            if self._table.serial[seat] == serial:
                self._end_output(seat)
        if batch.block is not None:
            self._outlet.announce(batch.seats[counts > 0], counts[counts > 0], positions)

    def _end_queries(self, behind: Flight | None = None) -> None:
        """Send the markers of failed and completed queries. An end must not overtake its rows."""
        table = self._table
        while table.failed:
            seat, reason = table.failed.pop()
            self._abort(Ending(seat, Outcome.FAILED, f"{self._label}: {reason}"))
        if behind is None and self._flights and not self._flights[-1].announced:
            behind = self._flights[-1]
        while table.completed:
            seat = table.completed.pop()
            if seat not in table.openings:
                continue
            if behind is None:
                self._end_output(seat)
            else:
                behind.endings.append((seat, table.serial[seat]))

    def _end_output(self, seat: int) -> None:
        self._outlet.end(Ending(seat, Outcome.TRUNCATED if self._table.truncated[seat] else Outcome.DONE))
        self._vacate(seat)

    def _abort(self, ending: Ending) -> None:
        """The marker goes on even if the query has left this stage: it may still be running in the next."""
        if ending.seat in self._table.openings:
            self._vacate(ending.seat)
        self._outlet.end(ending)

    def _vacate(self, seat: int) -> None:
        if unused := self._batcher.inbox.drop(seat):
            self._inlet.consumed(seat, unused)
        self._batcher.drop(seat)
        self._table.vacate(seat)
