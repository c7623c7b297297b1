"""Writing a file that is not yet in its place."""

import hashlib
import io
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

_BLOCK_BYTES = 1 << 20
_BLOCKS_BEHIND = 32
# A signal cannot cut a sync short, and one at the end of a large file takes minutes.
_MAX_UNSYNCED = 16 << 20


def write_draft(path: Path, write: Callable[[IO[bytes]], object]) -> str:
    """Returns the file's SHA-256, once all of it is on the disk. If `write` seeks, it must be to start again."""
    with path.open("wb") as target, ThreadPoolExecutor(1) as thread:
        raw = _Background(target, thread)
        with io.BufferedWriter(raw, _BLOCK_BYTES) as file:
            write(file)
        raw.wait()
        target.flush()
        os.fsync(target.fileno())
    return raw.digest.hexdigest()


class _Background(io.RawIOBase):
    """Hashes, writes and syncs in a thread, while the next block is being encoded."""

    def __init__(self, target: IO[bytes], thread: ThreadPoolExecutor) -> None:
        self._target, self._thread = target, thread
        self._pending: deque[Future[None]] = deque()
        self._unsynced = 0
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.wait(_BLOCKS_BEHIND)
        self._pending.append(self._thread.submit(self._store, bytes(data)))
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.wait()
        return self._target.seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        self.wait()
        self.digest = hashlib.sha256()
        return self._target.truncate(size)

    def wait(self, but: int = 0) -> None:
        while len(self._pending) > but:
            self._pending.popleft().result()

    def _store(self, data: bytes) -> None:
        self.digest.update(data)
        self._target.write(data)
        self._unsynced += len(data)
        if self._unsynced > _MAX_UNSYNCED:
            os.fdatasync(self._target.fileno())
            self._unsynced = 0
