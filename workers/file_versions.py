"""Tells versions of a file apart. Workers and the supervisor both import this, so it needs no torch.

Paths are strings here, because this runs for every record that names a file, where `Path` would be most of the cost.
"""

# ruff: noqa: PTH116, PTH118, PTH123, PTH207

import glob
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple, Self

UNTRACKED = re.compile(
    r"(^|/)(site-packages|dist-packages|__pycache__|\.cache|torchinductor_[^/]*|models--[^/]+"
    r"|[^/]+\.(dist-info|egg-info|job))(/|$)"
)
"""Finds the paths of installed libraries, caches and job folders."""
# File systems keep coarse times, so a file this young can change again and keep its stamp.
_SETTLED_NS = 2 * 10**9
# Hashing a record's file counts against the stage's timeout, so a larger one is known by its size and time.
_LARGEST_HASHED_RECORD_FILE = 256 << 20
_BLOCK_BYTES = 1 << 20


class Stamp(NamedTuple):
    """A file's metadata. While it stays the same, the content need not be read again."""

    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @property
    def is_settled(self) -> bool:
        """Whether any later change to the file is sure to change the stamp."""
        return time.time_ns() - self.changed_ns > _SETTLED_NS


class FileEvent(NamedTuple):
    """A worker's message to the supervisor that the model has used a path."""

    kind: Literal["read", "reread", "list", "write", "data"]
    """`reread` is a worker's second or later read of a file. `data` says that in `path`, a folder in `args`, the files
    that match `pattern` belong to the records and not to the model."""
    path: str
    while_loading: bool = False
    stamp: Stamp | None = None
    pattern: str = ""
    names: tuple[str, ...] = ()
    """What the glob `pattern` matched in the folder `path`."""
    sha256: str = ""
    """Added when an event is passed on to another machine, where the stamp means nothing."""


class RecordFile(NamedTuple):
    """The version of a file, or of a folder's listing, from which `encode` made one record's input."""

    path: str
    """Relative to the config's folder, if it lies there."""
    pattern: str
    """The glob of a listing; empty for a file."""
    stamp: tuple[int, ...] | None
    digest: str
    """Empty if there was no such file."""

    @classmethod
    def of(cls, folder: str, path: str, pattern: str = "") -> Self:
        full = os.path.join(folder, path)
        if pattern:
            names = list_folder(full, pattern)
            return cls(path, pattern, None, hashlib.sha256(ascii(names).encode()).hexdigest() if names else "")
        if (stamp := stamp_of(full)) is None:
            return cls(path, "", None, "")
        if stamp.is_settled:
            return cls(path, "", stamp, _cached_digest(full, stamp))
        return cls(path, "", None, _digest(full, stamp))

    def compare(self, folder: str) -> Literal["same", "changed", "gone"]:
        if self.stamp and stamp_of(os.path.join(folder, self.path)) == tuple(self.stamp):
            return "same"
        digest = self.of(folder, self.path, self.pattern).digest
        return "same" if digest == self.digest else "changed" if digest else "gone"


def stamp_of(path: str) -> Stamp | None:
    """None unless `path` is a regular file. Any text may be given."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return Stamp(found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns) if is_file else None


def sha256_of(path: str, check_interrupt: Callable[[], None] = lambda: None) -> str:
    """Empty if the file cannot be read."""
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            check_interrupt()
            digest.update(block)
        return digest.hexdigest()
    return ""


def list_folder(folder: str, pattern: str, limit: int | None = None) -> tuple[str, ...]:
    """The sorted matches of a recursive glob, relative to `folder`. Hidden files are left out."""
    return tuple(sorted(islice(glob.iglob(pattern, root_dir=folder, recursive=True), limit)))


def is_within(path: str, paths: Container[str]) -> bool:
    """Whether `path`, or a folder above it, is among `paths`."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return bool(path)


def texts_in(value: Any) -> Iterator[str]:
    """The strings in nested lists and dicts that could be paths. Long lists of numbers are not gone through."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | os.PathLike):
            if 0 < len(text := str(item)) < 4096:
                yield text
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple) and not (len(item) > 16 and _starts_with_number(item)):
            waiting += item


def _starts_with_number(item: Any) -> bool:
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, int | float)


def _digest(path: str, stamp: Stamp) -> str:
    return sha256_of(path) if stamp.size <= _LARGEST_HASHED_RECORD_FILE else f"{stamp.size} {stamp.modified_ns}"


_cached_digest = lru_cache(maxsize=1024)(_digest)
