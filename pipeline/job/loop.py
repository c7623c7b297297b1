"""The job's loop, which submits queries and saves their results, and the summary of how that went."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Protocol

import orjson

from stepline.console import Console
from stepline.errors import PipelineError
from stepline.formats import Result, result_json
from stepline.formats.results import to_json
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


def run_queries(
    queries: QueryStream,
    backend: Backend,
    journal: Journal,
    early_stop: "EarlyStop",
    before_saving: Callable[[Sequence[Request]], None],
) -> None:
    """Move queries from the input to the backend, and their results to the journal, until every row has one."""
    unread = journal.remaining

    def save(request: Request) -> None:
        journal.add(request.row, Result(request.id, request.output, request.truncated, request.error), request.files)

    while journal.remaining:
        room, requests = backend.room if journal.keeps_up() else 0, list[Request]()
        deadline = time.monotonic() + READ_SECONDS
        while unread and len(requests) < room and time.monotonic() <= deadline:
            if (request := next(queries)) is None:
                continue
            unread -= 1
            if request.error is None:
                early_stop.note_query(request)
                requests.append(request)
            else:
                save(request)
        if requests:
            backend.submit(requests)

        results = backend.poll(0 if unread and len(requests) < room else _POLL_SECONDS)
        before_saving(results)
        for finished in results:
            save(finished)
            early_stop.note_result(finished)
        if journal.remaining:
            early_stop.raise_if_all_failed()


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


@dataclass
class Summary:
    """The outcome of one run of a job: the content of `report.json`, and of the last lines on the screen."""

    output: str
    status: Literal["finished", "stopped", "failed"] = "failed"
    queries: int = 0
    succeeded: int = 0
    failed: int = 0
    resumed: int = 0
    """Queries whose results came from earlier runs."""
    reason: str | None = None
    """Why the run failed."""
    first_errors: list[Result] = field(default_factory=list)
    steps: int = 0
    """The steps that the last stage took in this run."""
    seconds: float = 0.0
    """The time from submitting the first query to saving the last result."""
    steps_per_second: float = 0.0
    write_seconds: float = 0.0
    """The time spent writing the output file after the last query."""
    pipeline: Report | None = None
    """None if no query had to run."""

    def to_json(self) -> bytes:
        """Ids and text are written as in the output file. orjson alone would refuse some, such as a non-UTF-8 path."""

        def exactly(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: orjson.Fragment(to_json(each)) if isinstance(each, str) else each for key, each in items}

        errors = [orjson.Fragment(result_json(failure)) for failure in self.first_errors]
        fields = asdict(replace(self, first_errors=[]), dict_factory=exactly)
        return orjson.dumps({**fields, "first_errors": errors}, option=orjson.OPT_INDENT_2)

    def show(self, console: Console) -> None:
        if report := self.pipeline:
            console.stages(report, "device", "dtype", "slots", "chunk", "graphs", "fused", "compiled", "occupancy")
            console.say(f"{self.steps:,} steps in {self.seconds:.1f} s: {self.steps_per_second:,.0f} steps/s")
        failed = f", {self.failed:,} failed" if self.failed else ""
        counts = f"{self.succeeded:,} of {self.queries:,} queries succeeded{failed}"
        console.say(f"{counts}. Results: {self.output}", "yellow" if failed else "green")
        for failure in self.first_errors:
            console.say(f"  id {failure.id!r:.80}: {failure.error:.500}")
        if failed:
            console.say("Each failure is a record with an error. --retry-failed runs those queries again.")
