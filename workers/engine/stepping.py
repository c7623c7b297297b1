"""Choosing and launching the work of a stage that steps."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepline.ipc.layout import Layout
from stepline.ipc.link import Outlet
from stepline.workers.engine import pool
from stepline.workers.engine.batch import BAD_TOKEN, Batch, blaming
from stepline.workers.engine.inbox import WholeInbox, WindowInbox
from stepline.workers.engine.runner import EagerRunner, GraphRunner
from stepline.workers.engine.seats import Seats
from stepline.workers.engine.unroll import (
    COUNT,
    INPUTS,
    KEY,
    LAST_STEP,
    POSITION,
    SOURCE,
    TARGET,
    Output,
    Status,
    Unroller,
)
from stepline.workers.models.probe import Probed
from stepline.workers.models.program import Program
from stepline.workers.models.trial import sample
from stepline.workers.plans import Blueprint
from stepline.workers.values import pack, unpack

_PREFILL_STEPS = 16384
_NO_ROW = -1


class StepBatcher:
    """A query holds a row of state from its first step to its last, but a place in the batch only while it runs."""

    def __init__(self, program: Program, probed: Probed, unroller: Unroller, plan: Blueprint, table: Seats, stage: int):
        self._program, self._traits, self._unroller, self._table = program, probed.traits, unroller, table
        self._device, self._slots, self._chunk, self._stage = program.device, plan.slots, plan.chunk, stage
        self.steps = self.slot_steps = 0
        seats, takes = plan.inlet.seats, probed.traits.takes
        self.inbox: WindowInbox | WholeInbox
        if program.prefills:
            self._window, self.inbox = None, WholeInbox(takes, self._device)
        else:
            idle_row = pack(sample(takes, 1, 1, self._device.torch_device), takes, (1, 1))
            self._window = self.inbox = WindowInbox(plan.inlet, self._device, idle_row)
        self._available = np.zeros(seats, np.int64) if self._window is None else self._window.available
        self.pool = unroller.make_pool(program.state_rows(-(-seats // len(plan.inlet.consumers)), plan.slots))
        self._starts_alike = not (program.settings.context or probed.random)
        self._row = np.full(seats, _NO_ROW)
        self._position = np.zeros(seats, np.int64)
        self._max_steps = np.zeros(seats, np.int64)
        self._stopped = np.zeros(seats, bool)
        self._just_prefilled = False
        self.runner: EagerRunner | GraphRunner = EagerRunner(self.work, self._device, plan.costs)

    def work(self, plan: Tensor, masked: bool) -> Output:
        return self._unroller.chunk(self.pool, self._window, plan, masked)

    def warm_up(self, plan: Tensor, masked: bool) -> Output:
        """The least work that meets every shape in `work`. One step does, unless the steps are folded into a batch."""
        return self.work(plan if self._unroller.folds(plan.shape[1], masked) else plan[: INPUTS + 1], masked)

    def idle_plan(self) -> np.ndarray:
        plan = np.zeros((INPUTS + self._chunk, 1), np.int64)
        plan[SOURCE], plan[TARGET] = pool.IDLE, pool.TRASH
        plan[INPUTS:] = 0 if self._window is None else self._window.idle_index
        return plan

    def launch(self, outlet: Outlet, busy: bool) -> Batch | None:
        if self._unroller.closes and (batch := self._close(outlet)):
            return batch
        # Prompts and steps take turns, so that neither starves the other.
        if self._program.prefills and not self._just_prefilled and (batch := self._prefill()):
            return batch
        self._just_prefilled = False
        return self._step(outlet, busy) or (self._prefill() if self._program.prefills else None)

    def sweep(self) -> None:
        table = self._table
        ended = table.running & table.ended
        if not ended.any():
            return
        empty = table.received == 0
        if self._program.generates:
            for seat in (ended & empty).nonzero()[0].tolist():
                table.fail(seat, "its input is empty, and generating needs at least one step to start from")
        else:
            table.complete((ended & empty if self._unroller.closes else self._exhausted()).nonzero()[0])

    def settle(self, seats: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        if self._program.generates:
            self.steps += int(counts.sum())
        for seat in seats[statuses == Status.BAD_TOKEN].tolist():
            self._table.fail(seat, BAD_TOKEN)
        self._table.truncated[seats[statuses == Status.TRUNCATED]] = True
        stopped = seats[(statuses != Status.RUNNING) & self._table.running[seats]]
        self._stopped[stopped] = True
        if not self._unroller.closes:
            self._table.complete(stopped)

    def drop(self, seats: np.ndarray) -> None:
        rows = self._row[seats]
        self.pool.free += rows[rows != _NO_ROW].tolist()
        self._row[seats], self._position[seats], self._stopped[seats] = _NO_ROW, 0, False

    def _exhausted(self) -> np.ndarray:
        table = self._table
        return table.running & (self._stopped if self._program.generates else table.ended & (self._available == 0))

    def _ready(self, outlet: Outlet) -> np.ndarray:
        """A row is ready with a full chunk of input or its end, and room downstream for all that a chunk can give."""
        table, available = self._table, self._available
        if self._program.generates:
            within_limit = (self._position < table.received + self._max_steps) | (self._position == 0)
            started = self._position > 0 if self._program.prefills else table.received > 0
            ready = (available >= self._chunk) | (table.ended & started & within_limit & ~self._stopped)
        else:
            ready = (available >= self._chunk) | ((table.ended | table.live) & (available > 0))
        if outlet.plan.window is not None and not self._unroller.keeps_last:
            ready &= outlet.room >= self._chunk * self._traits.burst
        return (ready & table.running).nonzero()[0]

    def _step(self, outlet: Outlet, busy: bool) -> Batch | None:
        table, ready = self._table, self._ready(outlet)
        if not len(ready):
            return None
        # A thin batch costs nearly as much as a full one, so it waits while more rows are sure to follow.
        if len(ready) < self._slots and (
            (busy and len(ready) < np.count_nonzero(table.running & (self._row != _NO_ROW))) or outlet.consumer_is_fed
        ):
            return None
        seats = table.choose(ready, self._slots)
        counts = np.minimum(self._available[seats], self._chunk)
        generates = self._program.generates
        steps = self._chunk if generates else self.runner.steps_for(counts)
        counts = np.minimum(counts, steps)
        short = counts < steps
        masked = not generates and short.any() and (self._program.flushes or not table.ended[seats[short]].all())
        with blaming(table, seats):
            plan = self._plan(seats, counts, steps)
            if self._window is not None:
                plan[INPUTS:] = self._window.indices(seats, counts, steps)
            if (new := plan[POSITION] == 0).any():
                self._start(plan, seats, new)
            block, report = self.runner.run(plan, bool(masked))
            if self._window is not None:
                self._window.consume(seats, counts)
            self._position[seats] += steps if generates else counts
            table.ran(seats)
            self.steps += int(counts.sum())
            self.slot_steps += self._slots * steps
            columns = 0 if block is None else steps * self._traits.burst
            if report is None:
                return Batch(seats, counts if columns else 0 * counts, block, columns, steps=counts)
            return Batch(seats, np.full(len(seats), columns), block, columns, self._device.download(report), counts)
        return Batch(seats[:0], counts[:0], None)

    def _start(self, plan: np.ndarray, seats: np.ndarray, new: np.ndarray) -> None:
        if self._starts_alike:
            plan[SOURCE, new] = pool.FRESH
        else:
            self._unroller.start(self.pool, self._device.upload(plan[TARGET, new]), self._context(seats[new]))

    def _prefill(self) -> Batch | None:
        table = self._table
        waiting = (table.running & table.ended & (self._position == 0) & (table.received > 0)).nonzero()[0]
        # A query whose first try raised has its row already.
        seats = table.choose(waiting, self._slots)
        seats = seats[(self._row[seats] != _NO_ROW) | ((self._row[seats] == _NO_ROW).cumsum() <= len(self.pool.free))]
        if not len(seats) or not isinstance(self.inbox, WholeInbox):
            return None
        lengths = table.received[seats]
        count = max(1, np.count_nonzero(self._program.prefill_work(lengths) <= _PREFILL_STEPS))
        seats, lengths = seats[:count], lengths[:count]
        with blaming(table, seats, sized_by_query=True):
            plan = self._device.upload(self._plan(seats, lengths, 0))
            padded = pad_sequence([self.inbox.whole(seat) for seat in seats.tolist()], batch_first=True)
            xs = unpack(padded.flatten(0, 1), self._traits.takes, tuple(padded.shape[:2]))
            self._unroller.prefill(self.pool, plan, self._context(seats), xs, lengths.tolist())
            self._position[seats] = lengths
            table.solo[seats] = False
            self.inbox.drop(seats)
        self._just_prefilled = True
        return Batch(seats[:0], lengths[:0], None)

    def _close(self, outlet: Outlet) -> Batch | None:
        columns = 1 if self._unroller.keeps_last else self._traits.flush_width
        ready = (self._exhausted() & (self._position > 0) & (outlet.room >= columns)).nonzero()[0]
        if not len(ready):
            return None
        seats = self._table.choose(ready, self._slots)
        with blaming(self._table, seats):
            block, report = self._unroller.close(self.pool, self._device.upload(self._row[seats]))
            self._table.complete(seats)
            counts = np.full(len(seats), columns)
            return Batch(seats, counts, block, columns, None if report is None else self._device.download(report))
        return Batch(seats[:0], seats[:0], None)

    def _plan(self, seats: np.ndarray, counts: np.ndarray, steps: int) -> np.ndarray:
        table = self._table
        if len(new := seats[self._row[seats] == _NO_ROW]):
            self._admit(new)
        plan = np.zeros((INPUTS + steps, len(seats)), np.int64)
        plan[SOURCE] = plan[TARGET] = self._row[seats]
        plan[COUNT], plan[KEY], plan[POSITION] = counts, table.key[seats], self._position[seats]
        if self._program.generates:
            plan[LAST_STEP] = table.received[seats] + self._max_steps[seats] - 1 - plan[POSITION]
        return plan

    def _admit(self, seats: np.ndarray) -> None:
        self._row[seats] = [self.pool.free.pop() for _ in range(len(seats))]
        if most := self._program.settings.max_steps:
            for seat in seats.tolist():
                terms, room = self._table.terms.get(seat), self._program.steps_left(int(self._table.received[seat]))
                self._max_steps[seat] = min(most, room, (terms and terms.max_steps) or most)

    def _context(self, seats: np.ndarray) -> dict[str, Tensor]:
        context = self._program.row_context(self._row[seats] - pool.RESERVED)
        for name, text in self._program.settings.context.items():
            packed = bytearray().join(self._table.terms[seat].context[self._stage][name] for seat in seats.tolist())
            rows = self._device.upload(np.frombuffer(packed, np.uint8).reshape(len(seats), -1))
            context[name] = torch.as_tensor(unpack(rows, Layout.parse(text), (len(seats),)))
        return context
