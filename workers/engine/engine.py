"""The loop of one stage: schedule a batch, run it, and record its outputs."""

import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepline.ipc.arrays import all_of, any_of, total
from stepline.ipc.fan_out import Outlet
from stepline.ipc.link import Receiver
from stepline.ipc.messages import CreditMessage, DataMessage, EndMarker, Outcome
from stepline.workers.cuda.device import Device, Fence
from stepline.workers.engine.cores import SharedCores
from stepline.workers.engine.input_buffer import InputBuffer
from stepline.workers.engine.observers import InputRecorder, Profiler
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.runner import Output, Runner
from stepline.workers.engine.scheduler import Batch, Phase, Scheduler
from stepline.workers.engine.zip import Zip
from stepline.workers.errors import RowsMixError, is_device_fault, is_out_of_memory, summary

# One batch runs while the next waits behind it, so the device never waits for the host.
_QUEUED_BATCHES = 2
_UNTIMED = nullcontext()


class InputLimit(NamedTuple):
    steps: int
    name: str


@dataclass
class InFlightBatch:
    """A batch that the device may not have finished, and the requests whose end must follow its rows."""

    batch: Batch
    output: Output
    serials: np.ndarray
    """The requests' serials at launch. Where one has changed since, the request is gone, and its rows are dropped."""
    fence: Fence = field(init=False)
    announced: bool = False
    endings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Requests and their serials."""


@dataclass
class Engine:
    """Moves requests through one replica of a stage. It never waits: `step` does what can be done now."""

    label: str
    device: Device
    receiver: Receiver | Zip
    sender: Outlet
    table: RequestTable
    inputs: InputBuffer
    scheduler: Scheduler
    runner: Runner
    input_limit: InputLimit | None
    cores: SharedCores | None = None
    input_recorder: InputRecorder | None = None
    profiler: Profiler | None = None

    def __post_init__(self) -> None:
        self.in_flight: deque[InFlightBatch] = deque()
        self._changed = False
        self._moved_at = time.monotonic()

    def stuck_for(self) -> float:
        """Seconds for which the device has had work and finished none."""
        return time.monotonic() - self._moved_at if self.in_flight else 0.0

    def receive(self, message: DataMessage | CreditMessage) -> None:
        """Take in new requests, input rows and ends from the stage before, or credit from the stage after."""
        self._changed = True
        if isinstance(message, CreditMessage):
            self.sender.credit(message)
            return
        self.device.activate()
        if message.opened:
            self.table.open(np.array(message.opened), message.keys, message.params)
            onward = [each._replace(first_max_steps=None) if each.first_max_steps else each for each in message.params]
            self.sender.open(message.opened, message.keys, onward)
        if message.size:
            self._accept_rows(message)
        if message.done:
            self.table.ended[message.done] = self.table.truncated[message.truncated] = True
        for marker in message.endings:
            self._abort(marker)

    def step(self) -> bool:
        """Returns whether another step may find more to do at once."""
        self._record()
        if not (self._changed or self.scheduler.is_waiting):
            return False
        self.device.activate()
        batch = self._schedule()
        if batch is not None:
            self._run(batch)
        self._changed = batch is not None or bool(self.table.failed)
        self.scheduler.sweep()
        self._end_requests()
        self._record()
        self.sender.flush()
        self.receiver.flush()
        return self._changed

    def _schedule(self) -> Batch | None:
        # Only batches of steps count. Others may be too short to keep the device busy until the next launch.
        queued = sum(each.batch.phase is Phase.STEP for each in self.in_flight) if self.in_flight else 0
        can_launch = queued < _QUEUED_BATCHES and self.sender.has_entry
        batch = self.scheduler.schedule(self.sender, busy=bool(self.in_flight)) if can_launch else None
        if self.profiler and batch is None:
            self.profiler.note_idle(self.sender, self.table, can_launch)
        return batch

    def _run(self, batch: Batch) -> None:
        try:
            with self.profiler.timing(batch) if self.profiler else self.cores or _UNTIMED:
                output = self.runner.run(batch)
        except Exception as error:
            self._blame(batch, error)
            return
        if output is not None:
            self._hand_on(batch, output)
            self.sender.spend(batch.requests, output.counts)
        self.scheduler.advance(batch)
        if batch.phase is Phase.STEP:
            self.receiver.consumed(batch.requests, batch.counts)

    def _hand_on(self, batch: Batch, output: Output) -> None:
        if output.block is not None:
            self.sender.load(output.block, batch.requests)
        flight, is_alone = InFlightBatch(batch, output, self.table.serial[batch.requests]), not self.in_flight
        # Live steps go ahead of the bookkeeping. Other rows wait for it, so that their end markers travel with them.
        goes_ahead = is_alone and output.report is None and any_of(self.table.live[batch.requests])
        if goes_ahead and self.sender.fenced:
            self._announce(flight)
        flight.fence = self.device.fence()
        if is_alone:
            self._moved_at = time.monotonic()
        self.in_flight.append(flight)
        if goes_ahead and not flight.announced:
            self._record()

    def _record(self) -> None:
        """Announce the outputs of the batches in flight, in order, as each becomes known."""
        while self.in_flight:
            oldest = self.in_flight[0]
            # Where the ring orders the rows by itself, the consumer can queue its work behind ours.
            if not oldest.announced and oldest.output.report is None and self.sender.fenced:
                self._announce(oldest)
            if not oldest.fence.query():
                return
            if not oldest.announced:
                self._announce(oldest)
            self.in_flight.popleft()
            self._changed, self._moved_at = True, time.monotonic()

    def _announce(self, flight: InFlightBatch) -> None:
        requests, output, flight.announced = flight.batch.requests, flight.output, True
        current = self.table.serial[requests] == flight.serials
        counts, positions = output.counts if all_of(current) else output.counts * current, None
        if output.report is not None:
            real = output.report[:, :-1].astype(bool) & current[:, None]
            counts, positions = real.sum(1), real.ravel().nonzero()[0]
            self.scheduler.update(requests[current], counts[current], output.report[current, -1])
            self._end_requests(behind=flight)
        elif output.block is not None and total(counts) < output.block.shape[0]:
            if output.columns is None:
                positions = current.repeat(output.counts).nonzero()[0]
            else:
                positions = (np.arange(output.columns) < counts[:, None]).ravel().nonzero()[0]
        if counts is not output.counts:  # The launch spent credit for the most outputs that there could be.
            self.sender.spend(requests, counts - output.counts)

        for ending, serials in flight.endings:
            self._end_outputs(ending[self.table.serial[ending] == serials])
        if output.block is not None:
            if not all_of(counts):
                requests, counts = requests[counts > 0], counts[counts > 0]
            self.sender.announce(requests, counts, positions)

    def _blame(self, batch: Batch, error: Exception) -> None:
        """Fail a request that ran alone. Of several, have each run alone next, to show which was the cause."""
        is_alone, is_sized_by_request = len(batch.requests) == 1, batch.phase in (Phase.PREFILL, Phase.FORWARD)
        lacks_memory = is_out_of_memory(error) and not (is_alone and is_sized_by_request)
        if lacks_memory or is_device_fault(error) or isinstance(error, RowsMixError):
            raise error
        if is_alone:
            self.table.fail(batch.requests.item(), summary(error))
        else:
            self.table.solo[batch.requests] = True

    def _accept_rows(self, message: DataMessage) -> None:
        table, requests, counts = self.table, message.requests, message.counts
        table.received[requests] += counts
        if limit := self.input_limit:
            for request in requests[table.running[requests] & (table.received[requests] > limit.steps)].tolist():
                reason = f"{self.label}: its input is over {limit.name}, {limit.steps} steps"
                self._abort(EndMarker(request, Outcome.FAILED, reason, refused=True))
        wanted = table.running[requests]
        reader, entry = self.receiver.claim(message)
        block = reader.read(entry, message.size)
        self.inputs.accept(message, block, wanted)
        if self.input_recorder:
            self.input_recorder.copy(message, self.device.upload(block))
        self.receiver.release(message)
        if not all_of(wanted):
            self.receiver.consumed(requests[~wanted], counts[~wanted])

    def _end_requests(self, behind: InFlightBatch | None = None) -> None:
        """Send the markers of failed and completed requests. An end must not overtake its rows."""
        table = self.table
        while table.failed:
            request, reason = table.failed.pop()
            self._abort(EndMarker(request, Outcome.FAILED, f"{self.label}: {reason}"))
        if behind is None and self.in_flight and not self.in_flight[-1].announced:
            behind = self.in_flight[-1]
        if not table.completed:
            return
        requests, table.completed = np.array(table.completed), []
        requests = requests[table.is_open[requests]]
        if behind is None:
            self._end_outputs(requests)
        else:
            behind.endings.append((requests, table.serial[requests]))

    def _end_outputs(self, requests: np.ndarray) -> None:
        self.sender.complete(requests.tolist(), requests[self.table.truncated[requests]].tolist())
        self._release(requests)

    def _abort(self, marker: EndMarker) -> None:
        """The marker goes on even if the request has left this stage: it may still be running in the next."""
        if self.table.is_open[marker.request]:
            self._release(np.array([marker.request]))
        self.sender.end(marker)

    def _release(self, requests: np.ndarray) -> None:
        self.receiver.consumed(requests, self.inputs.drop(requests))
        self.scheduler.release(requests)
        self.table.close(requests)
