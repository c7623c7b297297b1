"""Admitting requests, and carrying their queries between the event loop and the driver's thread."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from stepline.errors import PipelineError
from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE
from stepline.runtime import Finished, Progress, Query
from stepline.runtime.driver import Driver
from stepline.serve.metrics import Metrics
from stepline.serve.refusal import Refusal

_OPEN_BYTES = 4 * MAX_RECORD_BYTES
# A live input is not read while this many of its outputs are waiting for the client.
_UNSENT_PIECES = 64

Event = Finished | Progress | PipelineError


class Desk:
    """Lives in the event loop's thread. Only `deliver` is for another."""

    def __init__(self, metrics: Metrics, max_streams: int) -> None:
        self.metrics = metrics
        self.driver: Driver | None = None
        """None while the models load."""
        self.visits: set[Visit] = set()
        self.open_bytes = 0
        # `Driver.feed` waits while its stream is ahead of the models, so each stream may need a thread.
        self.feeders = ThreadPoolExecutor(max_streams, "stepline-input")
        self._max_streams, self._streams = max_streams, 0
        self._draining = False
        self._loop = asyncio.get_running_loop()
        self._mail: deque[tuple[Visit, Event]] = deque()
        self._mail_is_announced = False

    @property
    def status(self) -> str:
        if self._draining:
            return "draining"
        if self.driver is None:
            return "starting"
        return "recovering" if self.driver.runtime.is_recovering else "ready"

    @contextmanager
    def admit(self, live: bool = False) -> Iterator["Visit"]:
        """Whatever ends the block, a client's leaving included, also ends the query."""
        if self.driver is None or self._draining:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the server is {self.status}; try again when it is ready")
        if live and self._streams >= self._max_streams:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"{self._streams} live streams are open already; close one, or raise --max-streams",
            )
        if not live and (queued := len(self.visits) - self._streams) >= self.driver.runtime.capacity:
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full, with {queued} queries; try again shortly")
        self.visits.add(visit := Visit(self, self.driver))
        self._streams += live
        try:
            yield visit
        finally:
            self.visits.remove(visit)
            self._streams -= live
            visit.close()

    async def drain(self, seconds: float) -> None:
        """Admit no more, and wait this long at most for those that are in."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while self.visits and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def deliver(self, visit: "Visit", event: Event) -> None:
        """Waking the loop costs a system call, so the events of one batch share one."""
        self._mail.append((visit, event))
        if not self._mail_is_announced:
            self._mail_is_announced = True
            self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self._mail_is_announced = False
        while self._mail:
            visit, event = self._mail.popleft()
            visit.events.put_nowait(event)


class Visit:
    """One request and its query, from before its body is read until its answer is sent."""

    def __init__(self, desk: Desk, driver: Driver) -> None:
        self.events = asyncio.Queue[Event]()
        self._desk, self._driver = desk, driver
        self._query: Query | None = None
        self._bytes = 0
        self._began = time.monotonic()
        self._has_output = False
        self._sent = asyncio.Event()

    @property
    def takes_text(self) -> bool:
        """Whether the first stage reads its input with `encode`."""
        return self._driver.runtime.encodes

    def hold(self, size: int) -> None:
        """Count a body of this size, so far, against the limits."""
        if size > MAX_RECORD_BYTES:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, TOO_LARGE)
        if self._desk.open_bytes + size - self._bytes > _OPEN_BYTES:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full, with {_OPEN_BYTES >> 20} MiB; try again shortly"
            )
        self._desk.open_bytes += size - self._bytes
        self._bytes = size

    def start(self, query: Query) -> None:
        query.tag, self._query = self, query
        try:
            self._driver.post(query)
        except PipelineError as error:
            self.events.put_nowait(error)

    async def feed(self, pieces: list[Any], last: bool = False) -> None:
        """Waits while the models are behind with this input, or the client with its output."""
        while self.events.qsize() >= _UNSENT_PIECES:
            self._sent.clear()
            await self._sent.wait()
        if query := self._query:
            feed = partial(self._driver.feed, query, *pieces, last=last)
            await asyncio.get_running_loop().run_in_executor(self._desk.feeders, feed)

    async def next(self) -> Finished | Progress:
        event = await self.events.get()
        self._sent.set()
        if isinstance(event, PipelineError):
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the server stopped before this query finished: {event}")
        metrics, seconds = self._desk.metrics, time.monotonic() - self._began
        if isinstance(event, Finished):
            self._query = None  # Its tag is this visit, and the cycle would keep the input until the next collection.
            if event.error is None and not event.query.live:
                metrics.latency.observe(seconds)
            metrics.count("succeeded" if event.error is None else "refused" if event.refused else "failed")
        elif not self._has_output and not event.query.live:
            self._has_output = True
            metrics.first_output.observe(seconds)
        return event

    def close(self) -> None:
        self.hold(0)
        query, self._query = self._query, None
        if query:
            self._driver.cancel(query)
            self._desk.metrics.count("cancelled")

    def hear(self, event: Finished | Progress) -> None:
        self._desk.deliver(self, event)

    def abandon(self, error: PipelineError) -> None:
        self._desk.deliver(self, error)
