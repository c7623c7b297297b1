"""Gathering concurrent calls into batches, which one background thread runs in turn.

Callers share the GIL, and each wakes on a core whose caches are cold, where Python is several times slower. So a
caller only joins the queue and sleeps, and the background thread does the rest.

Joining takes no lock. A caller appends and then reads `_wanted`; the thread sets `_wanted` and then reads the queue's
length. Whichever comes second sees the other.

A batch's callers are woken in a chain, each by the one before. Woken all at once they would queue for the GIL, and
every torch call that releases it would have to wake a thread on another core, which costs more than the call itself.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import get_ident
from time import perf_counter
from typing import Any

IDLE_SECONDS = 5.0
"""Without calls the thread ends, so a `Shared` that nobody closed leaves nothing behind."""
_LINGER = 2  # A batch waits for callers at most this many times as long as the last batch took.
_LONGEST_LINGER = 0.005
_RETURN_SECONDS = 60e-6  # A thread takes this long to wake, fetch its result and call again, while others wait.
_LONGEST_CHAIN = 6  # More callers are woken in two chains, so that the last does not wait long.


class Closed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this Shared is closed; make the calls inside its `with` block")


class Call:
    """One thread's call, while it waits for its batch."""

    __slots__ = (
        "error", "gone", "inputs", "next", "result", "rows", "signature", "stream", "synchronized", "thread", "time",
        "wakeup",
    )  # fmt: skip
    result: Any

    def __init__(self, signature: Any, rows: int, inputs: Any, stream: Any = None, synchronized: bool = False) -> None:
        """The inputs are made on `stream`, and the result is used there. If `synchronized`, they are ready."""
        self.signature, self.rows, self.inputs = signature, rows, inputs
        self.stream, self.synchronized = stream, synchronized
        self.thread, self.time = get_ident(), perf_counter()
        self.error: BaseException | None = None
        self.wakeup: SimpleQueue[None] = SimpleQueue()
        self.next: Call | None = None
        self.gone = False

    def leave(self) -> None:
        """Wake the next caller. If this thread leaves early, after Ctrl-C, the chain skips it."""
        self.gone = True
        _wake_first(self.next)


class BatchWaitPolicy:
    """Decides how many calls the next batch waits for.

    A thread that calls in a loop comes straight back. Starting without such threads would split them into small
    batches for good. But many threads take longer to come back than a second batch costs, so they are split in halves:
    the GPU runs one while the other runs its Python.
    """

    def __init__(self) -> None:
        self._served_at: dict[int, float] = {}  # When each thread was served, if that was just now.
        self._looping: set[int] = set()
        self._linger = 0.0
        self._signature = 0
        self._quickest = math.inf  # The shortest batch of that signature. About this is spent whatever the rows.

    def served(self, batch: Sequence[Call], seconds: float) -> None:
        now, soon = perf_counter(), 2 * self._linger
        prompt = {call.thread for call in batch if call.time - self._served_at.get(call.thread, -math.inf) < soon}
        threads = dict.fromkeys([call.thread for call in batch], now)
        # A thread's next call may wait in the queue for a batch or two before it is judged here.
        recent = {thread: then for thread, then in self._served_at.items() if now - then < soon + 3 * seconds}
        self._served_at = recent | threads
        self._looping = (self._looping & recent.keys()) - threads.keys() | prompt
        self._linger = min(_LINGER * seconds, _LONGEST_LINGER)
        self._quickest = min(seconds, self._quickest) if id(batch[0].signature) == self._signature else seconds
        self._signature = id(batch[0].signature)

    def wanted(self, queue: Sequence[Call]) -> tuple[int, float]:
        """The number of calls for the next batch, and for how many seconds more they are worth waiting for."""
        since = perf_counter() - self._linger
        absent = self._looping.difference([call.thread for call in queue])
        away = [seconds_left for thread in absent if (seconds_left := self._served_at[thread] - since) > 0]
        callers = len(queue) + len(away)
        is_split = away and callers > 1 and callers * _RETURN_SECONDS > self._quickest
        return callers // 2 if is_split else callers, max(away, default=0)


class Batcher:
    """The queue of waiting calls, and the thread that runs them."""

    def __init__(self, run: Callable[[list[Call]], list[Any]], most_rows: int) -> None:
        """`run(calls)` returns the results of some calls of one signature."""
        self._run, self._most_rows = run, most_rows
        self._queue: deque[Call] = deque()
        self._wanted: float = 1  # The length of the queue at which to wake the thread.
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()  # For taking from the queue, and for starting and ending the thread.
        self._thread: threading.Thread | None = None
        self._closed = False
        self._policy = BatchWaitPolicy()

    def submit(self, call: Call) -> Any:
        try:
            self._queue.append(call)
            if len(self._queue) >= self._wanted or self._closed:
                self._notify()
            call.wakeup.get()
        finally:
            call.leave()
        if call.error:
            raise call.error
        return call.result

    def close(self) -> None:
        """Calls that wait raise at once. A batch that is running finishes."""
        self._closed = True
        self._notify()

    def _notify(self) -> None:
        with self._lock:
            if self._closed:
                for call in (refused := self._drain()):
                    call.error = Closed()
                _wake_all(refused)
            elif not (self._thread and self._thread.is_alive()):  # A fork has no threads.
                self._thread = threading.Thread(target=self._work, name="stepline-shared", daemon=True)
                self._thread.start()
            self._wakeup.put(None)

    def _work(self) -> None:
        while self._wait_for_a_call():
            self._run_batch(self._gather())

    def _wait_for_a_call(self) -> bool:
        if self._sleep(1, IDLE_SECONDS):
            return True
        with self._lock:
            if self._queue and not self._closed:
                return True
            self._thread = None
            return False

    def _gather(self) -> list[Call]:
        """The oldest call and others of its signature, once the looping threads are back. Closing may leave none."""
        while queue := list(self._queue):
            wanted, seconds_left = self._policy.wanted(queue)
            enough = min(wanted, self._most_rows // queue[0].rows)
            if len(queue) >= enough or self._sleep(enough, seconds_left):
                return self._take(wanted)
        return []

    def _sleep(self, wanted: int, seconds: float) -> bool:
        """Whether the queue reached this length in time."""
        self._wanted, deadline = wanted, perf_counter() + seconds
        with suppress(Empty):
            while len(self._queue) < wanted and not self._closed:
                self._wakeup.get(timeout=max(0, deadline - perf_counter()))
        return len(self._queue) >= wanted and not self._closed

    def _take(self, most_calls: int) -> list[Call]:
        batch: list[Call] = []
        with self._lock:
            self._wanted, room, others = math.inf, self._most_rows, []
            for call in (queue := self._drain()):
                if call.signature == queue[0].signature and call.rows <= room and len(batch) < most_calls:
                    batch.append(call)
                    room -= call.rows
                else:
                    others.append(call)
            self._queue.extendleft(reversed(others))
        return batch

    def _drain(self) -> list[Call]:
        return [self._queue.popleft() for _ in range(len(self._queue))]

    def _run_batch(self, batch: list[Call]) -> None:
        if batch:
            start = perf_counter()
            self._set_results(batch)
            self._policy.served(batch, perf_counter() - start)
            _wake_all(batch)

    def _set_results(self, batch: list[Call]) -> None:
        try:
            for call, result in zip(batch, self._run(batch), strict=True):
                call.result = result
            return
        except BaseException as error:  # Even SystemExit belongs to the caller.
            if len(batch) == 1:
                batch[0].error = error
                return
        for call in batch:  # Run each alone, to find whose fault it was.
            self._set_results([call])


def _wake_all(calls: Sequence[Call]) -> None:
    """Wake the callers, each of which must have its result or its error."""
    chains = 1 if len(calls) <= _LONGEST_CHAIN else 2
    for call, following in zip(calls, calls[chains:], strict=False):
        call.next = following
    for call in calls[:chains]:
        _wake_first(call)


def _wake_first(call: Call | None) -> None:
    while call and call.gone:
        call = call.next
    if call:
        call.wakeup.put(None)
