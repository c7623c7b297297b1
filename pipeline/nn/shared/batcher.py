"""Gathering concurrent calls into batches, which one thread runs in turn.

Callers share the GIL, and each wakes on a core whose caches are cold, where Python is several times slower. So a
caller only joins the queue and sleeps, and the rest is done by a thread that stays hot.

Joining takes no lock. A caller appends and then reads `_wanted`; the thread sets `_wanted` and then reads the queue's
length. Whichever comes second sees the other.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from stepline.nn.shared.call import Call, wake
from stepline.nn.shared.regulars import Regulars

IDLE_SECONDS = 5.0
"""Without calls the thread ends, so a `Shared` that nobody closed leaves nothing behind."""


class Closed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this Shared is closed; make the calls inside its `with` block")


class Batcher:
    def __init__(self, run: Callable[[list[Call]], list[Any]], most_rows: int) -> None:
        """`run(calls)` gives each of some calls of one kind its result."""
        self._run, self._most_rows = run, most_rows
        self._queue: deque[Call] = deque()
        self._wanted: float = 1  # The length of the queue at which to summon the thread.
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()  # For taking from the queue, and for starting and ending the thread.
        self._thread: threading.Thread | None = None
        self._closed = False
        self._regulars = Regulars()

    def submit(self, call: Call) -> Any:
        try:
            self._queue.append(call)
            if len(self._queue) >= self._wanted or self._closed:
                self._summon()
            call.bell.get()
        finally:
            call.leave()
        if call.error:
            raise call.error
        return call.result

    def close(self) -> None:
        """Calls that wait raise at once. A batch that is running finishes."""
        self._closed = True
        self._summon()

    def _summon(self) -> None:
        with self._lock:
            if self._closed:
                for call in (refused := self._drain()):
                    call.error = Closed()
                wake(refused)
            elif not (self._thread and self._thread.is_alive()):  # A fork has no threads.
                self._thread = threading.Thread(target=self._work, name="stepline-shared", daemon=True)
                self._thread.start()
            self._bell.put(None)

    def _work(self) -> None:
        while self._wait_for_a_call():
            self._lead(self._gather())

    def _wait_for_a_call(self) -> bool:
        if self._sleep(1, IDLE_SECONDS):
            return True
        with self._lock:
            if self._queue and not self._closed:
                return True
            self._thread = None
            return False

    def _gather(self) -> list[Call]:
        """The oldest call and others of its kind, once the regulars are back. Closing may leave none."""
        while queue := list(self._queue):
            wanted, patience = self._regulars.wanted(queue)
            enough = min(wanted, self._most_rows // queue[0].rows)
            if len(queue) >= enough or self._sleep(enough, patience):
                return self._take(wanted)
        return []

    def _sleep(self, wanted: int, seconds: float) -> bool:
        """Whether the queue reached this length in time."""
        self._wanted, deadline = wanted, perf_counter() + seconds
        with suppress(Empty):
            while len(self._queue) < wanted and not self._closed:
                self._bell.get(timeout=max(0, deadline - perf_counter()))
        return len(self._queue) >= wanted and not self._closed

    def _take(self, most_calls: int) -> list[Call]:
        batch: list[Call] = []
        with self._lock:
            self._wanted, room, others = math.inf, self._most_rows, []
            for call in (queue := self._drain()):
                if call.kind == queue[0].kind and call.rows <= room and len(batch) < most_calls:
                    batch.append(call)
                    room -= call.rows
                else:
                    others.append(call)
            self._queue.extendleft(reversed(others))
        return batch

    def _drain(self) -> list[Call]:
        return [self._queue.popleft() for _ in range(len(self._queue))]

    def _lead(self, batch: list[Call]) -> None:
        if batch:
            start = perf_counter()
            self._serve(batch)
            self._regulars.served(batch, perf_counter() - start)
            wake(batch)

    def _serve(self, batch: list[Call]) -> None:
        try:
            for call, result in zip(batch, self._run(batch), strict=True):
                call.result = result
            return
        except BaseException as error:  # Even SystemExit belongs to the caller.
            if len(batch) == 1:
                batch[0].error = error
                return
        for call in batch:  # Find whose fault it was.
            self._serve([call])
