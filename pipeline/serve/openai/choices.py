"""Runs a request's queries, and follows the text of each."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from stepline.runtime.scheduler import length_of
from stepline.runtime.text_stream import text_of
from stepline.serve.channel import Answer, Piece, Query
from stepline.serve.openai.bodies import misfit
from stepline.serve.tracker import RequestContext
from stepline.serve.wire import Refusal
from stepline.workers.hf.stops import open_stop

_MOST_AT_ONCE = 256


class Batch:
    """Each query that runs holds a place in the server's queue. Past the first, they take only from its first half."""

    def __init__(self, context: RequestContext, queries: Sequence[Query]) -> None:
        self._context, self._waiting = context, enumerate(queries)
        self.running: dict[int, int] = {}
        """Each query's place in the request, by its number."""
        self._start_next()
        for _ in range(min(len(queries), _MOST_AT_ONCE) - 1):
            if context.reserve("queries", 1, context.facts.capacity / 2):
                self._start_next()

    async def next(self) -> tuple[int, Piece | Answer]:
        """An event, with its query's place. One query's failure is the request's."""
        self._number, event = await self._context.next()
        place = self.running[self._number]
        if isinstance(event, Answer):
            if event.error is not None:
                raise Refusal(
                    HTTPStatus.BAD_REQUEST if event.refused else HTTPStatus.INTERNAL_SERVER_ERROR, event.error
                )
            self._replace()
        return place, event

    def end_early(self) -> None:
        """Give up the rest of the query whose piece came last."""
        self._context.end_early(self._number)
        self._replace()

    def _replace(self) -> None:
        del self.running[self._number]
        self._start_next()

    def _start_next(self) -> None:
        if waiting := next(self._waiting, None):
            self.running[self._context.start(waiting[1])] = waiting[0]


class Choice:
    """One query's text, up to the first stop string that it completes."""

    def __init__(self, stops: Sequence[str], is_streamed: bool) -> None:
        self._stops, self._is_streamed = stops, is_streamed
        self.text = self._whole = ""
        """The first is the start of the second that no stop string can remove."""
        self.finish_reason: str | None = None
        self.output: Any = None
        self.input_steps = self.output_steps = 0

    def take(self, event: Piece | Answer) -> str:
        """Returns what it adds to `text`."""
        self.input_steps = event.input_steps
        if isinstance(event, Piece):
            self._whole += event.text or ""
            self.output_steps += length_of(event.steps)
        else:
            self._end(event)
        known, whole = len(self.text), self._whole
        if found := [(at + len(stop), at) for stop in self._stops if (at := whole.find(stop, known)) >= 0]:
            self.text, self.finish_reason = whole[: min(found)[1]], "stop"
        else:
            self.text = whole if self.finish_reason else whole[: len(whole) - open_stop(whole, self._stops)]
        return self.text[known:]

    def _end(self, answer: Answer) -> None:
        if (whole := text_of(answer.output)) is None:
            raise misfit("its output is no text")
        if not whole.startswith(self.text):
            if self._is_streamed:
                reason = "the text changed where it had been streamed already; ask for it without stream"
                raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, reason)
            self.text = ""
        self._whole, self.output, self.output_steps = whole, answer.output, answer.output_steps
        self.finish_reason = "length" if answer.truncated else "stop"


class Choices:
    """The texts of a request's queries."""

    def __init__(self, context: RequestContext, queries: Sequence[Query], stops: Sequence[str], stream: bool) -> None:
        self.all, self._batch = [Choice(stops, stream) for _ in queries], Batch(context, queries)

    @property
    def are_done(self) -> bool:
        return not self._batch.running

    async def next(self) -> tuple[int, str]:
        """A choice's place, and its new text. That may be empty."""
        place, event = await self._batch.next()
        new = self.all[place].take(event)
        if self.all[place].finish_reason and isinstance(event, Piece):
            self._batch.end_early()
        return place, new

    async def finish(self) -> None:
        while not self.are_done:
            await self.next()
