"""`OUTPUT.job/`: the lock, the manifest, and the order of steps that makes a kill harmless at any point."""

import fcntl
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import BaseModel, ValidationError

from stepline.errors import PipelineError, SetupError
from stepline.job.fingerprint import FileMark, Fingerprint

_MAX_UNSYNCED = 256 << 20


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
        self._manifest = self.path / "manifest.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with the process, so none is ever stale."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("a")
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise SetupError(f"cannot use {self.path} for the job: {error.strerror}; choose another output") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(
                    f"{self.path} is locked: another job is running with this output; wait for it, or choose another"
                ) from None
            for draft in self.path.glob("*.part"):
                draft.unlink()
            yield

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
        with self._drafting(path, lambda file: file.write(data)):
            pass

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

    def publish(self, manifest: Manifest, write: Callable[[IO[bytes]], object]) -> None:
        """Put the whole output in place."""
        with self._drafting(self.output, write) as draft:
            digest = FileMark.of(draft).sha256
            if self.output_digest() not in (None, *manifest.outputs):
                raise PipelineError(
                    f"another file was put at {self.output} while the job ran; move it away and run the command again"
                )
            # Noted first, so that a run after a kill knows either file as its own.
            manifest.outputs.append(digest)
            self.save(manifest)
        manifest.outputs = [digest]

    @contextmanager
    def _drafting(self, path: Path, write: Callable[[IO[bytes]], object]) -> Iterator[Path]:
        """Gives the draft, complete and on the disk. It takes the place of `path` when the block ends well."""
        draft = self.path / f"{path.name}.part"
        try:
            with io.BufferedWriter(_SyncingFile(draft, "w"), 1 << 20) as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            yield draft
            draft.replace(path)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(path.parent)


class _SyncingFile(io.FileIO):
    """Syncs as it goes: a signal cannot cut a sync short, and one at the end of a large file takes minutes."""

    _unsynced = 0

    def write(self, data: Any) -> int:
        if self._unsynced > _MAX_UNSYNCED:
            os.fdatasync(self.fileno())
            self._unsynced = 0
        self._unsynced += len(data)
        return super().write(data)


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
