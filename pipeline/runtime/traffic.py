"""The queries in one running chain: their seats, their input, and their last words."""

import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stepline.ipc.layout import Steps
from stepline.ipc.messages import Credit, Ending, Outcome, Parcel, Terms
from stepline.ipc.spool import Spool
from stepline.runtime import inputs
from stepline.runtime.backlog import Ticket
from stepline.runtime.copiers import Copiers
from stepline.runtime.inputs import InputError
from stepline.runtime.records import Finished, Progress
from stepline.runtime.sink import Sink
from stepline.supervisor.chain import ReadyChain
from stepline.workers.plans import Reply

_LIVE_STEPS_AHEAD = 256


@dataclass(eq=False, slots=True)
class _Rider:
    ticket: Ticket
    seat: int
    encoding: int = 0
    """Pieces that are with the encoder."""
    truncated: bool = False
    aborted: bool = False
    """A cancel marker is on its way, and the seat is free only when that arrives."""


class Traffic:
    def __init__(
        self, chain: ReadyChain, seed: int, copiers: Copiers, report: Callable[[Ticket, Finished | Progress], None]
    ) -> None:
        self.chain, self._seed, self._report = chain, seed, report
        self._first, self._last = chain.stages[0], chain.stages[-1]
        self._spool = Spool(chain.source.plan)
        self._sink = Sink(chain.sink, self._last.traits.gives, copiers)
        self._free = deque(range(chain.source.plan.seats))
        self._seated: dict[int, _Rider] = {}
        self.riders: dict[Ticket, _Rider] = {}
        """Every query from its admission to its last word."""
        self._ending: set[int] = set()
        """Seats whose input is complete, and whose end marker follows its last row."""
        self._encoding: dict[int, _Rider] = {}
        self._decoding: dict[int, _Rider] = {}
        self._settings = [stage.station.settings for stage in chain.stages if not stage.station.between]
        self._generates = any(settings.max_steps for settings in self._settings)
        self._reads_fields = self._generates or any(settings.context for settings in self._settings)
        keeps_length = all(stage.keeps_length for stage in chain.stages)
        self._output_bytes_per_step = self._last.traits.gives.row_bytes * keeps_length

    @property
    def free_seats(self) -> int:
        return len(self._free)

    def admit(self, tickets: list[Ticket]) -> None:
        seats, keys, terms = [], [], list[Terms]()
        for ticket in tickets:
            query, seat = ticket.query, self._free[0]
            if (self._reads_fields or query.live) and not self._add_terms(terms, ticket, seat):
                continue
            rider = self.riders[ticket] = self._seated[seat] = _Rider(ticket, self._free.popleft())
            seats.append(seat)
            keys.append(inputs.query_key(self._seed, query.id))
            if query.stream:
                self._sink.listen(seat, partial(self._deliver, ticket), bool(self.chain.decoders and not query.live))
            if query.live:
                self.feed(ticket)
            else:
                self._take_input(rider, query.input)
                self._note_end(rider)
        self.chain.source.open(seats, keys, terms)

    def feed(self, ticket: Ticket) -> None:
        """Take the ticket's new input, and note whether that was the last."""
        rider, pieces, ticket.pieces = self.riders[ticket], ticket.pieces, ()
        for piece in pieces:
            if not rider.aborted:
                self._take_input(rider, piece)
        self._note_end(rider)

    def is_backed_up(self, ticket: Ticket) -> bool:
        rider = self.riders[ticket]
        return bool(self._spool.waiting[rider.seat] + rider.encoding >= _LIVE_STEPS_AHEAD)

    def abort(self, ticket: Ticket) -> None:
        rider = self.riders.pop(ticket)
        rider.aborted = True
        if self._seated.get(rider.seat) is rider:
            self._sink.mute(rider.seat)
            self._spool.drop(rider.seat)
            self._ending.discard(rider.seat)
            self.chain.source.end(Ending(rider.seat, Outcome.CANCELLED))

    def send(self) -> None:
        """Give the first stage all the rows and markers that it has room for."""
        source = self.chain.source
        while source.has_entry and (taken := self._spool.take(source.room)):
            seats, counts, pieces = taken
            source.spend(seats, counts)
            source.load(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
            self._end_inputs()
            source.announce(seats, counts, None)
        self._end_inputs()
        source.flush()
        self.chain.sink.flush()

    def receive(self, message: Parcel | Credit | Reply) -> None:
        if isinstance(message, Credit):
            self.chain.source.credit(message)
        elif isinstance(message, Reply):
            self._receive_reply(message)
        else:
            self._sink.receive(message)

    def end_outputs(self) -> None:
        for parcel in self._sink.arrived():
            for seat in parcel.done:
                self._complete(self._seated[seat], truncated=False)
            for fields in parcel.endings:
                self._end_otherwise(Ending(*fields))

    def _add_terms(self, terms: list[Terms], ticket: Ticket, seat: int) -> bool:
        """Returns False if the query is refused for its fields."""
        query = ticket.query
        try:
            context = inputs.pack_context(query.fields, self._settings)
            max_steps = inputs.max_steps(query.fields) if self._generates else None
        except InputError as error:
            stage = error.stage or self._first.station.settings.label
            self._report(ticket, Finished(query, error=f"{stage}: {error}", refused=True))
            return False
        terms.append(Terms(seat, max_steps, query.live, context))
        return True

    def _take_input(self, rider: _Rider, piece: Any) -> None:
        if not (encoders := self.chain.encoders):
            self._spool_input(rider, piece, is_step=rider.ticket.query.live)
            return
        try:
            self._encoding[self.chain.crew.ask(encoders[rider.seat % len(encoders)], "encode", piece)] = rider
            rider.encoding += 1
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            self._refuse(rider, f"the input cannot be sent to encode: {error}")

    def _note_end(self, rider: _Rider) -> None:
        if not (rider.ticket.input_is_open or rider.encoding or rider.aborted):
            self._ending.add(rider.seat)

    def _spool_input(self, rider: _Rider, value: Any, is_step: bool) -> None:
        traits = self._first.traits
        try:
            rows = inputs.to_rows(
                inputs.as_sequence(value, traits.takes) if is_step else value, traits.takes, traits.bounds
            )
        except InputError as error:
            self._refuse(rider, str(error))
        else:
            self._spool.add(rider.seat, rows)
            self._sink.expect(rider.seat, len(rows) * self._output_bytes_per_step)

    def _end_inputs(self) -> None:
        if not self._ending:
            return
        seats = np.fromiter(self._ending, np.int64)
        sent = seats[self._spool.waiting[seats] == 0].tolist()
        self._ending.difference_update(sent)
        self.chain.source.complete(sent)

    def _deliver(self, ticket: Ticket, steps: Steps) -> None:
        ticket.delivered = True
        self._report(ticket, Progress(ticket.query, steps))

    def _end_otherwise(self, ending: Ending) -> None:
        rider = self._seated[ending.seat]
        if ending.outcome == Outcome.FAILED:
            self._fail(rider, ending.reason, ending.refused)
        elif ending.outcome == Outcome.CANCELLED:
            self._vacate(ending.seat)
        else:
            self._complete(rider, truncated=True)

    def _vacate(self, seat: int) -> np.ndarray:
        del self._seated[seat]
        self._free.append(seat)
        return self._sink.take(seat)

    def _complete(self, rider: _Rider, truncated: bool) -> None:
        if rider.aborted:
            return
        query, decoders, rider.truncated = rider.ticket.query, self.chain.decoders, truncated
        steps = self._last.traits.gives.unpack(output := self._vacate(rider.seat))
        if decoders and not query.live:
            self._decoding[self.chain.crew.ask(decoders[rider.seat % len(decoders)], "decode", steps)] = rider
        elif query.stream:
            self._finish(rider, None)
        elif self._last.station.settings.keep == "last" and len(output):
            self._finish(rider, {k: v[0, ...] for k, v in steps.items()} if isinstance(steps, dict) else steps[0, ...])
        else:
            self._finish(rider, steps)

    def _receive_reply(self, reply: Reply) -> None:
        if rider := self._encoding.pop(reply.number, None):
            rider.encoding -= 1
            if reply.error is not None:
                self._refuse(rider, f"encode: {reply.error}")
            elif not rider.aborted:
                self._spool_input(rider, reply.value, is_step=False)
            self._note_end(rider)
        elif (rider := self._decoding.pop(reply.number, None)) and not rider.aborted:
            if reply.error is not None:
                self._fail(rider, f"{self._last.station.settings.label}: decode: {reply.error}")
            else:
                self._finish(rider, reply.value)

    def _finish(self, rider: _Rider, output: Any) -> None:
        del self.riders[rider.ticket]
        self._report(rider.ticket, Finished(rider.ticket.query, output, rider.truncated))

    def _refuse(self, rider: _Rider, reason: str) -> None:
        self._fail(rider, f"{self._first.station.settings.label}: {reason}", refused=True)

    def _fail(self, rider: _Rider, error: str, refused: bool = False) -> None:
        if not rider.aborted:
            self.abort(rider.ticket)
            self._report(rider.ticket, Finished(rider.ticket.query, error=error, refused=refused))
