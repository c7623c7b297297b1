"""The job's loop: read queries while there is room, poll, and journal what finished."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepline.errors import PipelineError
from stepline.formats import Result
from stepline.job.journal import Journal
from stepline.job.reading import READ_SECONDS, Reading
from stepline.runtime.records import Finished, Query, Report

_POLL_SECONDS = 0.05
_TRIAL_QUERIES = 100


class Backend(Protocol):
    """What runs the queries. `Runtime` describes each member."""

    @property
    def room(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def encodes(self) -> bool: ...

    def start(self, samples: Sequence[Any] = (), count: int | None = None) -> None: ...

    def submit(self, query: Query) -> None: ...

    def poll(self, timeout: float) -> Sequence[Any]: ...

    def interrupt(self) -> None: ...

    def report(self) -> Report: ...

    def close(self) -> None: ...


class Loop:
    def __init__(self, reading: Reading, backend: Backend, journal: Journal, trial: "Trial") -> None:
        self._reading, self._backend, self._journal, self._trial = reading, backend, journal, trial
        self._unread = journal.remaining

    def run(self, show_progress: Callable[[], None]) -> None:
        while self._journal.remaining:
            has_more = self._journal.keeps_up() and self._read()
            for finished in self._backend.poll(0 if has_more else _POLL_SECONDS):
                self._save(finished)
                self._trial.judge(finished)
            if self._journal.remaining:
                self._trial.stop_if_hopeless()
            show_progress()

    def _read(self) -> bool:
        """Whether it stopped only for lack of time."""
        deadline = time.monotonic() + READ_SECONDS
        room = self._backend.room
        while self._unread and room > 0:
            if time.monotonic() > deadline:
                return True
            if (parsed := next(self._reading)) is None:
                continue
            self._unread -= 1
            if isinstance(parsed, Query):
                self._trial.enter(parsed)
                self._backend.submit(parsed)
                room -= 1
            else:
                self._save(parsed)
        return False

    def _save(self, finished: Finished) -> None:
        query = finished.query
        self._journal.add(query.tag, Result(query.id, finished.output, finished.truncated, finished.error))


class Trial:
    """Stops a job whose first queries all fail, unless one has ever succeeded.

    It goes by the order of the input: refusals come back at once, so the first to finish may all be failures in a
    healthy job. Each new run tries more, so a file that only begins badly gets through.
    """

    def __init__(self, journal: Journal) -> None:
        self._size = max(_TRIAL_QUERIES, 4 * journal.failed)
        self._passed = journal.succeeded > 0
        self._last_row = -1
        self._entered = self._failed = 0
        self._reasons: Counter[str] = Counter()

    def enter(self, query: Query) -> None:
        if self._entered < self._size:
            self._entered += 1
            self._last_row = query.tag

    def judge(self, finished: Finished) -> None:
        if finished.error is None:
            self._passed = True
        elif not self._passed and finished.query.tag <= self._last_row:
            self._failed += 1
            if self._failed <= _TRIAL_QUERIES:
                self._reasons[finished.error] += 1

    def stop_if_hopeless(self) -> None:
        if self._failed == self._size and not self._passed:
            raise PipelineError(
                f"stopped early: the first {self._size:,} queries all failed, most often with\n"
                f"  {self._reasons.most_common(1)[0][0]}\n"
                "Mend the model or the input. If only these queries are bad, the same command goes on past them."
            )
