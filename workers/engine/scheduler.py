"""Choosing a stage's next batch. A scheduler works on the host, with NumPy, and never sees a tensor."""

from collections.abc import Callable
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from stepline.ipc.arrays import any_of, largest, span, total
from stepline.ipc.control import EngineConfig, ModelSpec
from stepline.ipc.fan_out import Outlet
from stepline.workers.engine.input_buffer import InputBuffer
from stepline.workers.engine.requests import RequestTable
from stepline.workers.models.kinds import GenerateModel, StepModel
from stepline.workers.state.store import StateStore

BAD_TOKEN = "a token id in its input is outside the model's vocabulary"
PREFILL_STEPS = 16384


class Phase(Enum):
    """What a batch does."""

    STEP = auto()
    PREFILL = auto()
    FINISH = auto()
    """The outputs that are due once the input has ended: those of `flush`, or the last one under `keep: last`."""
    FORWARD = auto()
    """A batch model's call on whole inputs."""
    SEND = auto()
    """Handing on part of what such a call gave."""


class Mode(Enum):
    """How a batch of `Phase.STEP` takes its steps. Each mode has CUDA graphs of its own."""

    PLAIN = auto()
    MASKED = auto()
    """Some request idles and will go on later, so its state must be kept as it was."""
    PROMPT = auto()
    """Every request reads a whole chunk of its prompt, so no output feeds back."""
    SHARED = auto()
    """Neighbours in the batch share pages of the cache, which attention reads once for them all."""


class Status(IntEnum):
    """How a row stands after a batch, where only the device can tell."""

    RUNNING = 0
    DONE = 1
    TRUNCATED = 2
    BAD_TOKEN = 3


class Batch(NamedTuple):
    phase: Phase
    requests: np.ndarray
    counts: np.ndarray
    """The input steps that each request takes."""
    steps: int = 0
    """The steps that the batch takes. A request with a smaller count idles through the rest."""
    mode: Mode = Mode.PLAIN


class Scheduler:
    """What the engine asks of a scheduler. There is one for each kind of model."""

    def __init__(self, table: RequestTable, inputs: InputBuffer) -> None:
        self._table, self._inputs = table, inputs
        self.steps = 0
        self.slot_steps = 0
        """The steps that full batches would have taken."""
        self.is_waiting = False
        """Requests are waiting for state, which an idle one may give up in a while, with no message to say so."""
        self.staggers = False
        """Requests join one a step, so that their ages differ as in a long job. `verify` sets it."""

    def schedule(self, sender: Outlet, busy: bool) -> Batch | None:
        """The next batch, if any can run. `busy` says that the device still has work."""
        raise NotImplementedError

    def advance(self, batch: Batch) -> None:
        """The batch has been launched."""
        raise NotImplementedError

    def sweep(self) -> None:
        """Complete the requests that have nothing left to launch."""
        raise NotImplementedError

    def update(self, requests: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        """Learn each row's `Status` and number of outputs, once the device is past a batch that has a report."""

    def release(self, requests: np.ndarray) -> None:
        """The requests have left the stage."""
        raise NotImplementedError

    def keep_order(self) -> None:
        """From now on, finish requests in about the order they came."""


class StepScheduler(Scheduler):
    """Continuous batching: a request holds state from its first step to its last, and a slot only while it runs."""

    def __init__(
        self,
        model: StepModel,
        spec: ModelSpec,
        config: EngineConfig,
        table: RequestTable,
        inputs: InputBuffer,
        store: StateStore,
        steps_for: Callable[[np.ndarray], int],
    ) -> None:
        """`steps_for` says how many steps to take with rows that have so many steps of input."""
        super().__init__(table, inputs)
        self._model, self._store, self._steps_for = model, store, steps_for
        self._slots, self._chunk, self._spec = config.slots, config.chunk, spec
        keeps_last = model.settings.keep == "last"
        self._finishes = keeps_last or model.has_flush
        self._room_to_step = 0 if keeps_last else config.chunk * spec.burst
        self._room_to_finish = 1 if keeps_last else spec.flush_width

    def schedule(self, sender: Outlet, busy: bool) -> Batch | None:
        self.is_waiting = False
        return self._finish(sender) or self._step(sender, busy)

    def advance(self, batch: Batch) -> None:
        if batch.phase is Phase.FINISH:
            self._table.complete(batch.requests)
            return
        self._inputs.consume(batch.requests, batch.counts)
        self._table.ran(batch.requests, self._steps_taken(batch))
        if batch.phase is Phase.STEP:
            self.steps += total(batch.counts)
            self.slot_steps += self._slots * batch.steps

    def sweep(self) -> None:
        table = self._table
        if any_of(ended := table.running & table.ended):
            table.complete((ended & (table.received == 0) if self._finishes else self._exhausted()).nonzero()[0])

    def update(self, requests: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        for request in requests[statuses == Status.BAD_TOKEN].tolist():
            self._table.fail(request, BAD_TOKEN)

    def release(self, requests: np.ndarray) -> None:
        self._store.release(requests)

    def keep_order(self) -> None:
        self._table.oldest_first = not self._store.is_scarce  # Scarce state is shared by taking turns.

    def _has_work(self, part: slice) -> np.ndarray:
        """A request waits for a full chunk of input, unless no more is coming or someone is waiting for its step."""
        table, available = self._table, self._inputs.available[part]
        return (available >= self._chunk) | ((table.ended[part] | table.urgent[part]) & (available > 0))

    def _exhausted(self) -> np.ndarray:
        return self._table.running & self._table.ended & (self._inputs.available == 0)

    def _batch(self, requests: np.ndarray, most_steps: int) -> Batch:
        if largest(counts := self._inputs.available[requests]) == 1:
            return Batch(Phase.STEP, requests, counts, 1)
        counts = np.minimum(counts, most_steps)
        steps = min(self._steps_for(counts), most_steps)
        short = counts < steps
        masked = any_of(short) and (self._model.has_flush or not self._table.ended[requests[short]].all())
        # Masking would copy a large state at every step. In a batch of one step no row idles, so that needs no mask.
        if masked and self._store.large:
            steps, masked = 1, False
        return Batch(Phase.STEP, requests, np.minimum(counts, steps), steps, Mode.MASKED if masked else Mode.PLAIN)

    def _steps_taken(self, batch: Batch) -> np.ndarray | int:
        return batch.counts

    def _ends(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        """The steps that the requests will have taken after a batch."""
        return self._table.position[requests] + np.minimum(self._inputs.available[requests], most_steps)

    def _admit(self, ready: np.ndarray) -> np.ndarray:
        if not self._store.is_scarce or not len(ready):
            return ready
        ready = self._table.in_turn(ready)
        admitted = self._store.admit(ready, self._table.position[ready] + self._chunk)
        self.is_waiting |= len(admitted) < len(ready)
        return admitted

    def _reserve(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        """The requests that have state for their next steps, in the order in which they must stand in the batch."""
        if cache := self._store.cache:
            ends = self._ends(requests, most_steps)
            starts = np.minimum(self._table.position[requests], ends)
            fits = self._fitting(requests, starts, ends)
            requests = (
                requests[fits][cache.reserve(requests[fits], starts[fits], ends[fits])]
                if fits.any()
                else requests[fits]
            )
        return self._store.reserve(requests)

    def _fitting(self, requests: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether the cache could ever hold each request's steps. The others fail."""
        cache = self._store.cache
        assert cache is not None
        fits = ~cache.too_long(starts, ends)
        for request in requests[~fits].tolist():
            self._table.fail(request, cache.why_too_long)
        return fits

    def _steps_that_fit(self, requests: np.ndarray, most_steps: int) -> int:
        """Fewer steps need fewer pages at once, so a request fails only when not even its next step fits."""
        if cache := self._store.cache:
            starts = self._table.position[requests]
            while most_steps > 1 and cache.too_long(starts, starts + most_steps).any():
                most_steps //= 2
        return most_steps

    def _ready(self, sender: Outlet) -> np.ndarray:
        part = span(self._table.running)  # A few live streams must not pay for the whole table.
        is_ready = self._table.running[part] & self._has_work(part) & (sender.room[part] >= self._room_to_step)
        return is_ready.nonzero()[0] + part.start

    def _due(self, ready: np.ndarray, sender: Outlet, busy: bool) -> tuple[np.ndarray, int]:
        """Those of the ready requests that should not wait, and the most steps to take with them."""
        table = self._table
        # A thin batch costs nearly as much as a full one, so it waits while more rows are sure to follow.
        if len(ready) < self._slots and not any_of(table.urgent[ready]):
            more_follow = busy and len(ready) < np.count_nonzero(table.running & self._store.holds & ~table.live)
            if more_follow or sender.consumer_is_fed:
                return ready[:0], 0
        return ready, self._chunk

    def _narrowed(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        """Those of the chosen requests that should run now."""
        return requests

    def _step(self, sender: Outlet, busy: bool) -> Batch | None:
        table = self._table
        if not len(ready := self._admit(self._ready(sender))):
            return None
        due, most_steps = self._due(ready, sender, busy)
        if not len(requests := table.choose(due, self._slots)):
            return None
        if self.staggers and (table.running & (table.position == 0) & (table.received > 0)).any():
            new = table.position[requests] == 0
            requests, most_steps = requests[~new | (new.cumsum() == 1)], 1
        most_steps = self._steps_that_fit(requests, most_steps)
        requests = self._reserve(self._narrowed(requests, most_steps), most_steps)
        return self._batch(requests, most_steps) if len(requests) else None

    def _finish(self, sender: Outlet) -> Batch | None:
        if not self._finishes:
            return None
        ready = (self._exhausted() & (self._table.position > 0) & (sender.room >= self._room_to_finish)).nonzero()[0]
        requests = self._table.choose(ready, self._slots)
        if self._model.has_flush:
            requests = self._store.reserve(requests)
        return Batch(Phase.FINISH, requests, np.zeros_like(requests)) if len(requests) else None


class GenerateScheduler(StepScheduler):
    """A request reads its prompt, in `prefill` or step by step, and then steps until the device reports its end."""

    _model: GenerateModel

    def __init__(self, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self._stopped = np.zeros_like(self._table.running)
        self._steps_are_due = False
        self._chunk_is_due = False
        """The last steps were only for some first outputs, so the next are for all."""

    def schedule(self, sender: Outlet, busy: bool) -> Batch | None:
        self.is_waiting = False
        # Prompts and steps take turns, so that neither starves the other.
        batch = self._finish(sender) or (None if self._steps_are_due or self._chunk_is_due else self._prefill(sender))
        batch = batch or self._step(sender, busy) or self._prefill(sender)
        self._steps_are_due = batch is not None and batch.phase is Phase.PREFILL
        return batch

    def sweep(self) -> None:
        table = self._table
        for request in (table.running & table.ended & (table.received == 0)).nonzero()[0].tolist():
            table.fail(request, "its input is empty, and generating needs at least one step to start from")

    def update(self, requests: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        super().update(requests, counts, statuses)
        table = self._table
        self.steps += int(counts.sum())
        table.truncated[requests[statuses == Status.TRUNCATED]] = True
        stopped = requests[(statuses != Status.RUNNING) & table.running[requests]]
        self._stopped[stopped] = True
        if not self._finishes:
            table.complete(stopped)

    def release(self, requests: np.ndarray) -> None:
        super().release(requests)
        self._stopped[requests] = False

    def _has_work(self, part: slice) -> np.ndarray:
        table = self._table
        within_limit = (table.position < table.received + table.max_steps) | (table.position == 0)
        generating = table.ended & within_limit & ~self._stopped
        if self._model.reads_whole_input:
            return (generating & (table.position > 0))[part]
        return ((self._inputs.available >= self._chunk) | (generating & (table.received > 0)))[part]

    def _exhausted(self) -> np.ndarray:
        return self._table.running & self._stopped

    def _due(self, ready: np.ndarray, sender: Outlet, busy: bool) -> tuple[np.ndarray, int]:
        """Streams get their first outputs from a short batch of their own. Shorter ones for all would be slow."""
        table = self._table
        if len(streams := ready[table.streamed[ready]]):
            unread = self._inputs.available[streams]
            is_first = (table.position[streams] <= table.received[streams]) & (unread < self._chunk)
            has_company = (count := np.count_nonzero(is_first)) < len(ready)
            if count and not (has_company and self._chunk_is_due):
                self._chunk_is_due = bool(has_company)
                # The output follows the prompt's last step. Each length of batch needs a graph, so there are few.
                return streams[is_first], min(self._chunk, 1 << largest(unread[is_first]).bit_length())
        due, steps = super()._due(ready, sender, busy)
        self._chunk_is_due &= not len(due)
        return due, steps

    def _batch(self, requests: np.ndarray, most_steps: int) -> Batch:
        counts = np.minimum(self._inputs.available[requests], most_steps)
        is_prompt = self._spec.layerwise_share > 0 and most_steps > 1 and (counts == most_steps).all()
        return Batch(Phase.STEP, requests, counts, most_steps, Mode.PROMPT if is_prompt else Mode.PLAIN)

    def _narrowed(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        """Prompts get a batch of their own where its steps would fill one step of this one. Else they go along."""
        reading = requests[self._inputs.available[requests] >= most_steps]
        return reading if self._spec.layerwise_share > 0 and len(reading) * most_steps >= len(requests) else requests

    def _ends(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        return np.minimum(
            self._table.position[requests] + most_steps, self._table.most_steps(requests, self._spec.most_steps)
        )

    def _steps_taken(self, batch: Batch) -> np.ndarray | int:
        return batch.steps or batch.counts

    def _reserve(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        for request in requests[self._table.position[requests] == 0].tolist():
            self._set_limit(request)
        return super()._reserve(requests, most_steps)

    def _set_limit(self, request: int) -> None:
        table, most = self._table, self._model.settings.max_steps or 1
        left = self._model.steps_left(table.received.item(request))
        table.max_steps[request] = min(most, left, table.max_steps.item(request))

    def _unread(self) -> np.ndarray:
        """The requests whose whole prompt is waiting."""
        table = self._table
        return (table.running & table.ended & (table.position == 0) & (table.received > 0)).nonzero()[0]

    def _prefill(self, sender: Outlet) -> Batch | None:
        table = self._table
        if not self._model.reads_whole_input:
            return None
        if not len(requests := table.choose(self._admit(self._unread()), 1 if self.staggers else self._slots)):
            return None
        count = max(1, np.count_nonzero(self._model.prefill_steps(table.received[requests]) <= PREFILL_STEPS))
        requests = self._reserve(requests[:count], 0)
        return Batch(Phase.PREFILL, requests, table.received[requests]) if len(requests) else None
