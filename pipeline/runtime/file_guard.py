"""Stops a pipeline whose workers have read different versions of one of the models' files."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stepline.config import Config
from stepline.errors import Interrupted, PipelineError
from stepline.ipc.control import ReturnRecordFiles
from stepline.ipc.link import Address
from stepline.runtime.model_files import Changes, ModelFiles, describe
from stepline.supervisor.workers import WorkerGroup

# A model may read another file for each query. Only a job must remember them all.
_MAX_FILES_WITHOUT_JOB = 20_000


class FilesChanged(PipelineError):
    """A model has read another version of a file than the one that earlier results came from."""

    def __init__(self, changes: Changes) -> None:
        super().__init__(
            f"{describe(changes.values())} since the models first began to load, so results would come from two "
            "versions. Start again, with a copy that nothing else writes to"
        )
        self.changes = list(changes.values())


class FileGuard:
    """Raises `FilesChanged` if a runtime's workers, or their replacements, read different versions of a file.

    Files are hashed in a thread, so that start-up need not wait. The hash tells a touched file from a changed one.
    """

    def __init__(self, config: Config, job_files: ModelFiles | None, check_interrupt: Callable[[], None]) -> None:
        """`job_files` is kept up to date, and is fully hashed whenever a check returns."""
        self._config, self._check_interrupt, self._is_for_job = config, check_interrupt, job_files is not None
        self._files = job_files or ModelFiles(os.path.realpath(config.folder))
        self._workers: WorkerGroup | None = None
        self._hasher = threading.Thread()
        self._has_reloaded = self._closed = False

    def start(self) -> None:
        """Call before the first workers load."""
        self._began_ns = time.time_ns()
        if not self._is_for_job:
            self._files.add_named(self._config)
        self._hash(wait=False)

    def check_load(self, workers: WorkerGroup, encoders: list[Address]) -> bool:
        """Call once the workers have loaded. Returns False if they must load again."""
        files = self._files
        self.check(workers)
        if workers is self._workers:
            return True
        changes = files.changes(("model", "args", "load"))
        if changes and (files.first_load or not all(map(files.is_only_in_args, changes))):
            raise FilesChanged(changes)
        # Native code of the model may have written to a path in `args`. If a second load does too, it is the model's.
        files.forget(changes)
        if changes and not self._has_reloaded:
            self._has_reloaded = True
            files.add_named(self._config)
            return False
        self._workers, files.first_load = workers, files.first_load or (self._began_ns, time.time_ns())
        for encoder in encoders if self._is_for_job else ():
            workers.send(encoder, ReturnRecordFiles())
        self._hash(wait=self._is_for_job)
        return True

    def check(self, workers: WorkerGroup) -> None:
        """Call before using any message from the workers."""
        if not workers.file_events:
            return
        events, workers.file_events = workers.file_events, []
        if not self._is_for_job:
            # A server's model may reload a file on purpose. Only a job has one output that must not mix them.
            has_room = len(self._files.files) + len(self._files.listings) < _MAX_FILES_WITHOUT_JOB
            events = [e for e in events if e.while_loading or (has_room and e.kind not in ("reread", "list"))]
        if changes := self._files.apply(events):
            raise FilesChanged(changes)
        if any(event.kind == "read" for event in events):
            self._hash(wait=self._is_for_job)

    def close(self) -> None:
        self._closed = True

    def _hash(self, wait: bool) -> None:
        if wait:
            self._hasher.join()
            self._files.hash_all(self._check_interrupt)
        elif not self._hasher.is_alive():
            self._hasher = threading.Thread(target=self._hash_until_closed, name="stepline-hash", daemon=True)
            self._hasher.start()

    def _hash_until_closed(self) -> None:
        def check_open() -> None:
            self._check_interrupt()
            if self._closed:
                raise Interrupted

        with suppress(Interrupted):
            self._files.hash_all(check_open)
