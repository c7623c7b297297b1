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
from functools import lru_cache
from typing import IO, Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import msgpack
import numpy as np

from stepline.formats import Result
from stepline.formats.results import RawJson

_CHECKSUM = struct.Struct("<I")
_HEAD = struct.Struct("<Q?QQ")
_PREFIX = _CHECKSUM.size + _HEAD.size
_ARRAY, _LONG_INTEGER, _RAW_JSON = 0, 1, 2

Frame = list[Any]
"""Buffers that are one frame when joined, but for the checksum."""


class Encoder:
    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._packer = msgpack.Packer(default=self._extend, unicode_errors="surrogatepass")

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
        if isinstance(value, RawJson):
            return msgpack.ExtType(_RAW_JSON, value.text.encode())
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"{type(value).__name__} is not a type of JSON")
        self._arrays.append(value.ravel().view(np.uint8))
        return _describe(value.dtype, value.shape)


class Decoder:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def decode(self, offset: int) -> Result:
        self._file.seek(offset)
        fields = self._file.read(_HEAD.unpack_from(self._file.read(_PREFIX), _CHECKSUM.size)[2])
        unpacked = msgpack.unpackb(fields, ext_hook=self._extend, strict_map_key=False, unicode_errors="surrogatepass")
        return Result(*unpacked)

    def _extend(self, code: int, data: bytes) -> Any:
        if code == _LONG_INTEGER:
            return int(data)
        if code == _RAW_JSON:
            return RawJson(data.decode())
        shape, dtype, size = _described(data)
        return np.ndarray(shape, dtype, self._file.read(size))


# Without their caches, these two take longer than all the rest.
@lru_cache(maxsize=4096)
def _describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY, " ".join([dtype.name, *map(str, shape)]).encode())


@lru_cache(maxsize=4096)
def _described(text: bytes) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    name, *sizes = text.decode().split()
    shape, dtype = tuple(map(int, sizes)), np.dtype(name)
    return shape, dtype, math.prod(shape) * dtype.itemsize


def checksum(frame: Frame) -> bytes:
    crc = 0
    for part in frame:
        crc = zlib.crc32(part, crc)
    return _CHECKSUM.pack(crc)


def scan(file: IO[bytes]) -> Iterator[tuple[int, bool, int]]:
    """The row, failure and size of each frame, up to the first that is cut short or damaged."""
    left = os.fstat(file.fileno()).st_size - file.tell()
    while left >= _PREFIX:
        expected, head = file.read(_CHECKSUM.size), file.read(_HEAD.size)
        row, failed, field_bytes, array_bytes = _HEAD.unpack(head)
        size = _PREFIX + field_bytes + array_bytes
        if size > left or checksum([head, file.read(size - _PREFIX)]) != expected:
            return
        left -= size
        yield row, failed, size
