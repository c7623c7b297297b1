"""The folder of a pipeline's sockets. Only its owner may enter it, which is what keeps them private."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX, _LOCK = "stepline-", "keeper.lock"
# A socket's path ends at 107 bytes, and the names inside the folder need the rest.
_LONGEST_TMPDIR = 56


def make() -> Path:
    """It is locked for as long as this process, or one forked from it, lives."""
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TMPDIR else "/tmp")
    _remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    # It gets its name only once it is locked, or another keeper could take the folder for abandoned.
    descriptor, unnamed = tempfile.mkstemp(dir=folder)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    Path(unnamed).rename(folder / _host_lock())
    return folder


def _host_lock() -> str:
    # Hosts may share a TMPDIR and not its locks.
    return f"{os.uname().nodename}.{_LOCK}"


def _remove_abandoned(parent: Path) -> None:
    """A kill of the whole process tree, as Ray and container runtimes deal out, leaves nobody to tidy up."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / _host_lock()).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
