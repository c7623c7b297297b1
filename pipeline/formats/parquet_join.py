"""Joins Parquet files of one schema into one, without decoding their data.

pyarrow encodes a column on one thread, at a fraction of a disk's speed. So row groups are encoded side by side, each as
a file in memory, and joined here. A file is `PAR1 | row groups | footer | the footer's size | PAR1`, and only its
footer holds offsets. The footer is a struct in Thrift's compact protocol; the numbers below are its fields' ids, from
`parquet.thrift`.
"""

import io
from typing import IO, Any

_MAGIC = b"PAR1"
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_OFFSETS, _GROUP_ORDINAL = 1, (5,), 7
_CHUNK_METADATA, _CHUNK_OFFSETS = 3, (2, 4, 6)
_METADATA_OFFSETS = (9, 10, 11, 14)

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)

Struct = dict[int, tuple[int, Any]]
"""Each field's type and value, by its id. A list is its items' type and the items."""


class ParquetJoiner:
    """Writes the row groups of each file that is added, and then a footer for them all. There must be one file."""

    def __init__(self, target: IO[bytes]) -> None:
        self._target = target
        self._end = target.write(_MAGIC)
        self._groups: list[bytes] = []
        self._rows = 0

    def add(self, file: Any) -> None:
        data = memoryview(file).cast("B").toreadonly()
        footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        self._footer, shift = _read(io.BytesIO(data[footer_start:]), _STRUCT), self._end - len(_MAGIC)
        self._rows += self._footer[_FILE_ROWS][1]
        for group in _items(self._footer, _FILE_GROUPS):
            group.pop(_GROUP_ORDINAL, None)  # It is optional, and has only 16 bits.
            _shift(group, _GROUP_OFFSETS, shift)
            for chunk in _items(group, _GROUP_CHUNKS):
                _shift(chunk, _CHUNK_OFFSETS, shift)
                _shift(chunk[_CHUNK_METADATA][1], _METADATA_OFFSETS, shift)
            self._groups.append(_encoded(_STRUCT, group))
        self._end += self._target.write(data[len(_MAGIC) : footer_start])

    def finish(self) -> None:
        whole = {_FILE_ROWS: (_I64, self._rows), _FILE_GROUPS: (_LIST, (_STRUCT, self._groups))}
        footer = _encoded(_STRUCT, self._footer | whole)
        self._target.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)


def _items(struct: Struct, field: int) -> list[Struct]:
    return struct[field][1][1]


def _shift(struct: Struct, fields: tuple[int, ...], by: int) -> None:
    """An offset of 0 stands for none."""
    struct.update({field: (_I64, struct[field][1] + by) for field in fields if field in struct and struct[field][1]})


def _read(data: IO[bytes], kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        zigzag = _read_varint(data)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == _STRUCT:
        struct, field = {}, 0
        while head := data.read(1)[0]:
            field, kind = field + (head >> 4) if head >> 4 else _read(data, _I16), head & 15
            struct[field] = kind, b"" if kind in (_TRUE, _FALSE) else _read(data, kind)
        return struct
    if kind in (_LIST, _SET):
        size, kind = divmod(data.read(1)[0], 16)
        return kind, [_read(data, kind) for _ in range(size if size < 15 else _read_varint(data))]
    return data.read(_read_varint(data) if kind == _BINARY else {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind])


def _encoded(kind: int, value: Any) -> bytes:
    if kind == _BINARY:
        return _varint(len(value)) + value
    if isinstance(value, bytes):  # It has a fixed size, or is encoded already.
        return value
    if kind == _STRUCT:
        parts, last = list[bytes](), 0
        for field, (kind, item) in value.items():
            step = field - last
            head = bytes([step << 4 | kind]) if 0 < step < 16 else bytes([kind]) + _encoded(_I16, field)
            parts += head, _encoded(kind, item)
            last = field
        return b"".join(parts) + b"\0"
    if kind in (_LIST, _SET):
        kind, items = value
        size = bytes([len(items) << 4 | kind]) if len(items) < 15 else bytes([15 << 4 | kind]) + _varint(len(items))
        return size + b"".join([_encoded(kind, item) for item in items])
    return _varint((value << 1) ^ (value >> 63))


def _read_varint(data: IO[bytes]) -> int:
    number = shift = 0
    while (byte := data.read(1)[0]) > 127:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
