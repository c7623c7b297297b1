"""Writes large files at the speed of the disk, and makes sure that they are on it."""

import errno
import hashlib
import io
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, cast

UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
"""How a file system says that it has no locks, or no syncs."""
_BLOCK_BYTES = 1 << 20
_MAX_UNWRITTEN = 64 << 20
# A signal cannot cut a sync short, and one at the end of a large file takes minutes.
_SYNC_BYTES, _MAX_UNSYNCED = 16 << 20, 256 << 20


def sync(how: Callable[[int], None], fd: int) -> None:
    """Call `os.fsync` or `os.fdatasync`. A file system that has no such thing is no error, but a full one is."""
    try:
        how(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync_folder(path: Path) -> None:
    with suppress(PermissionError), ExitStack() as stack:  # A folder may be writable and not readable.
        stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        sync(os.fsync, fd)


def write_synced(path: Path, write: Callable[[IO[bytes]], object]) -> str:
    """Write and sync a file, and return its SHA-256. `write` may seek only in order to start again."""
    with path.open("wb") as target, ExitStack() as stack:
        file = _BackgroundFile(target, *(stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)))
        write(cast(IO[bytes], file))
        file.drain()
        sync(os.fsync, target.fileno())
    return file.digest.hexdigest()


class _BackgroundFile(io.BufferedIOBase):
    """A file that hashes, writes and syncs in a thread each, since any one of those takes as long as a fast disk.

    A large read-only buffer is not copied, so it must not change afterwards.
    """

    def __init__(
        self, target: IO[bytes], syncer: ThreadPoolExecutor, hasher: ThreadPoolExecutor, writer: ThreadPoolExecutor
    ) -> None:
        self._target, self._syncer, self._hasher, self._writer = target, syncer, hasher, writer
        self._block = bytearray()
        self._pending: deque[tuple[int, Future[None], Future[None]]] = deque()
        self._unwritten = self._unsynced = 0
        self._syncing: Future[None] = syncer.submit(lambda: None)
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if (size := len(data)) >= _BLOCK_BYTES and memoryview(data).readonly:
            self._send_block()
            self._send(data)
        else:
            self._block += data
            if len(self._block) >= _BLOCK_BYTES:
                self._send_block()
        return size

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.drain()
        return self._target.seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        self.drain()
        self.digest = hashlib.sha256()
        return self._target.truncate(size)

    def drain(self) -> None:
        """Wait until all is written. Raises what a thread has met."""
        self._send_block()
        self._wait(0)
        self._syncing.result()
        self._target.flush()

    def _send_block(self) -> None:
        if self._block:
            block, self._block = self._block, bytearray()
            self._send(block)

    def _send(self, data: Any) -> None:
        self._wait(_MAX_UNWRITTEN)
        self._unwritten += len(data)
        hashed = self._hasher.submit(self.digest.update, data)
        self._pending.append((len(data), hashed, self._writer.submit(self._store, data)))

    def _wait(self, most_unwritten: int) -> None:
        while self._pending and (self._unwritten > most_unwritten or all(each.done() for each in self._pending[0][1:])):
            size, hashed, written = self._pending.popleft()
            hashed.result()
            written.result()
            self._unwritten -= size

    def _store(self, data: Any) -> None:
        self._unsynced += self._target.write(data)
        if self._unsynced > (_SYNC_BYTES if self._syncing.done() else _MAX_UNSYNCED):
            self._syncing.result()
            self._syncing, self._unsynced = self._syncer.submit(self._sync), 0

    def _sync(self) -> None:
        sync(os.fdatasync, fd := self._target.fileno())
        # Later writes then reuse these pages. In a virtual machine, fresh ones cost several times the copy.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
