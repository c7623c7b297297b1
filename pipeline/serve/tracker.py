"""In an HTTP process: admits requests, and passes their queries to the supervisor and back."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any

from aiohttp import web

from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE
from stepline.runtime import Report
from stepline.runtime.inputs import InputError
from stepline.serve.backend import READ_AHEAD, Facts
from stepline.serve.channel import Answer, Channel, Piece, Query
from stepline.serve.metrics import Counters
from stepline.serve.wire import Refusal, bad_request

IDLE_SECONDS = 60
"""A client that sends or reads nothing for this long is disconnected."""
_OPEN_BYTES = 4 * MAX_RECORD_BYTES
# After so much live input, a stream waits to hear that the models have room for more.
_STEPS_PER_WINDOW, _BYTES_PER_WINDOW = 128, 2**20


class RequestTracker:
    """Admits requests within the limits of the whole server.

    `learn`, `deliver`, `give_room` and `stop` are the messages that it takes.
    """

    def __init__(self, channel: Channel, counters: Counters, max_streams: int) -> None:
        self.counters, self._channel, self._max_streams = counters, channel, max_streams
        self._facts: Facts | None = None
        self.report: Report | None = None
        self.contexts: set[RequestContext] = set()
        self.running: dict[int, RequestContext] = {}
        """The owner of each query that the supervisor has, by its number."""
        self.numbers = itertools.count()
        self._loop = asyncio.get_running_loop()
        self.stopped = asyncio.Future[str]()
        """Why the pipeline is gone, once it is."""
        self._loop.add_reader(channel.socket, self._receive)

    @property
    def facts(self) -> Facts:
        if self._facts is None:
            self._receive()  # The status says "ready" only once the facts have been sent.
        if (status := self.counters.status) in ("starting", "draining") or self._facts is None:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the server is {status}; try again when it is ready")
        return self._facts

    @contextmanager
    def admit(self, request: web.Request, live: bool = False) -> Iterator["RequestContext"]:
        """Admit a request for the length of the block. If the client disconnects, its queries are cancelled."""
        context = RequestContext(self, request, live)
        if live and not context.reserve("streams", 1, self._max_streams):
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"{self._max_streams} live streams are open already; close one, or raise --max-streams",
            )
        if not live and not context.reserve("queries", 1, capacity := context.facts.capacity):
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full, with {capacity} queries; try again shortly"
            )
        context.reserve("requests", 1)
        self.contexts.add(context)
        try:
            yield context
        finally:
            self.contexts.remove(context)
            context.close()

    def post(self, *message: Any) -> None:
        """Send to the supervisor. The messages of one turn of the event loop share a system call."""
        is_first = not self._channel.has_unsent
        self._channel.put(*message)
        if is_first:
            self._loop.call_soon(self._flush)

    def cut_off_stalled(self) -> None:
        """Call it now and then. A timer for each read and write would cost more than most of those do."""
        for context in self.contexts:
            context.cut_off_if_stalled()

    def learn(self, facts: Facts, report: Report) -> None:
        self._facts, self.report = facts, report

    def deliver(self, events: list[tuple[int, Piece | Answer]]) -> None:
        for number, event in events:
            if context := self.running.get(number):
                context.put(number, event)

    def give_room(self, number: int) -> None:
        if context := self.running.get(number):
            context.has_room.set()

    def stop(self, reason: str) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)
        self._loop.remove_reader(self._channel.socket)
        for context in self.contexts:
            context.wake()

    def _receive(self) -> None:
        try:
            for name, *arguments in self._channel.receive():
                getattr(self, name)(*arguments)
        except EOFError:
            self.stop("its supervisor has died")

    def _flush(self, is_writer: bool = False) -> None:
        try:
            self._channel.flush()
            is_full = self._channel.has_unsent
        except EOFError:
            is_full = False
        if is_full and not is_writer:
            self._loop.add_writer(self._channel.socket, self._flush, True)
        elif is_writer and not is_full:
            self._loop.remove_writer(self._channel.socket)


class RequestContext:
    """One HTTP request and its queries, from before its body is read until its answer is sent."""

    def __init__(self, tracker: RequestTracker, request: web.Request, live: bool) -> None:
        self.facts, self.has_room = tracker.facts, asyncio.Event()
        self._tracker, self._counters, self._request, self._live = tracker, tracker.counters, request, live
        self._reserved: dict[str, int] = {}
        self._unreported: dict[int, int] = {}
        """For each unfinished query, the bytes of its stream that were read since the supervisor was last told."""
        self._events: deque[tuple[int, Piece | Answer]] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._began, self._has_output = time.monotonic(), live
        self._sending_since: float | None = None
        self._window_steps = self._window_bytes = 0

    def reserve(self, name: str, amount: int, limit: float | None = None) -> bool:
        """Add to one of the server's counts until the request ends, unless that takes it past the limit."""
        self._counters.add(name, amount)  # First, so that two processes cannot both take the last place.
        if limit is not None and amount > 0 and self._counters.total(name) > limit:
            self._counters.add(name, -amount)
            return False
        self._reserved[name] = self._reserved.get(name, 0) + amount
        return True

    def count_body(self, size: int) -> None:
        """Check the limits on memory, given that this much of the request's body is held now."""
        if size > MAX_RECORD_BYTES:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, TOO_LARGE)
        if not self.reserve("bytes", size - self._reserved.get("bytes", 0), _OPEN_BYTES):
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full, with {_OPEN_BYTES >> 20} MiB; try again shortly"
            )

    async def read_body(self) -> bytearray:
        body, content = bytearray(), self._request.content
        self.count_body(announced := self._request.content_length or 0)
        try:
            while not content.at_eof():
                if not (data := content.read_nowait()):
                    async with asyncio.timeout(IDLE_SECONDS):
                        data = await content.readany()
                body += data
                self.count_body(max(announced, len(body)))  # A chunked or compressed body does not announce its size.
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"the body stalled for {IDLE_SECONDS} s") from None
        except web.RequestPayloadError:
            raise bad_request("the body does not match its length or its encoding") from None
        return body

    def start(self, query: Query) -> int:
        """Returns the number that the query's events will bear."""
        if (input_type := self.facts.input_type) and not query.live:
            with suppress(InputError):  # This spares the supervisor, which will find the same error.
                query = query._replace(input=input_type.convert(query.input))
        self._post("submit", number := next(self._tracker.numbers), query)
        self._tracker.running[number], self._unreported[number] = self, 0
        return number

    async def feed(self, number: int, steps: list[Any], size: int, last: bool) -> None:
        """Add live input of `size` bytes. It waits while the models have enough, as when the client reads no output."""
        self._window_bytes += size
        for start in range(0, max(1, len(steps)), _STEPS_PER_WINDOW):
            part = steps[start : start + _STEPS_PER_WINDOW]
            self._window_steps += len(part)
            is_full = self._window_steps >= _STEPS_PER_WINDOW or self._window_bytes >= _BYTES_PER_WINDOW
            self._post("feed", number, part, last and start + len(part) == len(steps), is_full)
            if is_full:
                self._window_steps = self._window_bytes = 0
                self.has_room.clear()
                await self.has_room.wait()

    async def next(self) -> tuple[int, Piece | Answer]:
        """The next event of any of its queries. Other requests get their turn first."""
        if self._events:
            await asyncio.sleep(0)
        while not self._events:
            if self._tracker.stopped.done():
                reason = self._tracker.stopped.result()
                raise Refusal(
                    HTTPStatus.SERVICE_UNAVAILABLE, f"the server stopped before this query finished: {reason}"
                )
            self._waiter = self._tracker.stopped.get_loop().create_future()
            await self._waiter
        number, event = self._events.popleft()
        if isinstance(event, Answer):
            self._end(number, "succeeded" if event.error is None else "refused" if event.refused else "failed")
            return number, event
        self._unreported[number] += event.size
        if self._unreported[number] >= READ_AHEAD[self._live] // 4:
            self._post("mark_read", number, self._unreported[number])
            self._unreported[number] = 0
        if not self._has_output:
            self._has_output = True
            self._counters.observe("first_output_seconds", time.monotonic() - self._began)
        return number, event

    def end_early(self, number: int) -> None:
        """Cancel a query whose client has all that it asked for."""
        self._events = deque(event for event in self._events if event[0] != number)
        self._post("cancel", number)
        self._end(number, "succeeded")

    async def send(self, sending: Awaitable[object]) -> None:
        """Wait until the client has room for some output."""
        self._sending_since = time.monotonic()
        await sending
        self._sending_since = None

    def cut_off_if_stalled(self) -> None:
        is_stalled = self._sending_since is not None and time.monotonic() - self._sending_since > IDLE_SECONDS
        if is_stalled and self._request.transport:
            self._request.transport.abort()

    def put(self, number: int, event: Piece | Answer) -> None:
        self._events.append((number, event))
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        for number in list(self._unreported):
            self._post("cancel", number)
            self._end(number, "cancelled")
        for name, amount in self._reserved.items():
            self._counters.add(name, -amount)

    def _end(self, number: int, outcome: str) -> None:
        del self._tracker.running[number], self._unreported[number]
        self._counters.add(outcome)
        if outcome == "succeeded" and not self._live:
            self._counters.observe("query_seconds", time.monotonic() - self._began)

    def _post(self, *message: Any) -> None:
        try:
            self._tracker.post(*message)
        except RecursionError:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "the record is nested too deeply") from None
