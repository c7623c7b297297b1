"""Choosing a stage's next batch. A scheduler works on the host, with NumPy, and never sees a tensor."""

from collections.abc import Callable
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from stepline.ipc.control import EngineConfig, ModelSpec
from stepline.ipc.link import Sender
from stepline.workers.engine.input_buffer import InputBuffer
from stepline.workers.engine.requests import RequestTable
from stepline.workers.models.kinds import GenerateModel, StepModel
from stepline.workers.state.dense import StateStore

BAD_TOKEN = "a token id in its input is outside the model's vocabulary"
_PREFILL_STEPS = 16384


class Phase(Enum):
    STEP = auto()
    PREFILL = auto()
    FINISH = auto()
    """The outputs that are due once the input has ended: those of `flush`, or the last one under `keep: last`."""
    FORWARD = auto()
    """A batch model's call on whole inputs."""
    SEND = auto()
    """Handing on part of what such a call gave."""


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
    masked: bool = False
    """Some request that idles will go on later, so its state must be kept as it was."""


class Scheduler:
    """What the engine asks of a scheduler. There is one for each kind of model."""

    def __init__(self, table: RequestTable, inputs: InputBuffer) -> None:
        self._table, self._inputs = table, inputs
        self.steps = 0
        self.slot_steps = 0
        """The steps that full batches would have taken."""
        self.staggers = False
        """Requests join one a step, so that their ages differ as in a long job. `verify` sets it."""

    def schedule(self, sender: Sender, busy: bool) -> Batch | None:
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
        self._slots, self._chunk = config.slots, config.chunk
        keeps_last = model.settings.keep == "last"
        self._finishes = keeps_last or model.has_flush
        self._room_to_step = 0 if keeps_last else config.chunk * spec.burst
        self._room_to_finish = 1 if keeps_last else spec.flush_width

    def schedule(self, sender: Sender, busy: bool) -> Batch | None:
        return self._finish(sender) or self._step(sender, busy)

    def advance(self, batch: Batch) -> None:
        if batch.phase is Phase.FINISH:
            self._table.complete(batch.requests)
            return
        self._inputs.consume(batch.requests, batch.counts)
        self._table.ran(batch.requests, self._steps_taken(batch))
        if batch.phase is Phase.STEP:
            self.steps += int(batch.counts.sum())
            self.slot_steps += self._slots * batch.steps

    def sweep(self) -> None:
        table = self._table
        if (ended := table.running & table.ended).any():
            table.complete((ended & (table.received == 0) if self._finishes else self._exhausted()).nonzero()[0])

    def update(self, requests: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        for request in requests[statuses == Status.BAD_TOKEN].tolist():
            self._table.fail(request, BAD_TOKEN)

    def release(self, requests: np.ndarray) -> None:
        self._store.release(requests)

    def _has_work(self) -> np.ndarray:
        """A request waits for a full chunk of input, unless no more is coming or someone is waiting for each step."""
        table, available = self._table, self._inputs.available
        return (available >= self._chunk) | ((table.ended | table.live) & (available > 0))

    def _exhausted(self) -> np.ndarray:
        return self._table.running & self._table.ended & (self._inputs.available == 0)

    def _batch(self, requests: np.ndarray, most_steps: int) -> Batch:
        counts = np.minimum(self._inputs.available[requests], most_steps)
        steps = self._steps_for(counts)
        counts = np.minimum(counts, steps)
        short = counts < steps
        masked = short.any() and (self._model.has_flush or not self._table.ended[requests[short]].all())
        return Batch(Phase.STEP, requests, counts, steps, bool(masked))

    def _steps_taken(self, batch: Batch) -> np.ndarray | int:
        return batch.counts

    def _reserve(self, requests: np.ndarray) -> np.ndarray:
        return self._store.reserve(requests)

    def _step(self, sender: Sender, busy: bool) -> Batch | None:
        table = self._table
        ready = (table.running & self._has_work() & (sender.room >= self._room_to_step)).nonzero()[0]
        if not len(ready):
            return None
        # A thin batch costs nearly as much as a full one, so it waits while more rows are sure to follow.
        if len(ready) < self._slots and (
            (busy and len(ready) < np.count_nonzero(table.running & self._store.holds)) or sender.consumer_is_fed
        ):
            return None
        requests, most_steps = table.choose(ready, self._slots), self._chunk
        if self.staggers and (table.running & (table.position == 0) & (table.received > 0)).any():
            new = table.position[requests] == 0
            requests, most_steps = requests[~new | (new.cumsum() == 1)], 1
        requests = self._reserve(requests)
        return self._batch(requests, most_steps) if len(requests) else None

    def _finish(self, sender: Sender) -> Batch | None:
        if not self._finishes:
            return None
        ready = (self._exhausted() & (self._table.position > 0) & (sender.room >= self._room_to_finish)).nonzero()[0]
        requests = self._table.choose(ready, self._slots)
        return Batch(Phase.FINISH, requests, np.zeros_like(requests)) if len(requests) else None


class GenerateScheduler(StepScheduler):
    """A request reads its prompt, in `prefill` or step by step, and then steps until the device reports its end."""

    _model: GenerateModel

    def __init__(self, *args: object) -> None:
        super().__init__(*args)  # type: ignore[arg-type]
        self._stopped = np.zeros_like(self._table.running)
        self._steps_are_due = False

    def schedule(self, sender: Sender, busy: bool) -> Batch | None:
        # Prompts and steps take turns, so that neither starves the other.
        batch = self._finish(sender) or (None if self._steps_are_due else self._prefill())
        batch = batch or self._step(sender, busy) or self._prefill()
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

    def _has_work(self) -> np.ndarray:
        table = self._table
        within_limit = (table.position < table.received + table.max_steps) | (table.position == 0)
        generating = table.ended & within_limit & ~self._stopped
        if self._model.reads_whole_input:
            return generating & (table.position > 0)
        return (self._inputs.available >= self._chunk) | (generating & (table.received > 0))

    def _exhausted(self) -> np.ndarray:
        return self._table.running & self._stopped

    def _batch(self, requests: np.ndarray, most_steps: int) -> Batch:
        return Batch(Phase.STEP, requests, np.minimum(self._inputs.available[requests], most_steps), most_steps)

    def _steps_taken(self, batch: Batch) -> np.ndarray | int:
        return batch.steps or batch.counts

    def _reserve(self, requests: np.ndarray) -> np.ndarray:
        table, requests = self._table, super()._reserve(requests)
        most = self._model.settings.max_steps or 1
        for request in requests[table.position[requests] == 0].tolist():
            params, left = table.params.get(request), self._model.steps_left(table.received.item(request))
            table.max_steps[request] = min(most, left, (params and params.max_steps) or most)
        return requests

    def _prefill(self) -> Batch | None:
        table = self._table
        if not self._model.reads_whole_input:
            return None
        waiting = (table.running & table.ended & (table.position == 0) & (table.received > 0)).nonzero()[0]
        if not len(requests := table.choose(waiting, 1 if self.staggers else self._slots)):
            return None
        count = max(1, np.count_nonzero(self._model.prefill_steps(table.received[requests]) <= _PREFILL_STEPS))
        requests = self._reserve(requests[:count])
        return Batch(Phase.PREFILL, requests, table.received[requests]) if len(requests) else None
