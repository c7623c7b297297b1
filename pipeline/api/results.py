"""How a query's outputs reach its caller: whole in a future, or piece by piece in a stream."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

import numpy as np

from stepline.errors import PipelineError, QueryError
from stepline.runtime import Finished, Progress, Query
from stepline.runtime.driver import Driver
from stepline.workers.values import to_tensors

# A live input is not read while this many of its outputs are waiting for the caller.
_UNREAD_PIECES = 64


def as_tensors(output: Any) -> Any:
    """A decoded value holds no arrays, and stays as it is."""
    first = next(iter(output.values()), None) if isinstance(output, dict) else output
    return to_tensors(output) if isinstance(first, np.ndarray) else output


class Result(Future[Any]):
    """A future that can be cancelled until it is done."""

    truncated = False
    """Whether generation was cut at `max_steps`."""

    def __init__(self, driver: Driver, query: Query) -> None:
        super().__init__()
        self._driver = driver
        self._query: Query | None = query
        query.tag = self

    def cancel(self) -> bool:
        with self._condition:
            query, self._query = self._query, None
        cancelled = super().cancel()
        if cancelled and query:
            self._driver.cancel(query)
            self.set_running_or_notify_cancel()  # concurrent.futures.wait counts it as done only after this.
        return cancelled

    def hear(self, event: Finished | Progress) -> None:
        if isinstance(event, Finished):
            self.truncated = event.truncated
            with suppress(InvalidStateError):  # It was cancelled in the meantime.
                if event.error is None:
                    self.set_result(as_tensors(event.output))
                else:
                    self.set_exception(QueryError(event.error))
            self._query = None  # A finished future must not keep its input.

    def abandon(self, error: PipelineError) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)


class Channel:
    """The side that the driver holds. It has no reference to its reader, so dropping that can cancel."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[Finished | Progress | BaseException | None] = queue.SimpleQueue()
        self.drained = threading.Event()
        self.closed = False

    def hear(self, event: Finished | Progress) -> None:
        self.items.put(event)

    def abandon(self, error: BaseException) -> None:
        self.items.put(error)


class Stream(Iterator[Any]):
    """Yields `[steps, ...]` as outputs appear. Closing it, or dropping it, cancels the query."""

    truncated = False
    output: Any = None
    """Once exhausted: `decode` of the whole output, if the last stage has one and the input was not live."""

    def __init__(self, driver: Driver, query: Query, live: Iterator[Any] | None) -> None:
        self._channel = query.tag = Channel()
        driver.submit(query)
        self._cancel: Callable[[], Any] = weakref.finalize(self, _cancel, driver, query)
        if live is not None:
            threading.Thread(target=_pump, args=(driver, query, live), name="stepline-input", daemon=True).start()

    def __next__(self) -> Any:
        channel = self._channel
        item = None if channel.closed else channel.items.get()
        if isinstance(item, Progress):
            if channel.items.qsize() < _UNREAD_PIECES and not channel.drained.is_set():
                channel.drained.set()
            return to_tensors(item.output)
        self.close()
        if isinstance(item, BaseException):
            raise item
        if item is not None:
            if item.error is not None:
                raise QueryError(item.error)
            self.output, self.truncated = item.output, item.truncated
        raise StopIteration

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _cancel(driver: Driver, query: Query) -> None:
    channel: Channel = query.tag
    channel.closed = True
    channel.items.put(None)
    driver.cancel(query)


def _pump(driver: Driver, query: Query, live: Iterator[Any]) -> None:
    """Reads a live input in a thread of its own, so that an input that stalls holds up nothing else."""
    channel: Channel = query.tag
    try:
        for piece in live:
            if not driver.feed(query, piece):
                return
            while channel.items.qsize() >= _UNREAD_PIECES and not channel.closed:
                channel.drained.clear()
                channel.drained.wait(0.1)
        driver.feed(query, last=True)
    except Exception as error:
        channel.abandon(error)
        driver.cancel(query)
