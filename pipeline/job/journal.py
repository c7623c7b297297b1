"""The journal: an append-only file of results, in the order they finished. It is what a stopped job resumes from.

Each result is one frame:

    checksum u32 | row u64 | flags u8 | size of the fields u64 | size of the arrays u64 | fields | arrays

All are little-endian, and the CRC-32 covers everything after itself. The flags are 1 for a failure and 2 for a
truncated output. The fields are a msgpack list: id, output, truncated, error, the carried stages' values, the record's
key, and its files. Format 1 ends after the error. In the list, an array is only its dtype and shape. The arrays' own
bytes follow in the same order, so they are written without a copy.

The input's carried columns are not here. They are read from the input when the output is written.
"""

import math
import os
import struct
import threading
import time
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import compress, count, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgpack
import numpy as np

from stepline.formats import Result
from stepline.formats.results import RawJson
from stepline.job.disk import sync

_CHECKSUM = struct.Struct("<I")
_HEAD = struct.Struct("<QBQQ")
_PREFIX = _CHECKSUM.size + _HEAD.size
_FAILED, _TRUNCATED = 1, 2
_FLAG_BITS = 2
_ARRAY, _LONG_INTEGER, _RAW_JSON = 0, 1, 2

_POLL_SECONDS = 0.01
# A sync is due after this time or this many bytes, so that the one at the end is short.
_SYNC_SECONDS, _SYNC_BYTES = 0.5, 16 << 20
# Past either backlog the job admits no more queries. The first bounds memory, and the second the time to stop.
_MAX_UNWRITTEN, _MAX_UNSYNCED = 64 << 20, 512 << 20
_BUFFERS_A_CALL = 512
_FAST_BYTES_PER_SECOND = 32 << 20
_SMALL_ARRAY_BYTES = 1 << 12
_NO_COLUMNS: Iterator[Any] = iter(())

_Frame = list[Any]
"""The buffers that make up one frame."""


class Saved(NamedTuple):
    """A result, with what it was made from."""

    result: Result
    key: bytes
    files: Sequence[Any]
    """The fields of a `RecordFile` for each file that the record names, and the path of each that `save` wrote."""


class Journal:
    """The journal file, and an index that gives its results back in the order of the input.

    A later frame for a row replaces an earlier one. The index, 8 bytes a row, is all that stays in memory.
    """

    _appender: "_Appender"

    def __init__(self, path: Path, rows: range) -> None:
        """`rows` need results. The file may also have later ones, which a `--limit` leaves out of the counts."""
        self._path = path
        self.rows = rows
        # For each row, 0 without a result; else its frame's offset plus one, followed by the frame's flags.
        self._index = array("q", [0]) * len(rows)
        self._rows_by_flags = [0] * (1 << _FLAG_BITS)
        self.remaining = len(rows)
        self._end = 0

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the writing end, so that another process gets a read-only copy."""
        return {name: value for name, value in vars(self).items() if name != "_appender"}

    def load(self, checked: bool = True) -> None:
        """Index what has been saved, up to a torn tail. What a running job has just written need not be `checked`."""
        for row, flags, size in _scan(self._path, self._end, checked):
            self._note(row, flags, size)

    def forget(self, rows: Iterable[int]) -> None:
        """Mark rows as missing. The file keeps each old result until a new one is saved."""
        for row in rows:
            self._set(row, 0)

    @property
    def failed(self) -> int:
        return self._rows_by_flags[_FAILED]

    @property
    def succeeded(self) -> int:
        return len(self.rows) - self.remaining - self.failed

    @property
    def truncated(self) -> int:
        return self._rows_by_flags[_TRUNCATED]

    @property
    def has_later_rows(self) -> bool:
        return len(self._index) > len(self.rows)

    def failed_rows(self) -> Iterator[int]:
        return (row for row, mark in zip(self.rows, self._index, strict=False) if mark & _FAILED)

    def saved_rows(self) -> Iterator[int]:
        """Every row that has a result, also past `rows`."""
        return compress(count(self.rows.start, self.rows.step), self._index)

    def has_failed(self, row: int) -> bool:
        return bool(self._index[row // self.rows.step] & _FAILED)

    def lacks(self, row: int) -> bool:
        return row in self.rows and not self._index[row // self.rows.step]

    @contextmanager
    def appending(self) -> Iterator[None]:
        """Open the file for `add`, cutting off a torn tail. However the block ends, all that was added is synced."""
        self._appender = _Appender(self._path, self._end)
        try:
            yield
        finally:
            self._appender.close()

    def keeps_up(self) -> bool:
        return self._appender.keeps_up()

    @property
    def wants_order(self) -> bool:
        """Whether results come so fast that the output would take long to catch up if they came out of order."""
        return self._appender.bytes_per_second > _FAST_BYTES_PER_SECOND

    def add(self, row: int, result: Result, key: bytes = b"", files: Sequence[Any] = ()) -> None:
        flags = _FAILED if result.error is not None else _TRUNCATED * result.truncated
        try:
            size = self._appender.append(row, flags, (*result[:5], key, *files))
        except (TypeError, ValueError) as error:
            query_id = result.id if isinstance(result.id, str | int) else row
            result, flags = Result(query_id, error=f"output: cannot be written: {error}"), _FAILED
            size = self._appender.append(row, flags, (*result[:5], key, *files))
        self._note(row, flags, size)

    def saved(self, rows: Iterable[int], columns: Iterator[Mapping[str, Any]] = _NO_COLUMNS) -> Iterator[Saved]:
        """The results of these rows, each with the next of the carried `columns`."""
        for fields in self._read_fields(rows, _unpack_extension):
            result = Result(*fields[:5], next(columns, {}))  # type: ignore[call-arg]
            yield Saved(result, fields[5] if len(fields) > 5 else b"", fields[6:])

    def notes(self, rows: Iterable[int]) -> Iterator[tuple[bytes, Sequence[Any]]]:
        """The keys and files of these rows. Their arrays are not read."""
        return ((fields[5], fields[6:]) for fields in self._read_fields(rows, lambda file, code, data: None))

    def _read_fields(self, rows: Iterable[int], unpack_extension: Callable[..., Any]) -> Iterator[list[Any]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            hook = partial(unpack_extension, file)
            for row in rows:
                file.seek((self._index[row // self.rows.step] >> _FLAG_BITS) - 1)
                _, _, field_bytes, _ = _HEAD.unpack_from(file.read(_PREFIX), _CHECKSUM.size)
                data = file.read(field_bytes)
                yield msgpack.unpackb(data, ext_hook=hook, strict_map_key=False, unicode_errors="surrogatepass")

    def _note(self, row: int, flags: int, size: int) -> None:
        self._set(row, (self._end + 1) << _FLAG_BITS | flags)
        self._end += size

    def _set(self, row: int, mark: int) -> None:
        place = row // self.rows.step
        if place >= len(self._index):
            self._index.extend(repeat(0, place + 1 - len(self._index)))
        earlier, self._index[place] = self._index[place], mark
        if row < self.rows.stop and earlier:
            self.remaining += 1
            self._rows_by_flags[earlier & (_FAILED | _TRUNCATED)] -= 1
        if row < self.rows.stop and mark:
            self.remaining -= 1
            self._rows_by_flags[mark & (_FAILED | _TRUNCATED)] += 1


def holds_a_success(path: Path) -> bool:
    return any(not flags & _FAILED for _, flags, _ in _scan(path))


def _unpack_extension(file: IO[bytes], code: int, data: bytes) -> Any:
    """A value of a type that msgpack lacks. If it is an array, its bytes are next in `file`."""
    if code == _LONG_INTEGER:
        return int(data)
    if code == _RAW_JSON:
        return RawJson(data.decode())
    shape, dtype, size = _described(data)
    return np.ndarray(shape, dtype, file.read(size))


# Without their caches, these two would take most of the time for a small result.
@lru_cache(maxsize=4096)
def _describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY, " ".join([dtype.name, *map(str, shape)]).encode())


@lru_cache(maxsize=4096)
def _described(text: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    name, *sizes = text.decode().split()
    shape, dtype = tuple(map(int, sizes)), np.dtype(name)
    return shape, dtype, math.prod(shape) * dtype.itemsize


def _checksum(frame: _Frame) -> bytes:
    crc = 0
    for part in frame:
        crc = zlib.crc32(part, crc)
    return _CHECKSUM.pack(crc)


def _scan(path: Path, offset: int = 0, checked: bool = True) -> Iterator[tuple[int, int, int]]:
    """The row, flags and size of each frame, up to the first that is cut short or damaged."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        left = os.fstat(file.fileno()).st_size - file.seek(offset)
        while left >= _PREFIX:
            row, flags, field_bytes, array_bytes = _HEAD.unpack_from(prefix := file.read(_PREFIX), _CHECKSUM.size)
            if (size := _PREFIX + field_bytes + array_bytes) > left:
                return
            if not checked:
                file.seek(size - _PREFIX, os.SEEK_CUR)
            elif not prefix.startswith(_checksum([prefix[_CHECKSUM.size :], file.read(size - _PREFIX)])):
                return
            left -= size
            yield row, flags, size


class _Appender:
    """Turns results into frames, and appends them in the background, so that the job never waits for the disk.

    A written frame survives a kill, and a synced one survives a loss of power. Checksums, writes and syncs have a
    thread each, since any one of them can take as long as the models.
    """

    def __init__(self, path: Path, start: int) -> None:
        self._path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.ftruncate(self._fd, start)
        self._packer = msgpack.Packer(default=self._pack_extension, unicode_errors="surrogatepass")
        self._waiting, self._checksummed = deque[_Frame](), deque[_Frame]()
        # Offsets in the file. One thread sets each.
        self._end = self._written = self._synced = start
        self._start, self._started_at = start, time.monotonic()
        self._synced_at = self._started_at
        self._error: BaseException | None = None
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(task,), daemon=True)
            for task in (self._add_checksums, self._write, self._sync_if_due)
        ]
        for thread in self._threads:
            thread.start()

    def append(self, row: int, flags: int, values: tuple[Any, ...]) -> int:
        """Returns the frame's size. Raises TypeError or ValueError for a value that is not JSON or arrays."""
        self._arrays: list[Any] = []
        fields, array_bytes = self._packer.pack(values), sum(map(len, self._arrays))
        head = _HEAD.pack(row, flags, len(fields), array_bytes)
        self._waiting.append([head + fields, *self._arrays])
        self._end += (size := _PREFIX + len(fields) + array_bytes)
        return size

    @property
    def bytes_per_second(self) -> float:
        return (self._end - self._start) / (time.monotonic() - self._started_at)

    def keeps_up(self) -> bool:
        """Whether there is room for more. Raises what a write has met, such as a full disk."""
        if isinstance(self._error, OSError):
            self._error.filename = str(self._path)
        if self._error:
            raise self._error
        return self._end - self._written < _MAX_UNWRITTEN and self._end - self._synced < _MAX_UNSYNCED

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        for task in (self._add_checksums, self._write, self._sync):
            self._attempt(task)
        os.close(self._fd)
        self.keeps_up()

    def _pack_extension(self, value: Any) -> msgpack.ExtType:
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            if not value.dtype.isnative:
                value = value.astype(value.dtype.newbyteorder("="))
            is_small = value.nbytes <= _SMALL_ARRAY_BYTES  # A copy then costs less than a view.
            self._arrays.append(value.tobytes() if is_small else value.ravel().view(np.uint8))
            return _describe(value.dtype, value.shape)
        if isinstance(value, int):
            return msgpack.ExtType(_LONG_INTEGER, str(value).encode())
        if isinstance(value, RawJson):
            return msgpack.ExtType(_RAW_JSON, value.text.encode())
        raise TypeError(f"{type(value).__name__} is not a type of JSON")

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self._attempt(task)

    def _attempt(self, task: Callable[[], None]) -> None:
        # Frames written after a torn one could never be read.
        if self._error is None:
            try:
                task()
            except Exception as error:
                self._error = error

    def _add_checksums(self) -> None:
        while self._waiting:
            frame = self._waiting.popleft()
            self._checksummed.append([_checksum(frame), *frame])

    def _write(self) -> None:
        while self._checksummed:
            buffers: list[Any] = []
            while self._checksummed and len(buffers) < _BUFFERS_A_CALL:
                buffers += self._checksummed.popleft()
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
            sync(os.fdatasync, self._fd)
            self._synced = written
