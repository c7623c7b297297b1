"""The job's loop, which submits queries and saves their results, and the summary of how that went."""

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import orjson

from stepline.console import Console
from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.formats import Record, Result, result_json
from stepline.formats.results import to_json
from stepline.job.io_processes import READ_SECONDS, QueryStream
from stepline.runtime import Report, Request
from stepline.runtime.inputs import InputType
from stepline.runtime.model_files import ModelFiles
from stepline.signals import Signals

_POLL_SECONDS = 0.05
_EARLY_QUERIES = 100
_END = Record(None, None)
ERRORS_SHOWN = 5


class Backend(Protocol):
    """What runs a job's queries: a `Runtime`, which documents each member, or a Ray cluster."""

    @property
    def room(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def input_type(self) -> InputType | None: ...

    def start(self, samples: Sequence[Request] = (), count: int | None = None) -> None: ...

    def submit(self, requests: Sequence[Request]) -> None: ...

    def keep_order(self) -> None: ...

    def poll(self, timeout: float) -> Sequence[Any]: ...

    def interrupt(self) -> None: ...

    def report(self) -> Report: ...

    def close(self) -> None: ...


BackendFactory = Callable[[ModelFiles], Backend]


class Shard(NamedTuple):
    """The rows `first`, `first + stride` and so on. Interleaving balances shards even if rows are sorted by length."""

    first: int
    stride: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise SetupError(f"--shard {text}: expected I/N with I from 0 to N-1, such as 0/4")
        return cls(int(match[1]), int(match[2]))

    def rows(self, end: int | None) -> range:
        return range(self.first, sys.maxsize if end is None else end, self.stride)


class Results(Protocol):
    """Where results go: a `Journal`, or a pipe."""

    @property
    def wants_order(self) -> bool: ...

    def keeps_up(self) -> bool: ...

    def add(self, row: int, result: Result, key: bytes = b"", files: Sequence[Any] = ()) -> None: ...


def run_queries(
    queries: QueryStream,
    count: int | None,
    backend: Backend,
    results: Results,
    early_stop: "EarlyStop",
    before_saving: Callable[[Sequence[Record]], None],
) -> None:
    """Move `count` queries, or all, from the input to the backend, until each has a result."""
    unread, running, in_order = math.inf if count is None else count, 0, False

    def save(done: Record) -> None:
        values = {} if done.error else done.values
        results.add(done.row, Result(done.id, done.output, done.truncated, done.error, values), done.key, done.files)

    while unread or running:
        room, requests = backend.room if results.keeps_up() else 0, list[Record]()
        deadline = time.monotonic() + READ_SECONDS
        while unread and len(requests) < room and time.monotonic() <= deadline:
            if (request := next(queries, _END)) is None:
                continue
            unread -= 1
            if request is _END:
                unread = 0
            elif request.error is None:
                early_stop.note_query(request)
                requests.append(request)
            else:
                save(request)
        if not in_order and (in_order := results.wants_order):
            backend.keep_order()
        if requests:
            backend.submit(requests)

        finished = backend.poll(0 if unread and len(requests) < room else _POLL_SECONDS)
        running += len(requests) - len(finished)
        before_saving(finished)
        for each in finished:
            save(each)
            early_stop.note_result(each)
        if unread or running:
            early_stop.raise_if_all_failed()


class EarlyStop:
    """Stops a job whose first queries all fail, unless one has ever succeeded.

    It goes by the order of the input: refusals come back at once, so the first to finish may all be failures in a
    healthy job. Each new run tries more, so a file that only begins badly gets through.
    """

    def __init__(self, succeeded: int, failed: int, resumes: bool = True) -> None:
        self._resumes = resumes
        self._size = max(_EARLY_QUERIES, 4 * failed)
        self._passed = succeeded > 0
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
                "Mend the model or the input."
                + self._resumes
                * " If only these queries are bad, the same command goes on past them."
            )


@dataclass
class Summary:
    """The outcome of one run of a job: the content of `report.json`, and of the last lines on the screen."""

    output: str
    status: Literal["finished", "stopped", "failed"] = "failed"
    queries: int = 0
    succeeded: int = 0
    failed: int = 0
    truncated: int = 0
    """Queries that succeeded, but were cut off at `max_steps`."""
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

    def count(self, result: Result) -> None:
        self.queries += 1
        self.succeeded += result.error is None
        self.failed += result.error is not None
        self.truncated += result.truncated and result.error is None

    def note_error(self, error: Exception, signals: Signals) -> None:
        """The run ends with this error. After a signal, it is only that signal's echo."""
        stopped = isinstance(error, Interrupted) or signals.received
        self.status, self.reason = ("stopped", None) if stopped else ("failed", str(error))

    @contextmanager
    def timing(self, backend: Backend, console: Console, total: int | None) -> Iterator[Callable[[Any], None]]:
        """Time the block, and note what the backend did in it. Yields `show(counts)`, which draws the progress."""
        started = time.monotonic()
        try:
            with console.progress(total, self.resumed) as show:
                yield lambda counts: show(counts.succeeded, counts.failed, backend.steps)
        finally:
            self.seconds = time.monotonic() - started
            self.pipeline = backend.report()
            self.steps = backend.steps  # The report has brought it up to date.
            self.steps_per_second = self.steps / self.seconds

    def to_json(self) -> bytes:
        """Ids and text are written as in the output file. orjson alone would refuse some, such as a non-UTF-8 path."""

        def exactly(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: orjson.Fragment(to_json(each)) if isinstance(each, str) else each for key, each in items}

        errors = [orjson.Fragment(result_json(failure)) for failure in self.first_errors]
        fields = asdict(replace(self, first_errors=[]), dict_factory=exactly)
        return orjson.dumps({**fields, "first_errors": errors}, option=orjson.OPT_INDENT_2)

    def show(self, console: Console, resumes: bool = True) -> None:
        if report := self.pipeline:
            console.stages(report, "device", "dtype", "slots", "chunk", "graphs", "fused", "compiled", "occupancy")
            count, unit = (self.steps, "steps") if self.steps else (self.queries - self.resumed, "queries")
            console.say(f"{count:,} {unit} in {self.seconds:.1f} s: {count / self.seconds:,.0f} {unit}/s")
        failed = f", {self.failed:,} failed" if self.failed else ""
        counts = f"{self.succeeded:,} of {self.queries:,} queries succeeded{failed}"
        console.say(f"{counts}. Results: {self.output}", "yellow" if failed else "green")
        if self.truncated:
            console.say(f"{self.truncated:,} of them reached max_steps, and are marked as truncated.", "yellow")
        for failure in self.first_errors:
            console.say(f"  id {failure.id!r:.80}: {failure.error:.500}")
        if failed:
            console.say(
                "Each failure is a record with an error." + resumes * " --retry-failed runs those queries again."
            )
