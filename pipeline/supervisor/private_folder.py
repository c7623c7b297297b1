"""The folder of a pipeline's sockets. Only its owner may enter it, which is what keeps them private."""

import fcntl
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from stepline.errors import SetupError

_PREFIX, _LOCK = "stepline-", "keeper.lock"  # Version 0.3 locks the same name, and may share the TMPDIR.
# A socket's path ends at 107 bytes, of which the names inside the folder need up to this many.
_LONGEST_NAME = 32


def make() -> Path:
    """A new folder in TMPDIR, or in /tmp if TMPDIR cannot hold its sockets."""
    problems = []
    for parent in dict.fromkeys([tempfile.gettempdir(), "/tmp"]):
        try:
            return _make_in(Path(parent))
        except (OSError, UnicodeError) as error:
            problems.append(f"{parent} ({error})")
    places = " or ".join(problems)
    raise SetupError(f"the workers' sockets cannot be made in {places}; set TMPDIR to a short path on a local disk")


def _make_in(parent: Path) -> Path:
    _remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(str(path := folder / ("x" * _LONGEST_NAME)).encode())  # ZeroMQ takes paths in UTF-8 only.
        path.unlink()
    except BaseException:
        shutil.rmtree(folder)
        raise
    _lock(folder)
    return folder


def _lock(folder: Path) -> None:
    """Mark the folder as in use, for as long as this process or one forked from it lives."""
    # The file gets its name only once it is locked, or another fork server could take the folder for abandoned.
    descriptor, unnamed = tempfile.mkstemp(dir=folder)
    with suppress(OSError):  # Without locks the file is never renamed, so other fork servers leave the folder alone.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        Path(unnamed).rename(folder / _host_lock())


def _host_lock() -> str:
    # Hosts may share a TMPDIR and not its locks.
    return f"{os.uname().nodename}.{_LOCK}"


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders whose fork server was killed, as Ray and container runtimes do to a whole process tree."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / _host_lock()).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
