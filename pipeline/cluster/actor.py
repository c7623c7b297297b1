"""The Ray actor: one whole pipeline, on its node."""

import os
import pickle
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.job.dependencies import model_files
from stepline.job.manifest import FileMark
from stepline.runtime import Finished, Progress, Query, Report, Runtime
from stepline.runtime.driver import Driver
from stepline.supervisor.placement import CORES_VARIABLE

_REPLY_SECONDS = 0.02


class ActorReply(NamedTuple):
    """What each call to the actor returns."""

    results: bytes
    """A pickled list of (number, output, truncated, error). Ray would store each small array apart."""
    seats: int
    """How many queries this pipeline runs at once."""
    encodes: bool
    report: Report
    notes: list[str]
    failure: str | None = None
    """Why the pipeline cannot go on."""


def digests(config: Config) -> dict[str, str]:
    return {name: FileMark.of(path).sha256 for name, path in model_files(config).items()}


class PipelineActor:
    """Runs one pipeline, which keeps working between calls. `close` may be called during any other call."""

    def __init__(self, config: Config, cores: int) -> None:
        os.environ[CORES_VARIABLE] = str(cores)
        self._config = config
        self._notes: deque[str] = deque()
        self._runtime = Runtime(config, self._notes.append)
        self._driver: Driver | None = None
        self._starting = threading.Lock()
        self._finished: deque[Finished] = deque()
        self._numbers: dict[Query, int] = {}
        self._reply_is_due = threading.Event()

    def start(self, samples: list[bytes], expected: dict[str, str]) -> ActorReply:
        with self._starting:
            try:
                self._check_files(expected)
                self._runtime.start([pickle.loads(sample) for sample in samples])
            except SetupError as error:
                return self._reply(str(error))
            self._driver = Driver(self._runtime)
        return self._reply()

    def exchange(self, queries: list[tuple[int, bytes]]) -> ActorReply:
        """Take more queries, and give back those that have finished by a moment later."""
        driver = self._driver
        if driver is None:
            raise RuntimeError("the pipeline has not started")
        with suppress(PipelineError):  # The reply reports it.
            for number, data in queries:
                value, query_id, fields = pickle.loads(data)
                self._numbers[query := Query(value, query_id, fields, tag=self)] = number
                driver.submit(query)
        self._reply_is_due.wait(_REPLY_SECONDS)
        self._reply_is_due.clear()
        return self._reply(str(driver.stopped.result()) if driver.stopped.done() else None)

    def report(self) -> Report:
        return self._driver.report() if self._driver else self._runtime.report(exact=False)

    def close(self) -> None:
        self._runtime.interrupt()
        with self._starting:
            (self._driver or self._runtime).close()

    def hear(self, event: Finished | Progress) -> None:
        if isinstance(event, Finished):
            self._finished.append(event)
            if 4 * len(self._finished) >= self._runtime.seats:
                self._reply_is_due.set()

    def abandon(self, error: PipelineError) -> None:
        self._reply_is_due.set()

    def _reply(self, failure: str | None = None) -> ActorReply:
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        results = [(self._numbers.pop(each.query), each.output, each.truncated, each.error) for each in finished]
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        runtime = self._runtime
        return ActorReply(
            pickle.dumps(results), runtime.seats, runtime.encodes, runtime.report(exact=False), notes, failure
        )

    def _check_files(self, expected: dict[str, str]) -> None:
        """A stale copy would give other results, and nothing else would show it."""
        advice = "every node needs the job's folder at the same path, with the same files"
        if not self._config.folder.is_dir():
            raise SetupError(f"{self._config.folder} is missing; {advice}")
        found = digests(self._config)
        for name, digest in expected.items():
            # Installed packages and the hub's cache may lie elsewhere here. Loading reports those that are missing.
            if found.get(name, digest if Path(name).is_absolute() else None) != digest:
                raise SetupError(f"{name} {'differs' if name in found else 'is missing'}; {advice}")
