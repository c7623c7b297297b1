"""Runs a job that reads or writes a pipe. It goes through its input once, keeps no journal, and does not resume."""

import os
import pickle
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from stepline.config import Config
from stepline.config.schema import STANDARD_STREAM
from stepline.console import Console
from stepline.errors import SetupError, WrongResultsError
from stepline.formats import InputFiles, Record, Result, output_format, read_queries
from stepline.formats.inputs import SAMPLES
from stepline.formats.outputs import JSON_LINES
from stepline.formats.paths import find_inputs, is_pipe
from stepline.job.folder import JobFolder
from stepline.job.io_processes import READ_SECONDS, QueryStream
from stepline.job.loop import ERRORS_SHOWN, BackendFactory, EarlyStop, Shard, Summary, run_queries
from stepline.runtime.model_files import ModelFiles
from stepline.runtime.save import FileNames
from stepline.signals import Signals

STDOUT = (STANDARD_STREAM, Path("/dev/stdout"))
_READ_AHEAD = 256
# A program may wait for one result before it sends more, so start-up waits only this long for further samples.
_SAMPLE_SECONDS = 0.5
# With this much waiting to be written, the job admits no more queries.
_MOST_UNWRITTEN, _MOST_UNWRITTEN_BYTES = 2**15, 2**28
_FLUSH_SECONDS = 1.0


def uses_a_pipe(config: Config) -> bool:
    return any(map(is_pipe, config.inputs)) or _writes_a_pipe(config)


def _writes_a_pipe(config: Config) -> bool:
    return config.output is not None and (config.output in STDOUT or is_pipe(config.output))


class PipedJob:
    def __init__(
        self, config: Config, console: Console, signals: Signals, shard: Shard | None = None, limit: int | None = None
    ) -> None:
        self._config, self._console, self._signals = config, console, signals
        self._source = InputFiles(config, find_inputs(config, console.note), one_pass=True)
        self._shard, self._limit = shard or Shard(0, 1), limit
        self._folder = None if _writes_a_pipe(config) else JobFolder.of(config.output, shard)

    def run(self, make_backend: BackendFactory, overwrite: bool = False, stdout: int = 1) -> Summary:
        """`stdout` is the file descriptor for the output `-`."""
        with ExitStack() as stack:
            folder, rows = self._folder, self._shard.rows(self._limit)
            write = self._to_file(folder, overwrite, stack) if folder else self._to_pipe(stdout)
            reader = _Reader(self._source, rows, saves=any(stage.save for stage in self._config.stages))
            samples = self._samples(reader)
            summary = Summary(str(folder.output if folder else self._config.output))
            (files := ModelFiles(os.path.realpath(self._config.folder))).add_named(self._config)
            backend = make_backend(files)
            stack.callback(backend.close)
            with self._signals.calling(backend.interrupt):
                if has_queries := not reader.is_empty:
                    backend.start(samples, None)
            results = _InOrder(rows, reader.carried, summary, write)
            early_stop = EarlyStop(0, 0, resumes=False)
            try:
                if has_queries:
                    with self._signals.calling(backend.interrupt), summary.timing(backend, self._console, None) as show:
                        run_queries(reader.queries(), None, backend, results, early_stop, lambda _: show(summary))
                results.finish()
                if folder:
                    folder.replace_output(overwrite)
            except Exception as error:
                self._keep_partial(results, summary, error)
                raise
            summary.status = "finished"
            if folder:
                folder.write(folder.report, summary.to_json())
        return summary

    def _samples(self, reader: "_Reader") -> list[Any]:
        if not self._source.has_pipe:
            return read_queries(self._config)
        samples = reader.wait_for_samples()
        self._source.columns.refuse_bad_names(str(self._source))
        return samples

    def _to_pipe(self, stdout: int) -> Callable[["_InOrder"], object]:
        path = self._config.output or STANDARD_STREAM
        kind = output_format(path) if path.suffix else JSON_LINES
        if not kind.streams:
            raise SetupError(f"the output {path} is a pipe, which cannot take {kind.ending}; use .jsonl, or a file")
        file = open(os.dup(stdout) if path in STDOUT else path, "wb")  # noqa: PTH123, SIM115

        def write(results: _InOrder) -> None:
            with file:
                kind.write(file, results.take(when_idle=file.flush))

        return write

    def _to_file(self, folder: JobFolder, overwrite: bool, until: ExitStack) -> Callable[["_InOrder"], object]:
        folder.check_output(("the input", file.path) for file in self._source.files if not file.is_pipe)
        until.enter_context(folder.locked())
        if not overwrite and (folder.output.exists() or folder.journal.exists()):
            raise SetupError(
                f"{folder.output} has results, and a job that reads a pipe does not resume. "
                "Pass --overwrite to replace them, or choose another output"
            )

        def write(results: _InOrder) -> None:
            with tempfile.TemporaryFile(dir=folder.path) as spool:
                taken = results.take() if folder.format.streams else _Replayable(results.take(), spool)
                folder.write_temporary(folder.output, lambda file: folder.format.write(file, taken))

        return write

    def _keep_partial(self, results: "_InOrder", summary: Summary, error: Exception) -> None:
        """The input cannot be read again, so the results so far must not be lost."""
        folder = self._folder
        summary.note_error(error, self._signals)
        with suppress(OSError):
            results.finish(None if folder else _FLUSH_SECONDS)
            if folder and results.count and not isinstance(error, WrongResultsError):
                kept = folder.path / f"first-{results.count}{folder.format.ending}"
                folder.temporary(folder.output).replace(kept)
                folder.write(folder.report, summary.to_json())
                self._console.note(f"A job that reads a pipe does not resume. The results so far are in {kept}.")


def _in_thread(function: Callable[[], object]) -> Future[object]:
    """A daemon thread, since the other end of a pipe may never move."""
    future = Future[object]()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Reader:
    """Parses the input in a thread, a bounded way ahead of the job."""

    def __init__(self, source: InputFiles, rows: range, saves: bool) -> None:
        self._source, self._rows = source, rows
        self._names = FileNames() if saves else None
        self._records = queue.Queue[Record](_READ_AHEAD)
        self._samples: list[Record] = []
        self._first_error: str | None = None
        self.carried: dict[int, Mapping[str, Any]] = {}
        """The carried columns of each row that has no result yet."""
        self._ended = _in_thread(self._read)

    @property
    def is_empty(self) -> bool:
        return self._ended.done() and not self._ended.exception() and self._records.empty()

    def wait_for_samples(self) -> list[Any]:
        """The first well-formed inputs. Raises SetupError if there are only malformed ones."""
        first_at = None
        while not (wait([self._ended], 0.01).done or self._records.full() or len(self._samples) >= SAMPLES):
            first_at = first_at or (time.monotonic() if self._samples else None)
            if first_at and time.monotonic() > first_at + _SAMPLE_SECONDS:
                break
        if self._ended.done() and not self._samples:
            self._ended.result()
            if self._first_error:
                self._source.columns.refuse_bad_names(str(self._source))
                raise SetupError(f"no record of {self._source} can be read; {self._first_error}")
        return list(self._samples)

    def queries(self) -> QueryStream:
        while not (self._ended.done() and self._records.empty()):
            try:
                yield self._records.get(timeout=READ_SECONDS)
            except queue.Empty:
                yield None
        self._ended.result()

    def _read(self) -> None:
        for row, entry in enumerate(islice(self._source.entries(), self._rows.stop)):
            is_sample = len(self._samples) < SAMPLES
            if is_sample or self._names or row in self._rows:
                record, columns = self._source.parse(row, entry), self._source.columns
                cells = entry[2][2]() if columns.carries or (is_sample and columns.uses_names) else {}
                if self._names and record.error is None:  # Other shards and Ray nodes save into the same folder.
                    record.shares_id = self._names.add(record.id, row.to_bytes(8))
                if is_sample and record.error is None:
                    self._samples.append(Record(record.input, record.id, record.fields))
                self._first_error = self._first_error or (record.error and record.error.removeprefix("input: "))
                if row in self._rows:
                    self.carried[row] = cells
                    self._records.put(record)


class _InOrder:
    """Takes the journal's place: it hands results to a writing thread, each once all before it have come."""

    wants_order = True

    def __init__(
        self,
        rows: range,
        carried: dict[int, Mapping[str, Any]],
        summary: Summary,
        write: Callable[["_InOrder"], object],
    ) -> None:
        self._rows, self._carried, self._summary = rows, carried, summary
        self._early: dict[int, Result] = {}
        self._ready = queue.SimpleQueue[Result | None]()
        self.count = 0
        """The results that have been handed on."""
        self._added_bytes = self._taken_bytes = 0
        self._written = _in_thread(lambda: write(self))

    def add(self, row: int, result: Result, key: bytes = b"", files: Sequence[Any] = ()) -> None:
        self._early[row] = result._replace(columns=self._carried.pop(row))
        self._added_bytes += _size(result)
        while ready := self._early.pop(self._rows.start + self.count * self._rows.step, None):
            self._ready.put(ready)
            self.count += 1
            self._summary.count(ready)
            if ready.error is not None and len(self._summary.first_errors) < ERRORS_SHOWN:
                self._summary.first_errors.append(Result(ready.id, error=ready.error))

    def keeps_up(self) -> bool:
        if self._written.done():
            self._written.result()
        unwritten = len(self._early) + self._ready.qsize()
        return unwritten < _MOST_UNWRITTEN and self._added_bytes - self._taken_bytes < _MOST_UNWRITTEN_BYTES

    def take(self, when_idle: Callable[[], None] = lambda: None) -> Iterator[Result]:
        while result := self._ready.get():
            self._taken_bytes += _size(result)
            yield result
            if self._ready.empty():
                when_idle()

    def finish(self, timeout: float | None = None) -> None:
        self._ready.put(None)
        self._written.result(timeout)


def _size(result: Result) -> int:
    """About the bytes of a result's values."""

    def size(value: Any) -> int:
        if isinstance(value, dict):
            return sum(map(size, value.values()))
        if isinstance(value, list):
            return 8 + len(value) * size(value[0]) if value else 8
        return value.nbytes if isinstance(value, np.ndarray) else len(value) if isinstance(value, str) else 32

    return size(result.output) + size(result.values)


class _Replayable(Iterable[Result]):
    """Keeps results on the disk as they pass, for a format that may have to start again."""

    def __init__(self, results: Iterator[Result], spool: IO[bytes]) -> None:
        self._results, self._spool, self._count = results, spool, 0

    def __iter__(self) -> Iterator[Result]:
        self._spool.seek(0)
        yield from (pickle.load(self._spool) for _ in range(self._count))
        for result in self._results:
            pickle.dump(result, self._spool)
            self._count += 1
            yield result
