"""Sharing one `Runtime` among threads."""

import atexit
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from itertools import groupby
from operator import attrgetter
from typing import Any

from stepline.errors import Interrupted, PipelineError, WrongResultsError
from stepline.ipc.sockets import SPIN_SECONDS
from stepline.runtime.request import Request, Status
from stepline.runtime.runtime import Runtime
from stepline.runtime.stats import Report

# A change of thread costs as much as dozens of requests do, so they change hands in bursts.
_BURST_REQUESTS, _BURST_QUERIES, _BURST_SECONDS = 256, 768, 0.01
_ROOM_WORTH_WAKING_FOR = 48
# The steps of more live streams than this are left to the runtime's thread, which sends many in one message.
_FEW_STREAMS = 8


class RuntimeThread:
    """Polls a started runtime in a thread of its own, and hands what it returns to each request's listener."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.stopped = Future[PipelineError]()
        """Why the workers are gone, once they are."""
        self._lock, self._posting = threading.RLock(), threading.Lock()
        self._polled, self._has_room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._posted: deque[Request] = deque()
        self._posted_queries = 0
        """About how many queries those hold."""
        self._cancelled: deque[Request] = deque()
        self._take_at: float | None = None
        """When to take the posted requests, if there are any."""
        self._unanswered, self._fed_at = 0, 0.0
        """The calls of `feed` since the last output, and the time of the last."""
        self._room = runtime.room
        self._reports: list[Future[Report]] = []
        self._error: PipelineError | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="stepline", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def post(self, request: Request, more: bool = False) -> None:
        """Submit without waiting, as an event loop must. The caller bounds the backlog.

        With `more`, the caller is about to post others, and they are gathered for a moment or until `flush`.
        """
        self._posted.append(request)
        self._posted_queries += len(request.inputs)
        if self._error:  # Only now, or a request that came during `_stop` would never hear of it.
            raise self.error()
        if self._take_at is None or (self._take_at and not more):
            self._take_at = time.monotonic() + _BURST_SECONDS if more else 0.0
            self.runtime.wake()

    def submit(self, request: Request, more: bool = False) -> None:
        self.post(request, more)
        if not request.live:
            self.wait_for_room()

    def wait_for_room(self) -> None:
        """After a burst, let the runtime have the GIL, and wait while its backlog is full.

        A listener never waits, since the backlog would be waiting for it.
        """
        is_due = len(self._posted) >= _BURST_REQUESTS or self._posted_queries >= min(_BURST_QUERIES, self._room)
        if is_due and threading.current_thread() is not self._thread:
            with self._lock:
                self.flush()
                self._has_room.wait_for(lambda: self._error or (self._room and not self._posted))

    def extend(self, request: Request, value: Any) -> bool:
        """Add a query to the request that was posted last, unless the runtime has taken that in the meantime."""
        with self._posting:
            if is_open := bool(self._posted) and self._posted[-1] is request:
                request.inputs.append(value)
                self._posted_queries += 1
        return is_open

    def flush(self) -> None:
        """No more requests are coming for now."""
        if self._posted:
            self._take_at = 0.0
            self.runtime.wake()

    def feed(self, request: Request, *pieces: Any, last: bool = False) -> bool:
        """Add to a live request, waiting while it has enough input. Returns whether it is still running."""
        runtime = self.runtime
        with self._lock:
            if self._posted or self._cancelled:
                self._take_posted()
            while not self._error and runtime.is_backed_up(request):
                self._polled.wait()
            if self._error or request.status is Status.DONE:
                return False
            runtime.feed(request, *pieces, last=last)
            if is_sent := runtime.scheduler.live <= _FEW_STREAMS:
                runtime.send_input()
            self._unanswered, self._fed_at = self._unanswered + 1, time.monotonic()
        if not is_sent or self._expects_answer():  # In the second case, it wakes while the stages work.
            runtime.wake()
        return True

    def cancel(self, request: Request) -> None:
        """Takes no lock, since the garbage collector may call it in the middle of any other call."""
        if request.status is not Status.DONE and os.getpid() == self._pid:
            self._cancelled.append(request)
            self.runtime.wake()

    def report(self) -> Report:
        """Made in the runtime's thread, which alone may read the workers' answers."""
        with self._lock:
            if self._error or threading.current_thread() is self._thread:
                return self.runtime.report()
            self._reports.append(answer := Future[Report]())
            self.runtime.wake()
        return answer.result()

    def check_process(self) -> None:
        """A forked child has a copy of this object, but not its thread, and would wait for it for ever."""
        if os.getpid() != self._pid:
            raise PipelineError(
                "this pipeline was started in another process, and cannot be used in a forked one, such as a "
                "DataLoader's worker. Call it from the process that started it, or make a new one here"
            )

    def error(self) -> PipelineError:
        """A new exception for each caller, since raising one adds to its traceback."""
        return _copy(self._error or PipelineError("the pipeline is closed"))

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self.runtime.interrupt()
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                self._poll()
                timeout = 1 if self._take_at is None else self._take_at - time.monotonic()
                self.runtime.wait(timeout, spin=self._expects_answer())
        except Interrupted:
            self._stop(PipelineError("the pipeline is closed"))
        except BaseException as error:
            self._stop(_copy(error) if isinstance(error, PipelineError) else PipelineError(repr(error)))
            if not isinstance(error, PipelineError):
                raise

    def _poll(self) -> None:
        with self._lock:
            if self._cancelled or (self._take_at is not None and time.monotonic() >= self._take_at):
                self._take_posted()
            events = self.runtime.poll(0)
            self._room = self.runtime.room
            self._answer_reports()
            self._polled.notify_all()
            if events:
                self._unanswered = 0
        for listener, its_events in groupby(events, attrgetter("listener")):
            listener.deliver(list(its_events))
        if self._room >= min(_ROOM_WORTH_WAKING_FOR, 1 + len(self.runtime.scheduler.waiting)) and not self._posted:
            with self._lock:
                self._has_room.notify_all()

    def _expects_answer(self) -> bool:
        """Whether a lone stream awaits the output of one input. Amid more work, spinning would only hog the GIL."""
        pipeline, is_alone = self.runtime.pipeline, self._unanswered == 1 == len(self.runtime.scheduler.running)
        return is_alone and pipeline is not None and pipeline.spins and time.monotonic() < self._fed_at + SPIN_SECONDS

    def _take_posted(self) -> None:
        """Cancels go first, as one may free the room that a new request needs."""
        self._take_at = None
        cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]
        with self._posting:
            posted, self._posted_queries = [self._posted.popleft() for _ in range(len(self._posted))], 0
        if self._error:
            return
        for request in cancelled:
            self.runtime.cancel(request)
            request.status = Status.DONE
        if posted:
            self.runtime.submit([request for request in posted if request.status is Status.NEW])

    def _stop(self, error: PipelineError) -> None:
        with self._lock:
            self._error = error
            listeners = {request.listener for request in (*self.runtime.unfinished(), *self._posted.copy())}
            self.runtime.close()
            self._answer_reports()
            self._polled.notify_all()
            self._has_room.notify_all()
        self.stopped.set_result(error)
        for listener in filter(None, listeners):
            listener.fail(self.error())

    def _answer_reports(self) -> None:
        while self._reports:
            self._reports.pop().set_result(self.runtime.report())


def _copy(error: PipelineError) -> PipelineError:
    return (WrongResultsError if isinstance(error, WrongResultsError) else PipelineError)(str(error))
