"""`OUTPUT.job/`: the lock, the manifest, and the order of steps that makes a kill harmless at any point."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

from pydantic import BaseModel, ValidationError

from stepline.errors import PipelineError, SetupError
from stepline.job.draft import write_draft
from stepline.job.fingerprint import FileMark, Fingerprint


class Manifest(BaseModel):
    format: Literal[1] = 1
    """Of this file and of the journal."""
    fingerprint: Fingerprint
    outputs: list[str] = []
    """The SHA-256 of each file at the output's path that this job wrote, or was allowed to replace."""
    overwriting: bool = False
    """Begun by `--overwrite`, and not yet finished."""
    finished: bool = False
    succeeded: int = 0
    failed: int = 0


class JobFolder:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = output.with_name(f"{output.name}.job")
        self.journal = self.path / "journal"
        self.report = self.path / "report.json"
        self.draft = self._draft_of(output)
        self._manifest = self.path / "manifest.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with the process, so none is ever stale."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("a")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # The command is right, and works once there is room.
                raise
            raise SetupError(f"cannot use {self.path} for the job: {error.strerror}; choose another output") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(
                    f"{self.path} is locked: another job is running with this output; wait for it, or choose another"
                ) from None
            self._discard_drafts()
            try:
                yield
            finally:
                self._discard_drafts()

    def load(self, overwrite: bool) -> Manifest | None:
        try:
            return Manifest.model_validate_json(self._manifest.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            if overwrite:
                return None
            raise SetupError(
                f"{self._manifest} is damaged, or from a version of stepline with another format; "
                "pass --overwrite to start again"
            ) from None

    def save(self, manifest: Manifest) -> None:
        self.write(self._manifest, manifest.model_dump_json(indent=2).encode())

    def write(self, path: Path, data: bytes) -> None:
        self.draft_for(path, lambda file: file.write(data))
        self._put_in_place(path)

    def draft_for(self, path: Path, write: Callable[[IO[bytes]], object]) -> str:
        """Returns the draft's SHA-256."""
        try:
            return write_draft(self._draft_of(path), write)
        except OSError as error:
            self._draft_of(path).unlink(missing_ok=True)  # The report needs the room.
            error.filename = error.filename or str(path)
            raise

    def tidy(self, finished: Manifest) -> None:
        if not finished.failed:  # Only --retry-failed reads the journal again, and it is as large as the output.
            self.journal.unlink(missing_ok=True)

    def discard_results(self) -> None:
        """Comes before a new manifest is saved, which must never stand beside an old journal."""
        self.journal.unlink(missing_ok=True)
        self.report.unlink(missing_ok=True)
        _sync_folder(self.path)

    def output_digest(self) -> str | None:
        return FileMark.of(self.output).sha256 if self.output.exists() else None

    def publish(self, manifest: Manifest, digest: str) -> None:
        """Put the output's draft, which has this SHA-256, in place."""
        if self.output_digest() not in (None, *manifest.outputs):
            raise PipelineError(
                f"another file was put at {self.output} while the job ran; move it away and run the command again"
            )
        # Noted first, so that a run after a kill knows either file as its own.
        manifest.outputs.append(digest)
        self.save(manifest)
        self._put_in_place(self.output)
        manifest.outputs = [digest]

    def _draft_of(self, path: Path) -> Path:
        return self.path / f"{path.name}.part"

    def _put_in_place(self, path: Path) -> None:
        self._draft_of(path).replace(path)
        _sync_folder(path.parent)

    def _discard_drafts(self) -> None:
        for draft in self.path.glob("*.part"):
            draft.unlink()


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
