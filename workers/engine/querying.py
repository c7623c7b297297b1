"""Launching the work of a `per: query` stage."""

import numpy as np
import torch

from stepline.ipc.link import Outlet
from stepline.ipc.spool import Spool
from stepline.workers.engine.batch import BAD_TOKEN, Batch, blaming
from stepline.workers.engine.inbox import WholeInbox
from stepline.workers.engine.seats import Seats
from stepline.workers.engine.unroll import clamp_tokens
from stepline.workers.errors import ModelError
from stepline.workers.models.probe import query_dimensions
from stepline.workers.models.program import Program
from stepline.workers.plans import Blueprint, Traits
from stepline.workers.values import pack, unpack


class QueryBatcher:
    """Calls the model on one whole query at a time, and pays the result out as the link has room."""

    def __init__(self, program: Program, traits: Traits, plan: Blueprint, table: Seats) -> None:
        self._program, self._traits, self._table = program, traits, table
        self._bounds = traits.bounds if plan.checks_tokens else {}
        self._spool = Spool(plan.outlet)
        self._called = np.zeros(plan.inlet.seats, bool)
        self.inbox = WholeInbox(traits.takes, program.device)
        self.steps = self.slot_steps = 0

    def launch(self, outlet: Outlet, busy: bool) -> Batch | None:
        if taken := self._spool.take(outlet.room):
            seats, counts, pieces = taken
            return Batch(seats, counts, torch.cat(pieces))
        table = self._table
        seats = table.choose((table.running & table.ended & ~self._called).nonzero()[0], 1)
        if not len(seats):
            return None
        with blaming(table, seats, sized_by_query=True):
            self._call(int(seats[0]))
        return Batch(seats[:0], seats[:0], None)

    def sweep(self) -> None:
        self._table.complete((self._table.running & self._called & (self._spool.waiting == 0)).nonzero()[0])

    def settle(self, seats: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        pass

    def drop(self, seats: np.ndarray) -> None:
        for seat in seats.tolist():
            self._spool.drop(seat)
        self._called[seats] = False

    def _call(self, seat: int) -> None:
        program, rows = self._program, self.inbox.whole(seat)
        self.inbox.drop(np.array([seat]))
        xs = unpack(rows, self._traits.takes, (1, len(rows)))
        if self._bounds and clamp_tokens(xs, self._bounds)[1].any():
            raise ModelError(BAD_TOKEN)
        with program.scope():
            y = program.model(program.cast(xs))
        # A copy, since the model may answer in a buffer that its next call overwrites.
        output = pack(y, self._traits.gives, query_dimensions(y))
        self._spool.add(seat, (output[-1:] if program.settings.keep == "last" else output).clone())
        self._called[seat] = True
        self.steps += len(rows)
        self.slot_steps += len(rows)
