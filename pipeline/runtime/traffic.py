"""The queries in one running chain: their input, and their last words."""

import pickle
from collections.abc import Callable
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
from stepline.runtime.records import Finished, Progress, Query
from stepline.runtime.seating import Rider, Seating
from stepline.runtime.sink import Sink
from stepline.supervisor.chain import ReadyChain
from stepline.workers.plans import Reply

_LIVE_STEPS_AHEAD = 256


class Traffic:
    def __init__(
        self, chain: ReadyChain, seed: int, copiers: Copiers, report: Callable[[Ticket, Finished | Progress], None]
    ) -> None:
        self.chain, self._seed, self._report = chain, seed, report
        self._first, self._last = chain.stages[0], chain.stages[-1]
        self._spool = Spool(chain.source.plan)
        self._sink = Sink(chain.sink, self._last.traits.gives, copiers)
        self.seating = Seating(chain.source.plan.seats)
        self._ending: set[int] = set()
        """Seats whose input is complete, and whose end marker follows its last row."""
        self._encoding: dict[int, Rider] = {}
        self._decoding: dict[int, Rider] = {}
        self._settings = [stage.station.settings for stage in chain.stages if not stage.station.between]
        self._generates = any(settings.max_steps for settings in self._settings)
        self._reads_fields = self._generates or any(settings.context for settings in self._settings)
        self._draws = any(stage.traits.uses_rng for stage in chain.stages)
        keeps_length = all(stage.keeps_length for stage in chain.stages)
        self._output_bytes_per_step = self._last.traits.gives.row_bytes * keeps_length

    def admit(self, tickets: list[Ticket]) -> None:
        opened, keys, terms = [], [], list[Terms]()
        for ticket in tickets:
            query = ticket.query
            if (self._reads_fields or query.live) and not self._add_terms(terms, ticket):
                continue
            rider = self.seating.board(ticket)
            opened += rider.seats
            keys += self._keys(query)
            if query.stream:
                keep = bool(self.chain.decoders and not query.live)
                self._sink.listen(rider.seat, partial(self._deliver, ticket), keep)
            if query.live:
                self.feed(ticket)
            else:
                self._take_input(rider, query.input)
                self._note_end(rider)
        self.chain.source.open(opened, keys, terms)

    def feed(self, ticket: Ticket) -> None:
        """Take the ticket's new input, and note whether that was the last."""
        rider, pieces, ticket.pieces = self.seating.riders[ticket], ticket.pieces, ()
        for piece in pieces:
            if not rider.aborted:
                self._take_input(rider, piece)
        self._note_end(rider)

    def is_backed_up(self, ticket: Ticket) -> bool:
        rider = self.seating.riders[ticket]
        return bool(self._spool.waiting[rider.seat] + rider.encoding >= _LIVE_STEPS_AHEAD)

    def abort(self, ticket: Ticket) -> None:
        rider = self.seating.dismiss(ticket)
        rider.aborted = True
        for seat in rider.seats:
            if self.seating.seated.get(seat) is rider:
                self._sink.mute(seat)
                self._spool.drop(seat)
                self._ending.discard(seat)
                self.chain.source.end(Ending(seat, Outcome.CANCELLED))

    def send(self) -> None:
        """Give the first stage all the rows and markers that it has room for."""
        source = self.chain.source
        while source.has_entry and (taken := self._spool.take(source.room)):
            seats, counts, pieces = taken
            source.spend(seats, counts)
            source.load(pieces[0] if len(pieces) == 1 else np.concatenate(pieces), seats)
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
            self._complete_each(parcel.done)
            for fields in parcel.endings:
                self._end_otherwise(Ending(*fields))

    def _keys(self, query: Query) -> list[int]:
        if not query.lengths:
            return [inputs.query_key(self._seed, query.id)]
        ids = range(query.id, query.id + query.size)
        return [inputs.query_key(self._seed, each) for each in ids] if self._draws else [0] * len(ids)

    def _add_terms(self, terms: list[Terms], ticket: Ticket) -> bool:
        """Returns False if the query is refused for its fields."""
        query = ticket.query
        try:
            context = inputs.pack_context(query.fields, self._settings)
            max_steps = inputs.max_steps(query.fields) if self._generates else None
        except InputError as error:
            stage = error.stage or self._first.station.settings.label
            self._report(ticket, Finished(query, error=f"{stage}: {error}", refused=True))
            return False
        terms += [Terms(seat, max_steps, query.live, context) for seat in self.seating.next_seats(ticket)]
        return True

    def _take_input(self, rider: Rider, piece: Any) -> None:
        if not (encoders := self.chain.encoders):
            self._spool_input(rider, piece, is_step=rider.ticket.query.live)
            return
        try:
            self._encoding[self.chain.crew.ask(encoders[rider.seat % len(encoders)], "encode", piece)] = rider
            rider.encoding += 1
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            self._refuse(rider, f"the input cannot be sent to encode: {error}")

    def _note_end(self, rider: Rider) -> None:
        if not (rider.ticket.input_is_open or rider.encoding or rider.aborted):
            self._ending.update(rider.seats)

    def _spool_input(self, rider: Rider, value: Any, is_step: bool) -> None:
        traits = self._first.traits
        try:
            rows = inputs.to_rows(
                inputs.as_sequence(value, traits.takes) if is_step else value, traits.takes, traits.bounds
            )
        except InputError as error:
            self._refuse(rider, str(error))
            return
        if lengths := rider.ticket.query.lengths:
            self._spool.add_joined(np.array(rider.seats), steps := np.array(lengths), rows)
            outputs = steps if self._last.keeps_length else np.ones_like(steps)
            rider.joined_output = self._sink.join(rider.seats, outputs * self._last.traits.gives.row_bytes)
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
        rider = self.seating.seated[ending.seat]
        if ending.outcome == Outcome.FAILED:
            self._fail(rider, ending.reason, ending.refused)
        elif ending.outcome == Outcome.CANCELLED:
            self._vacate(ending.seat)
        elif not rider.aborted:
            rider.truncated = True
            self._complete(rider)

    def _vacate(self, seat: int) -> np.ndarray:
        self.seating.vacate(seat)
        return self._sink.take(seat)

    def _complete_each(self, seats: list[int]) -> None:
        members, seated = [], self.seating.seated
        for seat in seats:
            if (rider := seated[seat]).aborted:
                continue
            if rider.ticket.query.lengths:
                members.append(seat)
            else:
                self._complete(rider)
        if members:
            self._sink.release(members)
            for bundle in self.seating.end_members(members):
                self._finish(bundle, self._last.traits.gives.unpack(bundle.joined_output))

    def _complete(self, rider: Rider) -> None:
        query, decoders = rider.ticket.query, self.chain.decoders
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
            rider.ticket.query.files = reply.files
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

    def _finish(self, rider: Rider, output: Any) -> None:
        self.seating.dismiss(rider.ticket)
        self._report(rider.ticket, Finished(rider.ticket.query, output, rider.truncated))

    def _refuse(self, rider: Rider, reason: str) -> None:
        self._fail(rider, f"{self._first.station.settings.label}: {reason}", refused=True)

    def _fail(self, rider: Rider, error: str, refused: bool = False) -> None:
        if not rider.aborted:
            self.abort(rider.ticket)
            self._report(rider.ticket, Finished(rider.ticket.query, error=error, refused=refused))
