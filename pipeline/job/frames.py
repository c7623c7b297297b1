"""One result as a frame of the journal.

    checksum u32 | row u64 | failed u8 | size of the fields u64 | size of the arrays u64 | fields | arrays

All are little-endian, and the CRC-32 covers everything after itself. The fields are a `Result` in msgpack, in which an
array is only its dtype and shape. The arrays' own bytes follow in the same order, so they are written without a copy.
"""

import math
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgpack
import numpy as np

from stepline.formats import Result

_CHECKSUM = struct.Struct("<I")
_HEAD = struct.Struct("<Q?QQ")
_PREFIX = _CHECKSUM.size + _HEAD.size
_ARRAY, _LONG_INTEGER = 0, 1

Frame = list[Any]
"""Buffers that are one frame when joined, but for the checksum."""


class Encoder:
    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._packer = msgpack.Packer(default=self._extend, unicode_errors="surrogatepass")
        self._names: dict[np.dtype[Any], str] = {}  # `dtype.name` takes longer than all the rest.

    def encode(self, row: int, result: Result) -> tuple[Frame, int]:
        """The frame and its size. Raises TypeError or ValueError for a value that is not JSON or arrays."""
        arrays = self._arrays = []
        fields = self._packer.pack(result)
        array_bytes = sum(map(len, arrays))
        head = _HEAD.pack(row, result.error is not None, len(fields), array_bytes)
        return [head + fields, *arrays], _PREFIX + len(fields) + array_bytes

    def _extend(self, value: Any) -> msgpack.ExtType:
        if isinstance(value, int):
            return msgpack.ExtType(_LONG_INTEGER, str(value).encode())
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"{type(value).__name__} is not a type of JSON")
        name = self._names.get(value.dtype) or self._names.setdefault(value.dtype, value.dtype.name)
        self._arrays.append(value.ravel().view(np.uint8))
        return msgpack.ExtType(_ARRAY, " ".join([name, *map(str, value.shape)]).encode())


def checksum(frame: Frame) -> bytes:
    crc = 0
    for part in frame:
        crc = zlib.crc32(part, crc)
    return _CHECKSUM.pack(crc)


def scan(file: IO[bytes]) -> Iterator[tuple[int, bool, int]]:
    """The row, failure and size of each frame, up to the first that is cut short or damaged."""
    left = os.fstat(file.fileno()).st_size
    while left >= _PREFIX:
        expected, head = file.read(_CHECKSUM.size), file.read(_HEAD.size)
        row, failed, field_bytes, array_bytes = _HEAD.unpack(head)
        size = _PREFIX + field_bytes + array_bytes
        if size > left or checksum([head, file.read(size - _PREFIX)]) != expected:
            return
        left -= size
        yield row, failed, size


def decode(file: IO[bytes], offset: int) -> Result:
    def extend(code: int, data: bytes) -> Any:
        if code == _LONG_INTEGER:
            return int(data)
        name, *sizes = data.decode().split()
        dtype, shape = np.dtype(name), tuple(map(int, sizes))
        return np.ndarray(shape, dtype, file.read(math.prod(shape) * dtype.itemsize))

    file.seek(offset + _CHECKSUM.size)
    fields = file.read(_HEAD.unpack(file.read(_HEAD.size))[2])
    return Result(*msgpack.unpackb(fields, ext_hook=extend, strict_map_key=False, unicode_errors="surrogatepass"))
