"""How outputs reach the caller: whole in a future, in order from `map`, or piece by piece in a stream."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

import numpy as np

from stepline.errors import LateSetupError, QueryError
from stepline.runtime import Chunk, Request
from stepline.runtime.request import Status
from stepline.runtime.thread import RuntimeThread
from stepline.workers.values import to_tensors

# A live input is not read much further while this many bytes of its output wait for the caller.
_LIVE_READ_AHEAD = 2**18
_OUTPUTS_AT_ONCE = 256


def _outcome(request: Request) -> Any:
    """A finished request's error, or its output as tensors. A decoded value holds no arrays, and stays as it is."""
    if request.error is not None:
        return (LateSetupError if request.failed_to_start else QueryError)(request.error)
    output = request.output
    first = next(iter(output.values()), None) if type(output) is dict else output
    return to_tensors(output) if type(first) is np.ndarray else output


class Result(Future[Any]):
    """A future that can be cancelled until it is done. From then on it holds nothing but its outcome."""

    truncated = False
    """Whether generation was cut at `max_steps`."""

    def __init__(self, thread: RuntimeThread, request: Request) -> None:
        super().__init__()
        self._pending: tuple[RuntimeThread, Request] | None = thread, request
        request.listener = self

    def result(self, timeout: float | None = None) -> Any:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def cancel(self) -> bool:
        with self._condition:
            pending, self._pending = self._pending, None
        cancelled = super().cancel()
        if cancelled and pending:
            pending[0].cancel(pending[1])
            self.set_running_or_notify_cancel()  # concurrent.futures.wait counts it as done only after this.
        return cancelled

    def deliver(self, events: Sequence[Any]) -> None:
        (request,) = events
        self.truncated = request.truncated
        self._settle(_outcome(request))

    def fail(self, error: Exception) -> None:
        self._settle(error)

    def _settle(self, outcome: Any) -> None:
        with suppress(InvalidStateError):  # It was cancelled in the meantime.
            (self.set_exception if isinstance(outcome, Exception) else self.set_result)(outcome)
        self._pending = None

    def _check_process(self) -> None:
        if (pending := self._pending) and not self.done():
            pending[0].check_process()


class InOrder:
    """The requests of one `map`, whose outcomes it yields in input order.

    It keeps no future for each, since collecting those as garbage costs more than the rest of a short request.
    """

    def __init__(self, thread: RuntimeThread) -> None:
        self._thread = thread
        self.pending: deque[Request] = deque()
        self._news = threading.Event()
        self._error: Exception | None = None

    def deliver(self, events: Sequence[Any]) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._news.set()

    def take(self, leave: int) -> Iterator[Any]:
        """The outputs and errors that are due, waiting for them while more than `leave` requests are pending."""
        pending = self.pending
        while pending:
            self._thread.check_process()
            self._news.clear()
            if pending[0].status is Status.DONE:
                outcomes: list[Any] = []
                with self._thread.lock:  # torch lets go of the GIL in its calls, and each time it could change hands.
                    while pending and pending[0].status is Status.DONE and len(outcomes) < _OUTPUTS_AT_ONCE:
                        outcomes.append(_outcome(pending.popleft()))
                yield from outcomes
            elif self._error:
                raise self._error
            elif len(pending) > leave:
                self._thread.flush()
                self._news.wait()
            else:
                return

    def close(self) -> None:
        for request in self.pending:
            self._thread.cancel(request)
        self.pending.clear()


class _StreamEvents:
    """A stream's listener. It has no reference to the stream, so that dropping that can cancel."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[Request | Chunk | Exception | None] = queue.SimpleQueue()

    def deliver(self, events: Sequence[Request | Chunk]) -> None:
        for event in events:
            self.items.put(event)

    def fail(self, error: Exception) -> None:
        self.items.put(error)


class Stream(Iterator[Any]):
    """Yields `[steps, ...]` as outputs appear. Closing it, or dropping it, cancels the query."""

    truncated = False
    output: Any = None
    """Once exhausted: `decode` of the whole output, if the last stage has one and the input was not live."""

    def __init__(self, thread: RuntimeThread, request: Request, live: Iterator[Any] | None) -> None:
        self._events = request.listener = events = _StreamEvents()
        self._thread: RuntimeThread | None = thread
        if request.error is not None:
            events.deliver([request])
        elif live is None:
            thread.submit(request)
        else:
            request.read_ahead = _LIVE_READ_AHEAD
            thread.post(request)
            threading.Thread(
                target=_pump, args=(thread, request, events, live), name="stepline-input", daemon=True
            ).start()
        self._cancel: Callable[[], Any] = weakref.finalize(self, _cancel, thread, request, events)

    def __next__(self) -> Any:
        item = None
        if thread := self._thread:
            thread.check_process()
            if isinstance(item := self._events.items.get(), Chunk):
                thread.runtime.mark_read(item)
                return to_tensors(item.steps)
        self.close()
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Request):
            if item.error is not None:
                raise _outcome(item)
            self.output, self.truncated = item.output, item.truncated
        raise StopIteration

    def close(self) -> None:
        self._thread = None
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _cancel(thread: RuntimeThread, request: Request, events: _StreamEvents) -> None:
    events.items.put(None)
    thread.cancel(request)


def _pump(thread: RuntimeThread, request: Request, events: _StreamEvents, live: Iterator[Any]) -> None:
    """Reads a live input in a thread of its own, so that an input that stalls holds up nothing else."""
    try:
        for piece in live:
            if not thread.feed(request, piece):
                return
        thread.feed(request, last=True)
    except Exception as error:
        events.fail(error)
        thread.cancel(request)
