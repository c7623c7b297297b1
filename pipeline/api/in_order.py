"""`Pipeline.map`: reading sequences a bounded way ahead, and yielding their outcomes in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from stepline.api.results import outcome_of
from stepline.api.snapshot import copy_short_tensors
from stepline.errors import PipelineError
from stepline.runtime.request import Request, Status
from stepline.runtime.scheduler import length_of
from stepline.runtime.thread import RuntimeThread

_SHORT_STEPS, _SHORT_CHARACTERS = 64, 2048
# A batch that fails runs twice. So many times its queries then go alone, which bounds the waste.
_ALONE_AFTER_FAILURE = 16


class Waiter:
    """A listener for a caller that looks at its requests itself, and needs only to be woken."""

    def __init__(self, thread: RuntimeThread) -> None:
        self._thread, self._news = thread, threading.Event()
        self._error: Exception | None = None

    def deliver(self, events: Sequence[Any]) -> None:
        self._news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._news.set()

    def _is_done(self, request: Request, wait: bool) -> bool:
        """Raises the pipeline's error if the request can no longer finish."""
        while request.status is not Status.DONE:
            if self._error:
                raise self._error
            if not wait:
                return False
            self._thread.check_process()
            self._thread.flush()
            self._news.wait()
            self._news.clear()
        return True


class InOrder(Waiter):
    """The queries of one `map`, whose ids count from 0.

    Short ones share a request, and none has a future, since such objects cost the host more than their steps cost a
    GPU. If a shared request fails, its queries run again alone, and each gets its own output or error.
    """

    def __init__(
        self,
        thread: RuntimeThread,
        copy: Callable[[Any], Any],
        refusal: Callable[[Exception], str],
        fields: dict[str, Any],
    ) -> None:
        """`copy` takes a snapshot of a sequence, and `refusal` words its errors."""
        super().__init__(thread)
        self._scheduler, self._copy, self._refusal, self._fields = thread.runtime.scheduler, copy, refusal, fields
        self._pending: deque[Request] = deque()
        self._given = self._taken = self._alone_until = 0
        self._open_until = 0
        """Short queries with lower ids than this may join the last request."""

    def outcomes(self, sequences: Iterator[Any], is_stored: bool) -> Iterator[Iterable[Any]]:
        """Each request's outputs, or an iterator that raises its error, which leaves this one free to go on.

        If the sequences are stored, as in a list, many can be read and copied at once.
        """
        try:
            while self._error is None:
                try:
                    if not (self._read_stored if is_stored else self._read)(sequences):
                        break
                except Exception as error:
                    yield from self._take(leave=0)
                    yield _raising(error)
                # Finished outputs wait here for the slowest before them, while later queries keep the batch full.
                yield from self._take(leave=2 * self._scheduler.capacity)
            yield from self._take(leave=0)
        finally:
            for request in self._pending:
                self._thread.cancel(request)

    def _batch_size(self) -> int:
        is_batching = self._given >= self._alone_until and self._thread.runtime.takes_batches
        return self._scheduler.largest_request if is_batching else 1

    def _read_stored(self, sequences: Iterator[Any]) -> bool:
        group = list(islice(sequences, self._batch_size()))
        if len(group) > 1 and (copies := copy_short_tensors(group, _SHORT_STEPS)):
            self._add(copies)
        else:
            rest = iter(group)
            while self._read(rest):
                pass
        return bool(group)

    def _read(self, sequences: Iterator[Any]) -> bool:
        """Read until a request begins or is full. It is posted at once, as the next sequence may be long in coming."""
        copy, extend, last = self._copy, self._thread.extend, self._pending[-1] if self._pending else None
        for sequence in sequences:
            try:
                value = copy(sequence)
            except Exception as error:
                self._add([None], self._refusal(error))
                return True
            is_short = length_of(value) <= (_SHORT_CHARACTERS if type(value) is str else _SHORT_STEPS)
            if not (is_short and last and self._given < self._open_until and extend(last, value)):
                self._add([value], spare=is_short * (self._batch_size() - 1))
                return True
            self._given += 1
            if self._given == self._open_until:
                self._thread.wait_for_room()
                return True
        return False

    def _add(self, inputs: Sequence[Any], error: str | None = None, spare: int = 0) -> None:
        self._pending.append(request := Request(None, self._given, self._fields, self))
        request.inputs, self._given = inputs, self._given + len(inputs)
        self._open_until = self._given + spare
        if error is None:
            self._submit(request)
        else:
            request.fail(error).status = Status.DONE

    def _submit(self, request: Request) -> None:
        try:
            self._thread.submit(request, more=True)
        except PipelineError as error:
            self.fail(error)

    def _take(self, leave: int) -> Iterator[Iterable[Any]]:
        """The outputs and errors that are due, waiting for them while more than `leave` queries are pending."""
        while self._pending and self._is_done(self._pending[0], wait=self._given - self._taken > leave):
            request = self._pending.popleft()
            if request.error is not None and len(request.inputs) > 1:
                self._run_alone(request)
            else:
                self._taken += len(request.inputs)
                yield request.outputs if request.error is None else _raising(outcome_of(request))

    def _run_alone(self, batch: Request) -> None:
        self._alone_until = max(self._alone_until, self._given) + _ALONE_AFTER_FAILURE * len(batch.inputs)
        requests = [Request(value, id, self._fields, self) for value, id in zip(batch.inputs, batch.ids, strict=True)]
        self._pending.extendleft(reversed(requests))
        self._open_until = 0
        for request in requests:
            self._submit(request)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
