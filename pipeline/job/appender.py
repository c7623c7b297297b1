"""Getting frames onto the disk without making the polling thread wait."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepline.job.frames import Frame, checksum

_WRITE_SECONDS = 0.02
# A sync is due after this long or this much, so that the last one is short.
_SYNC_SECONDS, _SYNC_BYTES = 0.5, 16 << 20
_MAX_UNWRITTEN = 64 << 20
# What a stop must wait for.
_MAX_UNSYNCED = 512 << 20
_BUFFERS_A_CALL = 512


class Appender:
    """A write makes a frame survive a kill, and a sync makes it survive the machine.

    Each has a thread, so that a slow sync holds back no write.
    """

    def __init__(self, path: Path, start: int) -> None:
        self._path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.ftruncate(self._fd, start)
        self._waiting: deque[Frame] = deque()
        # Offsets in the file. One thread sets each.
        self.end = self._written = self._synced = start
        self._synced_at = time.monotonic()
        self._error: BaseException | None = None
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(task,), daemon=True)
            for task in (self._write, self._sync_if_due)
        ]
        for thread in self._threads:
            thread.start()

    def append(self, frame: Frame, size: int) -> None:
        self._waiting.append(frame)
        self.end += size

    def keeps_up(self) -> bool:
        """Whether there is room for more. Raises what a write has met, such as a full disk."""
        if isinstance(self._error, OSError):
            self._error.filename = str(self._path)
        if self._error:
            raise self._error
        return self.end - self._written < _MAX_UNWRITTEN and self.end - self._synced < _MAX_UNSYNCED

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._attempt(self._write)
        self._attempt(self._sync)
        os.close(self._fd)
        self.keeps_up()

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._closing.wait(_WRITE_SECONDS):
            self._attempt(task)

    def _attempt(self, task: Callable[[], None]) -> None:
        # Frames written after a torn one could never be read.
        if self._error is None:
            try:
                task()
            except Exception as error:
                self._error = error

    def _write(self) -> None:
        while self._waiting:
            buffers: list[Any] = []
            while self._waiting and len(buffers) < _BUFFERS_A_CALL:
                frame = self._waiting.popleft()
                buffers += (checksum(frame), *frame)
            size, written = sum(map(len, buffers)), os.writev(self._fd, buffers[: 2 * _BUFFERS_A_CALL])
            if written < size:
                rest = memoryview(b"".join(buffers))[written:]
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            self._written += size

    def _sync_if_due(self) -> None:
        if self._written - self._synced >= _SYNC_BYTES or time.monotonic() - self._synced_at >= _SYNC_SECONDS:
            self._sync()

    def _sync(self) -> None:
        self._synced_at = time.monotonic()
        if (written := self._written) > self._synced:
            os.fdatasync(self._fd)
            self._synced = written
