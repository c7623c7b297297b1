"""Reads a job's input and writes its output while the queries run.

A large job does each in a process of its own, because a thread would take the GIL from the job's loop. Each
freezes the objects of its libraries, which a full garbage collection would otherwise walk for a tenth of a second.
"""

import gc
import io
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import IO, Any, TypeVar

import msgpack
import numpy as np

from stepline.errors import PipelineError, SetupError
from stepline.formats import InputFiles, Record, Result
from stepline.formats.inputs import RUN_AGAIN
from stepline.job.disk import sync
from stepline.job.folder import JobFolder
from stepline.job.journal import Journal
from stepline.job.keys import KeyedInput
from stepline.runtime.inputs import InputError, InputType
from stepline.supervisor.children import Child, die_with

T = TypeVar("T")

# The workers get their next queries only when the job polls, so it reads for no longer than this at a time.
READ_SECONDS = 0.001
# With fewer queries to run than this, the processes would cost more to start than they save.
_LARGE = 1024
_AHEAD_RECORDS, _AHEAD_SECONDS = 4096, 0.2
_JOURNAL_POLL_SECONDS = 0.005
_DISCONNECTED = (EOFError, OSError)
_TOO_DEEP = "input: it is nested too deeply"

QueryStream = Iterator[Record | None]
"""A request for each row that has no result. That of a malformed record has failed already.

It yields None wherever the next item may take a while, and that of a file raises if it is read past its end.
"""


class IOProcesses:
    """The reader and the writer of one run. For a small job, it does their work in this process."""

    def __init__(self, source: InputFiles, folder: JobFolder, journal: Journal, until: ExitStack) -> None:
        """The processes start now, so that they are ready by the time the models are. `until` ends them."""
        self._source, self._folder, self._journal = source, folder, journal
        self._is_large = journal.remaining >= _LARGE
        if self._is_large:
            self._reader, self._writer = (until.enter_context(closing(Child(__name__))) for _ in range(2))
            self._reader.send((_run_reader, source, journal))
            self._writer.send((_run_writer, source, folder))

    def start(self, input_type: InputType | None) -> QueryStream:
        """Begin reading and writing. The journal must be open for appending, so that its torn tail is gone.

        The reading process converts inputs to `input_type`, which saves the job that work.
        """
        if not self._is_large:
            return _read_queries(self._source, self._journal)
        self._reader.send(input_type)
        self._writer.send(self._journal)
        return _receive_queries(self._reader.connection, input_type)

    def finish_output(self) -> str:
        """Complete the output's temporary file, and return its SHA-256. The journal must have every row."""
        if self._is_large:
            self._writer.send("complete")
            with suppress(*_DISCONNECTED):  # If the writer failed, this process tries, and reports the cause.
                return self._writer.connection.recv()
        return _write_output(self._source, self._folder, self._journal, lambda row: row)


def main(job: Connection, parent: int) -> None:
    """The start of both processes. The job's first message says which function to run."""
    die_with(parent, signal.SIGKILL)
    with suppress(*_DISCONNECTED):
        function, *arguments = job.recv()
        function(job, *arguments)


def _read_queries(source: InputFiles, journal: Journal) -> QueryStream:
    parse = KeyedInput(source).parse
    for row, entry in enumerate(source.entries()):
        yield parse(row, entry) if journal.lacks(row) else None
    raise PipelineError(f"{source} changed while the job ran; {RUN_AGAIN}")


def _receive_queries(reader: Connection, input_type: InputType | None) -> QueryStream:
    step = np.dtype(input_type.layout.element) if input_type else None
    while True:
        try:
            batch = reader.recv() if reader.poll(READ_SECONDS) else ()
        except _DISCONNECTED:
            raise PipelineError("the process that reads the input died; the same command resumes") from None
        if isinstance(batch, Exception):
            raise batch
        for value, is_converted, query_id, fields, row, key, error in batch:
            record = Record(np.frombuffer(value, step) if is_converted else value, query_id, fields, None, row)
            record.key = key
            if error is not None:
                record.fail(error, refused=True)
            yield record
        yield None


def _run_reader(job: Connection, source: InputFiles, journal: Journal) -> None:
    """Send the job its queries in batches, and then the error that ended the input."""
    queries = _then_failure(filter(None, _read_queries(source, journal)))
    queries = chain(_read_ahead(queries), queries)
    gc.freeze()
    input_type, batch, due = job.recv(), list[Any](), 0.0
    for request in queries:
        if isinstance(request, Exception):  # The job raises it only if it needs more queries.
            _send_batch(job, batch)
            job.send(request)
            return
        value, is_converted = request.input, False
        try:
            if input_type and request.error is None:  # Bytes are pickled many times faster than an array.
                value, is_converted = input_type.convert(value).tobytes(), True
        except InputError:  # The runtime refuses it, in the stage's name.
            pass
        batch.append((value, is_converted, request.id, request.fields, request.row, request.key, request.error))
        if time.monotonic() > due:
            _send_batch(job, batch)
            batch, due = [], time.monotonic() + READ_SECONDS


def _then_failure(records: Iterator[Record]) -> Iterator[Record | Exception]:
    try:
        yield from records
    except (SetupError, PipelineError) as failure:
        yield failure


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The first ones, read while the models load, so that the first batches are full. The time bounds their size."""
    first, until = list(islice(items, 1)), time.monotonic() + _AHEAD_SECONDS
    for item in islice(items, _AHEAD_RECORDS):
        first.append(item)
        if time.monotonic() > until:
            break
    return iter(first)


def _send_batch(job: Connection, batch: list[Any]) -> None:
    """A record that is nested too deeply to pickle fails alone."""
    try:
        job.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    except RecursionError:
        if len(batch) == 1:
            _, _, query_id, _, row, key, _ = batch[0]
            batch = [(None, False, row if isinstance(query_id, list | dict) else query_id, {}, row, key, _TOO_DEEP)]
        for record in batch:
            _send_batch(job, [record])


def _run_writer(job: Connection, source: InputFiles, folder: JobFolder) -> None:
    """Write each result as soon as it is in the journal, so that little is left to write after the last query."""
    folder.format.write(io.BytesIO(), [Result(0, 0)])  # On its first use, pyarrow imports pandas if that is there.
    gc.freeze()
    journal = job.recv()
    try:
        digest = _write_output(source, folder, journal, partial(_wait_for_row, job, journal))
    except (OSError, SetupError, PipelineError):
        folder.temporary(folder.output).unlink(missing_ok=True)  # The journal needs the room more.
    else:
        job.recv()  # Exiting with the job's last message unread would reset the connection.
        job.send(digest)


def _wait_for_row(job: Connection, journal: Journal, row: int) -> int:
    while journal.lacks(row):
        is_complete = job.poll(_JOURNAL_POLL_SECONDS)
        journal.load(checked=False)
        if is_complete and journal.lacks(row):
            raise OSError("the journal is damaged")
    return row


def _write_output(source: InputFiles, folder: JobFolder, journal: Journal, wait_for: Callable[[int], int]) -> str:
    """Write the temporary files of the output and of its rows' notes, and return the output's SHA-256."""
    with folder.temporary(folder.rows).open("wb") as notes:
        results = _Results(source, journal, wait_for, notes)
        digest = folder.write_temporary(folder.output, lambda file: folder.format.write(file, results))
        notes.flush()
        sync(os.fsync, notes.fileno())
    return digest


@dataclass
class _Results:
    """Iterates over every row's result in order, with its carried columns, and writes each one's key and files.

    The columns come straight from the input, so they never pass through the job's loop, the workers or the journal.
    """

    source: InputFiles
    journal: Journal
    wait_for: Callable[[int], int]
    notes: IO[bytes]

    def __iter__(self) -> Iterator[Result]:
        self.notes.truncate(self.notes.seek(0))
        pack, rows = msgpack.Packer(unicode_errors="surrogatepass").pack, self.journal.rows
        # If the input has been cut short, the job finds that out before it publishes.
        carried = self.source.carried(rows) if self.source.columns.carries else iter(())
        for result, key, files in self.journal.saved(map(self.wait_for, rows), carried):
            self.notes.write(pack((key, files)))
            yield result
