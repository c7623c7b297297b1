"""Gathering concurrent calls into batches.

There is no background thread. One of a batch's callers runs it for the others, so a lone caller pays no hand-over.

Callers that were just served tend to come straight back. Starting without them would split the crowd into small
batches for good, so a batch waits for its share of them: never longer than half the time that the last batch took.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

LINGER = 0.5
_LONGEST_LINGER = 0.005


class Closed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this Shared is closed; make the calls inside its `with` block")


class Call:
    __slots__ = ("bell", "done", "error", "inputs", "kind", "result", "rows", "taken")

    def __init__(self, kind: Any, rows: int, inputs: Any) -> None:
        self.kind, self.rows, self.inputs = kind, rows, inputs
        self.result: Any = None
        self.error: Exception | None = None
        self.taken = self.done = False
        self.bell: SimpleQueue[None] = SimpleQueue()


class Batcher:
    def __init__(self, run: Callable[[int, list[Call]], list[Any]], lanes: int, most_rows: int) -> None:
        """`run(lane, calls)` gives a result for each of some calls of one kind. Each lane runs one batch at a time."""
        self._run, self._lanes, self._most_rows = run, lanes, most_rows
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._queue: list[Call] = []
        self._free = list(range(lanes))
        self._running = 0
        self._away = 0  # Callers who have been served, and are expected back until the deadline.
        self._deadline = 0.0
        self._pauses = 0
        self._closed = False

    def submit(self, call: Call) -> Any:
        try:
            with self._lock:
                if self._closed:
                    raise Closed
                self._queue.append(call)
                self._away = max(self._away - 1, 0)
                batch, patience = self._claim(call)
            while not (batch or call.done):
                with suppress(Empty):
                    call.bell.get(timeout=patience)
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
            self._lead(call, *batch)
        if call.error:
            raise call.error
        return call.result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No batch runs in here."""
        try:
            with self._lock:
                self._pauses += 1
                self._idle.wait_for(lambda: self._closed or len(self._free) == self._lanes)
                if self._closed:
                    raise Closed
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._ring_oldest()

    def close(self) -> None:
        """Calls that wait raise at once. Batches that are running finish."""
        with self._lock:
            self._closed = True
            self._refuse_queue()
            self._idle.notify_all()

    def _claim(self, call: Call) -> tuple[tuple[int, list[Call]] | None, float | None]:
        """A lane and a batch for this caller to run; or else how long to sleep, unless its bell rings."""
        if call.taken or call.done or self._pauses or not self._free:
            return None, None
        share = (self._running + len(self._queue) + self._away) / self._lanes
        left = self._deadline - time.perf_counter()
        if self._away and left > 0 and len(self._queue) < min(share, self._most_rows):
            return None, left if call is self._queue[0] else None
        batch, rows = [], 0
        for other in self._queue:
            if other.kind == self._queue[0].kind and rows + other.rows <= self._most_rows:
                batch.append(other)
                rows += other.rows
        if call not in batch:
            self._ring_oldest()
            return None, None
        for other in batch:
            other.taken = True
        self._queue = [other for other in self._queue if not other.taken]
        self._running += len(batch)
        lane = self._free.pop()
        self._ring_oldest()
        return (lane, batch), None

    def _lead(self, leader: Call, lane: int, batch: list[Call]) -> None:
        start = time.perf_counter()
        try:
            self._serve(lane, batch)
        finally:
            now = time.perf_counter()
            with self._lock:
                self._free.append(lane)
                self._running -= len(batch)
                self._away = len(batch) + (self._away if now < self._deadline else 0)
                self._deadline = now + min(LINGER * (now - start), _LONGEST_LINGER)
                if unserved := [call for call in batch if not call.done and call is not leader]:  # After Ctrl-C.
                    for call in unserved:
                        call.taken = False
                    self._queue[:0] = unserved
                if self._closed:
                    self._refuse_queue()
                if self._pauses:
                    self._idle.notify_all()
                self._ring_oldest()
            for call in batch:
                call.bell.put(None)

    def _serve(self, lane: int, batch: list[Call]) -> None:
        try:
            for call, result in zip(batch, self._run(lane, batch), strict=True):
                call.result, call.done = result, True
            return
        except Exception as error:
            if len(batch) == 1:
                batch[0].error, batch[0].done = error, True
                return
        for call in batch:  # Find whose fault it was.
            self._serve(lane, [call])

    def _ring_oldest(self) -> None:
        if self._queue and self._free:
            self._queue[0].bell.put(None)

    def _refuse_queue(self) -> None:
        for call in self._queue:
            call.error, call.done = Closed(), True
            call.bell.put(None)
        self._queue = []
