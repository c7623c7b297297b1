"""How outputs reach the caller: whole in a future, or piece by piece in a stream."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self, cast

import numpy as np
import torch

from stepline.errors import LateSetupError, QueryError
from stepline.runtime import Chunk, Request
from stepline.runtime.thread import RuntimeThread
from stepline.workers.values import to_tensors

# A live input is not read much further while this many bytes of its output wait for the caller.
_LIVE_READ_AHEAD = 2**18


def split_tensor(steps: np.ndarray, lengths: list[int]) -> Sequence[Any]:
    """Each part is a copy, since a view would keep all the others alive, and `torch.save` would write them too."""
    joined: Any = to_tensors(steps)
    return [joined] if len(lengths) == 1 else cast(Any, torch).split_with_sizes_copy(joined, lengths)


def outcome_of(request: Request) -> Any:
    """A finished request's output, or its error."""
    if request.error is None:
        return request.output
    return (LateSetupError if request.failed_to_start else QueryError)(request.error)


class Result(Future[Any]):
    """A future that can be cancelled until it is done. From then on it holds nothing but its outcome."""

    truncated = False
    """Whether generation was cut at `max_steps`."""
    values: Mapping[str, Any] = {}
    """Once done: the values of the carried stages, by name."""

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
        self.truncated, self.values = request.truncated, request.values
        self._settle(outcome_of(request))

    def fail(self, error: Exception) -> None:
        self._settle(error)

    def _settle(self, outcome: Any) -> None:
        with suppress(InvalidStateError):  # It was cancelled in the meantime.
            (self.set_exception if isinstance(outcome, Exception) else self.set_result)(outcome)
        self._pending = None

    def _check_process(self) -> None:
        if (pending := self._pending) and not self.done():
            pending[0].check_process()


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
    values: Mapping[str, Any] = {}
    """Once exhausted: the values of the carried stages, by name."""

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
                raise outcome_of(item)
            self.output, self.values, self.truncated = item.output, item.values, item.truncated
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
