"""The loop of one stage: take input in, launch work, hand results on."""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from stepline.ipc.link import Inlet, Outlet
from stepline.ipc.messages import Credit, Ending, Outcome, Parcel, Terms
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
    endings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Seats and their serials."""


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
        if message.opened:
            terms = [Terms(*fields) for fields in message.terms]
            self._table.open(np.array(message.opened), message.keys, terms)
            self._outlet.open(message.opened, message.keys, terms)
        if message.size:
            self._accept(message)
        if message.done:
            self._table.ended[message.done] = True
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
        if ending.outcome == Outcome.TRUNCATED:
            self._table.ended[ending.seat] = self._table.truncated[ending.seat] = True
        else:
            self._abort(ending)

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
                self._outlet.load(batch.block, batch.seats)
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
        for seats, serials in flight.endings:
            self._end_outputs(seats[self._table.serial[seats] == serials])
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
        if not table.completed:
            return
        seats, table.completed = np.array(table.completed), []
        seats = seats[table.taken[seats]]
        if behind is None:
            self._end_outputs(seats)
        else:
            behind.endings.append((seats, table.serial[seats]))

    def _end_outputs(self, seats: np.ndarray) -> None:
        truncated = self._table.truncated[seats]
        self._outlet.complete(seats[~truncated].tolist())
        for seat in seats[truncated].tolist():
            self._outlet.end(Ending(seat, Outcome.TRUNCATED))
        self._vacate(seats)

    def _abort(self, ending: Ending) -> None:
        """The marker goes on even if the query has left this stage: it may still be running in the next."""
        if self._table.taken[ending.seat]:
            self._vacate(np.array([ending.seat]))
        self._outlet.end(ending)

    def _vacate(self, seats: np.ndarray) -> None:
        self._inlet.consumed(seats, self._batcher.inbox.drop(seats))
        self._batcher.drop(seats)
        self._table.vacate(seats)
