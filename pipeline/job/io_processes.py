"""Reading a job's input and writing its output while the queries run.

A large job does each in a subprocess, because a thread would take the GIL from the job's loop.
"""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, Self

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.formats import InputFile, Result, result_writer
from stepline.job.folder import JobFolder, write_synced
from stepline.job.journal import Journal
from stepline.runtime import Request
from stepline.runtime.inputs import InputError, InputType
from stepline.signals import STOP_SIGNALS
from stepline.supervisor.children import die_with

# The workers get their next queries only when the job polls, so it reads for no longer than this at a time.
READ_SECONDS = 0.001
# With fewer queries to run than this, the processes would cost more to start than they save.
_LARGE = 1024
_PIPE_BYTES = 1 << 20
_JOURNAL_POLL_SECONDS = 0.005
_DISCONNECTED = (EOFError, OSError)

QueryStream = Iterator[Request | None]
"""A request for each row that has no result. That of a malformed record has failed already.

It yields None wherever the next item may take a while, and raises if it is read past the end of the input.
"""


class IOProcesses(ExitStack):
    """The reader and the writer of one run. For a small job, it does their work in this process.

    The processes start on entry, so that they are ready by the time the models are.
    """

    def __init__(self, config: Config, folder: JobFolder, journal: Journal) -> None:
        super().__init__()
        self._config, self._folder, self._journal = config, folder, journal
        self._reader: Channel | None = None
        self._writer: Channel | None = None

    def __enter__(self) -> Self:
        if self._journal.remaining >= _LARGE:
            folder = self._folder
            self._reader = self.enter_context(run_in_subprocess(_reader_main, self._config))
            self._writer = self.enter_context(run_in_subprocess(_writer_main, folder.output, folder.temporary_output))
        return self

    def start(self, input_type: InputType | None) -> QueryStream:
        """Begin reading and writing. The journal must be open for appending, so that its torn tail is gone.

        The reading process converts inputs to `input_type`, which saves the job that work.
        """
        if not (self._reader and self._writer):
            return _read_queries(InputFile(self._config), self._journal)
        self._reader.send((self._journal, input_type))
        self._writer.send(self._journal)
        return _receive_queries(self._reader)

    def finish_output(self) -> str:
        """Complete the output's temporary file, and return its SHA-256. The journal must have every row."""
        if self._writer:
            self._writer.send("complete")
            with suppress(*_DISCONNECTED):  # If the writer failed, this process tries, and reports the cause.
                return self._writer.incoming.recv()
        output = self._folder.output
        return self._folder.write_temporary(output, lambda file: result_writer(output)(file, self._journal))


class Channel(NamedTuple):
    """One process's ends of a pair of pipes. Once the other process is dead, `incoming` raises EOFError or OSError."""

    incoming: Connection
    outgoing: Connection

    def send(self, message: Any) -> None:
        with suppress(BrokenPipeError):
            self.outgoing.send(message)


@contextmanager
def run_in_subprocess(function: Callable[..., None], *arguments: Any) -> Iterator[Channel]:
    """Call `function(channel, *arguments)` in a new process, which ends with the block or with this process."""
    (their_in, our_out), (our_in, their_out) = Pipe(duplex=False), Pipe(duplex=False)
    with our_in, our_out:
        with their_in, their_out:
            with suppress(PermissionError):  # The user's pipes have reached their quota.
                fcntl.fcntl(our_in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            fds = their_in.fileno(), their_out.fileno()
            code = f"from {__name__} import _subprocess_main as main; main{(*fds, os.getpid())}"
            # Slurm signals every process of a job. The child inherits this mask, so stopping is left to this one.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code], stdin=subprocess.DEVNULL, pass_fds=fds, start_new_session=True
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            channel = Channel(our_in, our_out)
            channel.send((function, arguments))
            yield channel
        finally:
            process.kill()
            process.wait()


def _subprocess_main(incoming: int, outgoing: int, parent: int) -> None:
    die_with(parent, signal.SIGKILL)
    channel = Channel(Connection(incoming, writable=False), Connection(outgoing, readable=False))
    with suppress(*_DISCONNECTED):
        function, arguments = channel.incoming.recv()
        function(channel, *arguments)


def _read_queries(source: InputFile, journal: Journal) -> QueryStream:
    for row, entry in enumerate(source.entries()):
        yield source.parse(row, entry) if journal.lacks(row) else None
    raise PipelineError(f"{source.path} was cut short while the job ran; restore it and run again")


def _receive_queries(channel: Channel) -> QueryStream:
    while True:
        if not channel.incoming.poll(READ_SECONDS):
            yield None
            continue
        try:
            batch = channel.incoming.recv()
        except _DISCONNECTED:
            raise PipelineError("the process that reads the input died; the same command resumes") from None
        if isinstance(batch, Exception):
            raise batch
        for value, query_id, fields, row, error in batch:
            request = Request(value, query_id, fields, row=row)
            yield request if error is None else request.fail(error, refused=True)


def _reader_main(channel: Channel, config: Config) -> None:
    """The reading process. Once the models have loaded, it is sent the journal and the type to convert inputs to."""
    source = InputFile(config)
    journal, input_type = channel.incoming.recv()
    batch, due = [], 0.0
    try:
        for request in filter(None, _read_queries(source, journal)):
            if input_type and request.error is None:
                with suppress(InputError):  # The runtime refuses it, in the stage's name.
                    request.input = input_type.convert(request.input)
            batch.append((request.input, request.id, request.fields, request.row, request.error))
            if time.monotonic() > due:
                _send_batch(channel, batch)
                batch, due = [], time.monotonic() + READ_SECONDS
    except (SetupError, PipelineError) as failure:  # The job raises it only if it needs more queries.
        _send_batch(channel, batch)
        channel.send(failure)


def _send_batch(channel: Channel, batch: list[Any]) -> None:
    try:
        channel.outgoing.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    except RecursionError:
        for record in batch if len(batch) > 1 else [_too_deep(*batch[0])]:
            _send_batch(channel, [record])


def _too_deep(value: object, query_id: object, fields: object, row: object, error: object) -> tuple[object, ...]:
    return None, row if isinstance(query_id, list | dict) else query_id, {}, row, "input: it is nested too deeply"


def _writer_main(channel: Channel, output: Path, temporary: Path) -> None:
    """The writing process. It follows the journal, so that little is left to write after the last query."""
    write = result_writer(output)
    results = _JournalFollower(channel.incoming.recv(), channel)
    try:
        channel.send(write_synced(temporary, lambda file: write(file, results)))
    except OSError:
        temporary.unlink(missing_ok=True)  # The disk may be full, and the journal needs the room more.


class _JournalFollower:
    """Iterates over every row's result in order, yielding each as soon as the job has journalled it."""

    def __init__(self, journal: Journal, channel: Channel) -> None:
        self._journal, self._channel = journal, channel

    def __iter__(self) -> Iterator[Result]:
        return self._journal.read(map(self._wait_for, self._journal.rows))

    def _wait_for(self, row: int) -> int:
        while self._journal.lacks(row):
            is_complete = self._channel.incoming.poll(_JOURNAL_POLL_SECONDS)
            self._journal.load()
            if is_complete and self._journal.lacks(row):
                raise OSError("the journal is damaged")
        return row
