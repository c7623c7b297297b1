"""Admits HTTP requests, and passes their queries between the event loop and the runtime's thread."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from stepline.errors import PipelineError
from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE
from stepline.runtime import Chunk, Request
from stepline.runtime.thread import RuntimeThread
from stepline.serve.metrics import Metrics
from stepline.serve.wire import Refusal

_OPEN_BYTES = 4 * MAX_RECORD_BYTES
# A stream pauses while this many bytes of its output wait for the client: without and with live input.
_READ_AHEAD = 2**22, 2**18

Event = Request | Chunk | Exception


class RequestTracker:
    """Admits HTTP requests within the limits. It lives in the event loop's thread; only `deliver` is for another."""

    def __init__(self, max_streams: int) -> None:
        self.metrics = Metrics()
        self.thread: RuntimeThread | None = None
        """None while the models load."""
        self.contexts: set[RequestContext] = set()
        self.open_bytes = 0
        # `RuntimeThread.feed` waits while its stream is ahead of the models, so each stream may need a thread.
        self.feeders = ThreadPoolExecutor(max_streams, "stepline-input")
        self._max_streams, self._streams = max_streams, 0
        self._draining = False
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[RequestContext, Sequence[Event]]] = deque()
        self._loop_is_woken = False

    @property
    def status(self) -> str:
        if self._draining:
            return "draining"
        if self.thread is None:
            return "starting"
        return "recovering" if self.thread.runtime.is_recovering else "ready"

    @contextmanager
    def admit(self, live: bool = False) -> Iterator["RequestContext"]:
        """Admit a request for the length of the block. If the client disconnects, its query is cancelled."""
        if self.thread is None or self._draining:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the server is {self.status}; try again when it is ready")
        if live and self._streams >= self._max_streams:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"{self._streams} live streams are open already; close one, or raise --max-streams",
            )
        if not live and (queued := len(self.contexts) - self._streams) >= self.thread.runtime.scheduler.capacity:
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full, with {queued} queries; try again shortly")
        self.contexts.add(context := RequestContext(self, self.thread))
        self._streams += live
        try:
            yield context
        finally:
            self.contexts.remove(context)
            self._streams -= live
            context.close()

    async def drain(self, seconds: float) -> None:
        """Admit no more requests, and wait at most this long for the open ones."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while self.contexts and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def deliver(self, context: "RequestContext", events: Sequence[Event]) -> None:
        """Queue events for a request. Waking the loop costs a system call, so the events of one batch share one."""
        self._events.append((context, events))
        if not self._loop_is_woken:
            self._loop_is_woken = True
            self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self._loop_is_woken = False
        while self._events:
            context, events = self._events.popleft()
            for event in () if context.is_closed else events:
                context.events.put_nowait(event)


class RequestContext:
    """One HTTP request and its query, from before its body is read until its answer is sent."""

    def __init__(self, tracker: RequestTracker, thread: RuntimeThread) -> None:
        self.events = asyncio.Queue[Event]()
        self._tracker, self._thread = tracker, thread
        self._request: Request | None = None
        self._bytes = 0
        self._began = time.monotonic()
        self._has_output = False
        self.is_closed = False

    @property
    def takes_text(self) -> bool:
        """Whether the first stage reads its input with `encode`."""
        return self._thread.runtime.encodes

    def count_body(self, size: int) -> None:
        """Check the limits on memory, given that this much of the request's body is held now."""
        if size > MAX_RECORD_BYTES:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, TOO_LARGE)
        if self._tracker.open_bytes + size - self._bytes > _OPEN_BYTES:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full, with {_OPEN_BYTES >> 20} MiB; try again shortly"
            )
        self._tracker.open_bytes += size - self._bytes
        self._bytes = size

    def start(self, request: Request) -> None:
        request.listener, request.read_ahead, self._request = self, _READ_AHEAD[request.live], request
        try:
            self._thread.post(request)
        except PipelineError as error:
            self.events.put_nowait(error)

    async def feed(self, pieces: list[Any], last: bool = False) -> None:
        """Add live input. It waits while the models have enough, as they do when the client reads no output."""
        if request := self._request:
            feed = partial(self._thread.feed, request, *pieces, last=last)
            await asyncio.get_running_loop().run_in_executor(self._tracker.feeders, feed)

    async def next(self) -> Request | Chunk:
        event = await self.events.get()
        if isinstance(event, Exception):
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the server stopped before this query finished: {event}")
        metrics, seconds = self._tracker.metrics, time.monotonic() - self._began
        if isinstance(event, Request):
            self._request = event.listener = None  # The cycle would keep the input until the next collection.
            if event.error is None and not event.live:
                metrics.latency.observe(seconds)
            metrics.outcomes["succeeded" if event.error is None else "refused" if event.refused else "failed"].inc()
            return event
        self._thread.runtime.mark_read(event)
        if not self._has_output and not event.request.live:
            self._has_output = True
            metrics.first_output.observe(seconds)
        return event

    def close(self) -> None:
        self.count_body(0)
        self.is_closed, self.events = True, asyncio.Queue()  # Unread chunks refer back to this context.
        request, self._request = self._request, None
        if request:
            self._thread.cancel(request)
            self._tracker.metrics.outcomes["cancelled"].inc()

    def deliver(self, events: Sequence[Request | Chunk]) -> None:
        self._tracker.deliver(self, events)

    def fail(self, error: Exception) -> None:
        self._tracker.deliver(self, [error])
