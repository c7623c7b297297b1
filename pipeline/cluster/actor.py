"""The Ray actor: one whole pipeline, on its node."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stepline.config import Config
from stepline.errors import PipelineError, SetupError, WrongResultsError
from stepline.runtime import Report, Request, Runtime
from stepline.runtime.model_files import Changes, ModelFiles, describe
from stepline.runtime.thread import RuntimeThread
from stepline.supervisor.placement import CORES_VARIABLE
from stepline.workers.file_versions import FileEvent

_REPLY_SECONDS = 0.02
SAME_FILES_ADVICE = "every node needs the job's folder at the same path, with the files that the job began with"


class ActorReply(NamedTuple):
    """What each call to the actor returns."""

    results: bytes
    """A pickled list of (number, files, output, values, truncated, error). Ray would store each small array apart."""
    most_running: int
    """How many queries this pipeline runs at once."""
    report: Report
    notes: list[str]
    file_events: list[FileEvent]
    """What the models have read since the last reply, for the job to compare with the other nodes."""
    failure: str | None = None
    """Why the pipeline cannot go on."""
    has_wrong_results: bool = False


class _NodeFiles(ModelFiles):
    """The models' files on one node. It keeps the workers' reports, with their hashes, to pass them on to the job."""

    def __init__(self, job_files: ModelFiles) -> None:
        # Installed packages and the Hub's cache may lie elsewhere here. Loading reports those that are missing.
        expected = {
            name: version
            for name, version in job_files.files.items()
            if not Path(name).is_absolute() or Path(name).exists()
        }
        super().__init__(job_files.folder, expected, written=job_files.written)
        self.unsent: deque[FileEvent] = deque()

    def apply(self, events: Iterable[FileEvent]) -> Changes:
        changes = super().apply(events := list(events))
        for event in events:
            if not event.stamp:
                self.unsent.append(event)
            elif version := self.files.get(self.name(event.path)):
                version.hash(event.path)
                self.unsent.append(event._replace(stamp=None, sha256=version.sha256 or "unknown"))
        return changes


class PipelineActor:
    """Runs one pipeline, which keeps working between calls. `close` may be called during any other call."""

    def __init__(self, config: Config, cores: int, job_files: ModelFiles) -> None:
        os.environ[CORES_VARIABLE] = str(cores)
        self._files = _NodeFiles(job_files)
        self._notes: deque[str] = deque()
        self._runtime = Runtime(config, self._notes.append, job_files=self._files)
        self._thread: RuntimeThread | None = None
        self._starting = threading.Lock()
        self._finished: deque[Request] = deque()
        self._reply_is_due = threading.Event()

    def start(self, samples: list[bytes]) -> ActorReply:
        with self._starting:
            try:
                self._check_files()
                self._runtime.start([pickle.loads(sample) for sample in samples])
            except (SetupError, PipelineError) as error:
                return self._reply(error)
            self._thread = RuntimeThread(self._runtime)
        return self._reply()

    def exchange(self, queries: list[tuple[int, bytes]]) -> ActorReply:
        """Take more queries, and give back those that have finished by a moment later."""
        thread = self._thread
        if thread is None:
            raise RuntimeError("the pipeline has not started")
        with suppress(PipelineError):  # The reply reports it.
            for number, data in queries:
                value, query_id, fields, shares_id = pickle.loads(data)
                (request := Request(value, query_id, fields, self, row=number)).shares_id = shares_id
                thread.submit(request)
        self._reply_is_due.wait(_REPLY_SECONDS)
        self._reply_is_due.clear()
        return self._reply(thread.stopped.result() if thread.stopped.done() else None)

    def report(self) -> Report:
        return self._thread.report() if self._thread else self._runtime.report(exact=False)

    def close(self) -> None:
        self._runtime.interrupt()
        with self._starting:
            (self._thread or self._runtime).close()

    def deliver(self, events: Sequence[Any]) -> None:
        self._finished += events
        if 4 * len(self._finished) >= self._runtime.scheduler.most_running:
            self._reply_is_due.set()

    def fail(self, error: Exception) -> None:
        self._reply_is_due.set()

    def _reply(self, failure: Exception | None = None) -> ActorReply:
        results = [
            (each.row, each.files, each.output, each.values, each.truncated, each.error)
            for each in _take_all(self._finished)
        ]
        return ActorReply(
            results=pickle.dumps(results),
            most_running=self._runtime.scheduler.most_running,
            report=self._runtime.report(exact=False),
            notes=_take_all(self._notes),
            file_events=_take_all(self._files.unsent),
            failure=None if failure is None else str(failure),
            has_wrong_results=isinstance(failure, WrongResultsError),
        )

    def _check_files(self) -> None:
        """Refuse a node with a stale copy of the job's folder, before it loads anything."""
        if not Path(self._files.folder).is_dir():
            raise SetupError(f"{self._files.folder} is missing; {SAME_FILES_ADVICE}")
        if changes := self._files.changes():
            raise SetupError(f"{describe(changes.values())}; {SAME_FILES_ADVICE}")


def _take_all(items: deque[Any]) -> list[Any]:
    """Empty a queue that another thread may be adding to."""
    return [items.popleft() for _ in range(len(items))]
