"""Gathering concurrent calls into batches, which run one at a time.

There is no background thread. One of a batch's callers runs it for the others, so a lone caller pays no hand-over.

A thread that calls in a loop comes straight back. Starting without it would split the crowd into small batches for
good, so the next batch waits for the last one's regulars: those that came straight back the time before.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

LINGER = 2
"""The longest wait for regulars, in multiples of the time that the last batch took."""
_LONGEST_LINGER = 0.005


class Closed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this Shared is closed; make the calls inside its `with` block")


class Call:
    __slots__ = ("bell", "done", "error", "inputs", "kind", "regular", "result", "rows", "stream", "taken")

    def __init__(self, kind: Any, rows: int, inputs: Any, stream: Any = None) -> None:
        self.kind, self.rows, self.inputs, self.stream = kind, rows, inputs, stream
        self.result: Any = None
        self.error: Exception | None = None
        self.regular: int | None = None
        """The caller's thread, if it came straight back."""
        self.taken = self.done = False
        self.bell: SimpleQueue[None] = SimpleQueue()


class Batcher:
    def __init__(self, start: Callable[[list[Call]], list[Any]], finish: Callable[[], object], most_rows: int) -> None:
        """`start(calls)` gives each of some calls of one kind its result. `finish()` waits for what that set going."""
        self._start, self._finish, self._most_rows = start, finish, most_rows
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._queue: list[Call] = []
        self._busy = self._closed = False
        self._pauses = 0
        self._away: set[int] = set()  # Regulars who have been served, and are waited for until the deadline.
        self._linger = self._deadline = 0.0
        self._thread = threading.local()

    def submit(self, call: Call) -> Any:
        thread = threading.get_ident()
        if time.perf_counter() - getattr(self._thread, "left", -math.inf) < 2 * self._linger:
            call.regular = thread
        try:
            with self._lock:
                if self._closed:
                    raise Closed
                self._queue.append(call)
                self._away.discard(thread)
                batch, patience = self._claim(call)
            while not (batch or call.done):
                try:  # noqa: SIM105 (`suppress` would cost as much as the rest)
                    call.bell.get(True, patience)
                except Empty:
                    pass
                if not call.done:
                    with self._lock:
                        batch, patience = self._claim(call)
        except BaseException:  # Ctrl-C. The others may be counting on this thread to start them.
            with self._lock:
                call.done = True
                self._queue = [other for other in self._queue if other is not call]
                self._ring_oldest()
            raise
        if batch:
            self._lead(call, batch)
        self._thread.left = time.perf_counter()
        if call.error:
            raise call.error
        return call.result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No batch runs in here."""
        try:
            with self._lock:
                self._pauses += 1
                self._idle.wait_for(lambda: self._closed or not self._busy)
                if self._closed:
                    raise Closed
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._ring_oldest()

    def close(self) -> None:
        """Calls that wait raise at once. A batch that is running finishes."""
        with self._lock:
            self._closed = True
            self._refuse_queue()
            self._idle.notify_all()

    def _claim(self, call: Call) -> tuple[list[Call], float | None]:
        """A batch for this caller to run; or else how long to sleep, unless its bell rings."""
        if call.taken or call.done or self._busy or self._pauses:
            return [], None
        if self._away and len(self._queue) < self._most_rows and (left := self._deadline - time.perf_counter()) > 0:
            return [], left if call is self._queue[0] else None
        batch, rows = [], 0
        for other in self._queue:
            if other.kind == self._queue[0].kind and rows + other.rows <= self._most_rows:
                batch.append(other)
                rows += other.rows
        if call not in batch:
            self._ring_oldest()
            return [], None
        for other in batch:
            other.taken = True
        self._queue = [other for other in self._queue if not other.taken]
        self._busy, self._away = True, {other.regular for other in batch if other.regular}
        return batch, None

    def _lead(self, leader: Call, batch: list[Call]) -> None:
        start = time.perf_counter()
        try:
            self._serve(batch)
            self._finish()
        finally:
            now = time.perf_counter()
            with self._lock:
                self._busy = False
                self._linger = min(LINGER * (now - start), _LONGEST_LINGER)
                self._deadline = now + self._linger
                for call in reversed(batch):
                    if not call.done and call is not leader:  # After Ctrl-C.
                        call.taken = False
                        self._queue.insert(0, call)
                if self._closed:
                    self._refuse_queue()
                if self._pauses:
                    self._idle.notify_all()
                self._ring_oldest()

    def _serve(self, batch: list[Call]) -> None:
        try:
            results = self._start(batch)
        except Exception as error:
            if len(batch) == 1:
                _answer(batch[0], None, error)
                return
        else:
            for call, result in zip(batch, results, strict=True):
                _answer(call, result, None)
            return
        for call in batch:  # Find whose fault it was.
            self._serve([call])

    def _ring_oldest(self) -> None:
        if self._queue and not self._busy:
            self._queue[0].bell.put(None)

    def _refuse_queue(self) -> None:
        for call in self._queue:
            _answer(call, None, Closed())
        self._queue = []


def _answer(call: Call, result: Any, error: Exception | None) -> None:
    call.result, call.error, call.done = result, error, True
    call.bell.put(None)
