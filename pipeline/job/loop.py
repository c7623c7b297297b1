"""The job's loop: read queries while there is room, poll, and journal what finished."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepline.errors import PipelineError
from stepline.formats import Result
from stepline.job.io_processes import READ_SECONDS, QueryStream
from stepline.job.journal import Journal
from stepline.runtime import Report, Request
from stepline.runtime.inputs import InputType

_POLL_SECONDS = 0.05
_EARLY_QUERIES = 100


class Backend(Protocol):
    """What runs a job's queries: a `Runtime`, which documents each member, or a Ray cluster."""

    @property
    def room(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def input_type(self) -> InputType | None: ...

    def start(self, samples: Sequence[Any] = (), count: int | None = None) -> None: ...

    def submit(self, requests: Sequence[Request]) -> None: ...

    def poll(self, timeout: float) -> Sequence[Any]: ...

    def interrupt(self) -> None: ...

    def report(self) -> Report: ...

    def close(self) -> None: ...


class Loop:
    """Moves queries from the input to the backend, and their results to the journal, until every row has one."""

    def __init__(self, queries: QueryStream, backend: Backend, journal: Journal, early_stop: "EarlyStop") -> None:
        self._queries, self._backend, self._journal, self._early_stop = queries, backend, journal, early_stop
        self._unread = journal.remaining

    def run(self, before_saving: Callable[[Sequence[Request]], None], show_progress: Callable[[], None]) -> None:
        while self._journal.remaining:
            has_more = self._journal.keeps_up() and self._read()
            results = self._backend.poll(0 if has_more else _POLL_SECONDS)
            before_saving(results)
            for finished in results:
                self._save(finished)
                self._early_stop.note_result(finished)
            if self._journal.remaining:
                self._early_stop.raise_if_all_failed()
            show_progress()

    def _read(self) -> bool:
        """Submit queries while there is room. Returns whether it stopped only for lack of time."""
        deadline = time.monotonic() + READ_SECONDS
        room, requests = self._backend.room, list[Request]()
        while self._unread and len(requests) < room and time.monotonic() <= deadline:
            if (request := next(self._queries)) is None:
                continue
            self._unread -= 1
            if request.error is None:
                self._early_stop.note_query(request)
                requests.append(request)
            else:
                self._save(request)
        if requests:
            self._backend.submit(requests)
        return bool(self._unread) and len(requests) < room

    def _save(self, request: Request) -> None:
        self._journal.add(
            request.row, Result(request.id, request.output, request.truncated, request.error), request.files
        )


class EarlyStop:
    """Stops a job whose first queries all fail, unless one has ever succeeded.

    It goes by the order of the input: refusals come back at once, so the first to finish may all be failures in a
    healthy job. Each new run tries more, so a file that only begins badly gets through.
    """

    def __init__(self, journal: Journal) -> None:
        self._size = max(_EARLY_QUERIES, 4 * journal.failed)
        self._passed = journal.succeeded > 0
        self._last_row = -1
        self._entered = self._failed = 0
        self._reasons: Counter[str] = Counter()

    def note_query(self, query: Request) -> None:
        if self._entered < self._size:
            self._entered += 1
            self._last_row = query.row

    def note_result(self, finished: Request) -> None:
        if finished.error is None:
            self._passed = True
        elif not self._passed and finished.row <= self._last_row:
            self._failed += 1
            if self._failed <= _EARLY_QUERIES:
                self._reasons[finished.error] += 1

    def raise_if_all_failed(self) -> None:
        if self._failed == self._size and not self._passed:
            raise PipelineError(
                f"stopped early: the first {self._size:,} queries all failed, most often with\n"
                f"  {self._reasons.most_common(1)[0][0]}\n"
                "Mend the model or the input. If only these queries are bad, the same command goes on past them."
            )
