"""Sharing one `Runtime` among threads."""

import atexit
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

from stepline.errors import Interrupted, PipelineError
from stepline.runtime.records import Finished, Query, Report
from stepline.runtime.runtime import Runtime

# Each change of thread costs as much as a query does.
_ROOM_WORTH_WAKING_FOR = 48
_FILLING_SECONDS = 0.003


class Driver:
    """Polls a started runtime in a thread of its own. Other threads call it directly while that one waits.

    A query's `tag` has `hear(event)` and `abandon(error)`, which run in the driver's thread with no lock held.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.stopped = Future[PipelineError]()
        """Why the workers are gone, once they are."""
        self.lock = threading.RLock()
        """While a thread holds it the driver stands still, and does not vie with that thread for the GIL."""
        self._turn, self._room, self._filled = (threading.Condition(self.lock) for _ in range(3))
        self._wants_room = self._expects_more = False
        self._unfinished: set[Query] = set()
        self._posted: deque[tuple[Query, bool]] = deque()
        self._reports: list[Future[Report]] = []
        self._error: PipelineError | None = None
        self._thread = threading.Thread(target=self._run, name="stepline", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, query: Query, more: bool = False) -> None:
        """Waits while the backlog is full, except in a callback, which the backlog would be waiting for.

        With `more`, the driver gives the caller a moment to add others, or until `pause`. It would otherwise send
        them on a few at a time, and spend the caller's time on the many small parcels.
        """
        with self.lock:
            if self.runtime.room <= 0 and threading.current_thread() is not self._thread and not query.live:
                while not self._error and self.runtime.room <= 0:
                    self._wants_room = True
                    self._filled.notify()
                    self._room.wait()
            if self._error:
                raise PipelineError(str(self._error))
            self._unfinished.add(query)
            self._expects_more = more
            self.runtime.submit(query)

    def pause(self) -> None:
        """No more are coming for now."""
        with self.lock:
            self._expects_more = False
            self._filled.notify()

    def post(self, query: Query) -> None:
        """`submit` without waiting, as an event loop must while workers are replaced. The caller bounds the backlog."""
        self._posted.append((query, False))
        if self._error:  # Only now, or a query that came during `_stop` would never hear of it.
            raise PipelineError(str(self._error))
        self.runtime.wake()

    def feed(self, query: Query, *pieces: Any, last: bool = False) -> bool:
        """Waits while the query has enough input. Returns whether it is still running."""
        with self._turn:
            self._take_posted()
            self._turn.wait_for(lambda: query not in self._unfinished or not self.runtime.is_backed_up(query))
            if query not in self._unfinished:
                return False
            self.runtime.feed(query, *pieces, last=last)
            return True

    def cancel(self, query: Query) -> None:
        """Takes no lock, since the garbage collector may call it in the middle of any other call."""
        self._posted.append((query, True))
        self.runtime.wake()

    def report(self) -> Report:
        """Made in the driver's thread, which alone may read the workers' answers."""
        with self._turn:
            if self._error or threading.current_thread() is self._thread:
                return self.runtime.report()
            self._reports.append(answer := Future[Report]())
            self.runtime.wake()
        return answer.result()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.runtime.interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                with self._turn:
                    self._take_posted()
                    events = self.runtime.poll(0)
                    self._unfinished.difference_update(event.query for event in events if isinstance(event, Finished))
                    self._answer_reports()
                    self._turn.notify_all()
                for event in events:
                    event.query.tag.hear(event)
                if self._wants_room or self._expects_more:
                    self._let_submitters_in()
                self.runtime.wait(1)
        except Interrupted:
            self._stop(PipelineError("the pipeline is closed"))
        except BaseException as error:
            self._stop(PipelineError(str(error) if isinstance(error, PipelineError) else repr(error)))
            if not isinstance(error, PipelineError):
                raise

    def _let_submitters_in(self) -> None:
        """Stand still while they fill the backlog. Passing the GIL back and forth would cost more than their work."""
        with self._turn:
            is_wanted, self._expects_more = self._wants_room or self._expects_more, False
            if is_wanted and self.runtime.room >= _ROOM_WORTH_WAKING_FOR:
                self._wants_room = False
                self._room.notify_all()
                self._filled.wait(_FILLING_SECONDS)

    def _take_posted(self) -> None:
        """Submissions and cancels in the order they came: a cancel may free the seat that the next query needs."""
        while self._posted and not self._error:
            query, is_cancel = self._posted.popleft()
            if is_cancel:
                self._unfinished.discard(query)
                self.runtime.cancel(query)
            else:
                self._unfinished.add(query)
                self.runtime.submit(query)

    def _stop(self, error: PipelineError) -> None:
        with self._turn:
            self._error = error
            unfinished, self._unfinished = self._unfinished, set()
            unfinished.update(query for query, is_cancel in self._posted.copy() if not is_cancel)
            self.runtime.close()
            self._answer_reports()
            self._turn.notify_all()
            self._room.notify_all()
        self.stopped.set_result(error)
        for query in unfinished:
            query.tag.abandon(error)

    def _answer_reports(self) -> None:
        while self._reports:
            self._reports.pop().set_result(self.runtime.report())
