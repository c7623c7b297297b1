"""The job folder, `OUTPUT.job/`. Its files change in an order that makes a kill harmless at any point.

journal        results as they finish. It is deleted once every query has succeeded and is in the output, from which
               a later run reads them back
manifest.json  the format's version, the settings, and the SHA-256 of each file of the input and of the models
rows           for each record of the output, its key and the version of each file that it names
report.json    how the last run ended
OUTPUT.part    the output, while it is written
lock           held while a job runs. On a file system without `flock`, `lock.HOST.*` takes its place
"""

import errno
import fcntl
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

import msgpack

from stepline.errors import PipelineError, SetupError
from stepline.formats import output_format
from stepline.job.disk import UNSUPPORTED, sync_folder, write_synced
from stepline.job.manifest import Manifest
from stepline.workers.file_versions import sha256_of


class JobFolder:
    """The files that belong to one output. Each but the journal is written as `NAME.part`, and renamed when whole."""

    def __init__(self, output: Path) -> None:
        self.output, self.format = output, output_format(output)
        self.path = output.with_name(f"{output.name}.job")
        self.journal = self.path / "journal"
        self.report = self.path / "report.json"
        self.rows = self.path / "rows"
        self._manifest = self.path / "manifest.json"

    def __reduce__(self) -> tuple[Any, ...]:
        return JobFolder, (self.output,)

    @classmethod
    def of(cls, output: Path | None, shard: tuple[int, int] | None) -> Self:
        if output is None:
            raise SetupError("there is no output file; name one with `output:` in the config, or with -o")
        if shard:
            cut = len(output.name) - len(output_format(output).ending)
            output = output.with_name(f"{output.name[:cut]}.{shard[0]}-of-{shard[1]}{output.name[cut:]}")
        return cls(output)

    def check_output(self, sources: Iterable[tuple[str, str]]) -> None:
        """Refuse an output that cannot be written, or that would replace one of `sources`, each a name and a path."""
        try:
            found = self.output.stat()
        except FileNotFoundError:
            found = None
        except OSError as error:
            raise SetupError(f"cannot write {self.output}: {error.strerror}; choose another output") from None
        if found and not stat.S_ISREG(found.st_mode):
            raise SetupError(f"the output {self.output} is not a regular file; choose another output")
        inside = os.path.realpath(self.path) + "/"
        for name, path in sources:
            is_output = found and os.path.exists(path) and os.path.samestat(found, os.stat(path))  # noqa: PTH110, PTH116
            if is_output or os.path.realpath(path).startswith(inside):
                raise SetupError(f"writing {self.output} would destroy {name} ({path}); choose another output")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out of the folder. The kernel drops the lock with the process, so it is never stale."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("a")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # The command is right, and works once there is room.
                raise
            raise SetupError(f"cannot use {self.path} for the job: {error.strerror}; choose another output") from None
        with lock, ExitStack() as stack:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise self._in_use() from None
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self._claim(stack)
            self._discard_temporaries()
            stack.callback(self._discard_temporaries)
            yield

    def load(self, overwrite: bool) -> Manifest | None:
        try:
            return Manifest.model_validate(json.loads(self._manifest.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            if overwrite:
                return None
            raise SetupError(
                f"{self._manifest} is damaged, or from a version of stepline with another format; "
                "pass --overwrite to start again"
            ) from None

    def save(self, manifest: Manifest) -> None:
        self.write(self._manifest, manifest.to_json())

    def write(self, path: Path, data: bytes) -> None:
        self.write_temporary(path, lambda file: file.write(data))
        self.put_in_place(path)

    def write_temporary(self, path: Path, write: Callable[[IO[bytes]], object]) -> str:
        """Write the temporary file that will replace `path`, and return its SHA-256."""
        try:
            return write_synced(self.temporary(path), write)
        except OSError as error:
            self.temporary(path).unlink(missing_ok=True)  # The report needs the room.
            error.filename = error.filename or str(path)
            raise

    def row_notes(self) -> Iterator[tuple[bytes, Sequence[Any]]]:
        """The key and the files of each record of the output."""
        with suppress(FileNotFoundError), self.rows.open("rb") as file:
            yield from msgpack.Unpacker(file, unicode_errors="surrogatepass")

    def tidy(self, finished: Manifest) -> None:
        """Delete the journal, which is as large as the output, unless it has more than the output can give back."""
        if not finished.needs_journal:
            self.journal.unlink(missing_ok=True)

    def discard_results(self) -> None:
        """Call this before saving a new manifest, which must never stand beside an old journal."""
        self.journal.unlink(missing_ok=True)
        self.report.unlink(missing_ok=True)
        self.rows.unlink(missing_ok=True)
        sync_folder(self.path)

    def output_digest(self) -> str | None:
        return sha256_of(str(self.output)) if self.output.exists() else None

    def publish(self, manifest: Manifest, digest: str) -> None:
        """Rename the output's temporary file, which has this SHA-256, to the output."""
        if self.output_digest() not in (None, *manifest.outputs):
            raise PipelineError(
                f"another file was put at {self.output} while the job ran; move it away and run the command again"
            )
        self.put_in_place(self.rows)
        # Noted first, so that a run after a kill knows either file as its own.
        manifest.outputs.append(digest)
        self.save(manifest)
        self.put_in_place(self.output)
        manifest.outputs = [digest]

    def replace_output(self, overwrite: bool) -> None:
        """Like `publish`, for a job that keeps no manifest. It discards what any other job has saved here."""
        if self.output.exists() and not overwrite:
            raise FileExistsError(f"another file was put at {self.output} while the job ran")
        self.discard_results()
        self._manifest.unlink(missing_ok=True)
        self.put_in_place(self.output)

    def _claim(self, until: ExitStack) -> None:
        """Lock the folder without `flock`, by a file that is named for this process.

        Each job makes its file before it looks for others, so two never both go on. A file is cleared away only if
        its process is known to be dead: on another machine, a job that shows no sign of life may be suspended.
        """
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        machine = f"lock.{os.uname().nodename}.{boot}-{Path('/proc/self/ns/pid').stat().st_ino}"
        ours = self.path / f"{machine}.{os.getpid()}"
        try:
            ours.touch(exist_ok=False)
        except FileExistsError:
            raise self._in_use(ours) from None
        until.callback(ours.unlink, missing_ok=True)
        for theirs in set(self.path.glob("lock.*.*.*")) - {ours}:
            if theirs.stem != machine or _is_running(int(theirs.suffix[1:])):
                raise self._in_use(theirs)
            theirs.unlink(missing_ok=True)

    def _in_use(self, claim: Path | None = None) -> SetupError:
        return SetupError(
            f"{self.path} is locked: another job is running with this output; wait for it, or choose another"
            + (f". If that job was killed, delete {claim}" if claim else "")
        )

    def temporary(self, path: Path) -> Path:
        return self.path / f"{path.name}.part"

    def put_in_place(self, path: Path) -> None:
        self.temporary(path).replace(path)
        sync_folder(path.parent)

    def _discard_temporaries(self) -> None:
        for path in self.path.glob("*.part"):
            path.unlink()


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
