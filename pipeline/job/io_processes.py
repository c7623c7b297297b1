"""Reads a job's input and writes its output while the queries run.

A large job does each in a process of its own, because a thread would take the GIL from the job's loop.
"""

import pickle
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.formats import InputFile, Result, result_writer
from stepline.job.folder import JobFolder, write_synced
from stepline.job.journal import Journal
from stepline.runtime import Request
from stepline.runtime.inputs import InputError, InputType
from stepline.supervisor.children import Child, die_with

# The workers get their next queries only when the job polls, so it reads for no longer than this at a time.
READ_SECONDS = 0.001
# With fewer queries to run than this, the processes would cost more to start than they save.
_LARGE = 1024
_JOURNAL_POLL_SECONDS = 0.005
_DISCONNECTED = (EOFError, OSError)
_TOO_DEEP = "input: it is nested too deeply"

QueryStream = Iterator[Request | None]
"""A request for each row that has no result. That of a malformed record has failed already.

It yields None wherever the next item may take a while, and raises if it is read past the end of the input.
"""


class IOProcesses:
    """The reader and the writer of one run. For a small job, it does their work in this process."""

    def __init__(self, config: Config, folder: JobFolder, journal: Journal, until: ExitStack) -> None:
        """The processes start now, so that they are ready by the time the models are. `until` ends them."""
        self._config, self._folder, self._journal = config, folder, journal
        self._is_large = journal.remaining >= _LARGE
        if self._is_large:
            self._reader, self._writer = (until.enter_context(closing(Child(__name__))) for _ in range(2))
            self._reader.send((_run_reader, config))
            self._writer.send((_run_writer, folder.output, folder.temporary_output))

    def start(self, input_type: InputType | None) -> QueryStream:
        """Begin reading and writing. The journal must be open for appending, so that its torn tail is gone.

        The reading process converts inputs to `input_type`, which saves the job that work.
        """
        if not self._is_large:
            return _read_queries(InputFile(self._config), self._journal)
        self._reader.send((self._journal, input_type))
        self._writer.send(self._journal)
        return _receive_queries(self._reader.connection)

    def finish_output(self) -> str:
        """Complete the output's temporary file, and return its SHA-256. The journal must have every row."""
        if self._is_large:
            self._writer.send("complete")
            with suppress(*_DISCONNECTED):  # If the writer failed, this process tries, and reports the cause.
                return self._writer.connection.recv()
        output = self._folder.output
        return self._folder.write_temporary(output, lambda file: result_writer(output)(file, self._journal))


def main(job: Connection, parent: int) -> None:
    """The start of both processes. The job's first message says which function to run."""
    die_with(parent, signal.SIGKILL)
    with suppress(*_DISCONNECTED):
        function, *arguments = job.recv()
        function(job, *arguments)


def _read_queries(source: InputFile, journal: Journal) -> QueryStream:
    for row, entry in enumerate(source.entries()):
        yield source.parse(row, entry) if journal.lacks(row) else None
    raise PipelineError(f"{source.path} was cut short while the job ran; restore it and run again")


def _receive_queries(reader: Connection) -> QueryStream:
    while True:
        try:
            batch = reader.recv() if reader.poll(READ_SECONDS) else ()
        except _DISCONNECTED:
            raise PipelineError("the process that reads the input died; the same command resumes") from None
        if isinstance(batch, Exception):
            raise batch
        for value, query_id, fields, row, error in batch:
            request = Request(value, query_id, fields, row=row)
            yield request if error is None else request.fail(error, refused=True)
        yield None


def _run_reader(job: Connection, config: Config) -> None:
    """Send the job its queries in batches, and then the error that ended the input."""
    source = InputFile(config)
    journal, input_type = job.recv()
    batch, due = [], 0.0
    try:
        for request in filter(None, _read_queries(source, journal)):
            if input_type and request.error is None:
                with suppress(InputError):  # The runtime refuses it, in the stage's name.
                    request.input = input_type.convert(request.input)
            batch.append((request.input, request.id, request.fields, request.row, request.error))
            if time.monotonic() > due:
                _send_batch(job, batch)
                batch, due = [], time.monotonic() + READ_SECONDS
    except (SetupError, PipelineError) as failure:  # The job raises it only if it needs more queries.
        _send_batch(job, batch)
        job.send(failure)


def _send_batch(job: Connection, batch: list[Any]) -> None:
    """A record that is nested too deeply to pickle fails alone."""
    try:
        job.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    except RecursionError:
        if len(batch) == 1:
            _, query_id, _, row, _ = batch[0]
            batch = [(None, row if isinstance(query_id, list | dict) else query_id, {}, row, _TOO_DEEP)]
        for record in batch:
            _send_batch(job, [record])


def _run_writer(job: Connection, output: Path, temporary: Path) -> None:
    """Write each result as soon as it is in the journal, so that little is left to write after the last query."""
    write = result_writer(output)
    results = _JournalFollower(job.recv(), job)
    try:
        digest = write_synced(temporary, lambda file: write(file, results))
    except OSError:
        temporary.unlink(missing_ok=True)  # The disk may be full, and the journal needs the room more.
    else:
        job.recv()  # Exiting with the job's last message unread would reset the connection.
        job.send(digest)


@dataclass
class _JournalFollower:
    """Iterates over every row's result in order, and waits for those that the job has not saved yet."""

    journal: Journal
    job: Connection

    def __iter__(self) -> Iterator[Result]:
        return self.journal.read(map(self._wait_for, self.journal.rows))

    def _wait_for(self, row: int) -> int:
        while self.journal.lacks(row):
            is_complete = self.job.poll(_JOURNAL_POLL_SECONDS)
            self.journal.load()
            if is_complete and self.journal.lacks(row):
                raise OSError("the journal is damaged")
        return row
