"""Thrift's compact protocol, in which Parquet writes its footer and the headers of its pages."""

from typing import IO, Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)

Struct = dict[int, tuple[int, Any]]
"""Each field's type and value, by its id. A list is its items' type and the items."""


def read(data: IO[bytes], kind: int) -> Any:
    if kind in (I16, I32, I64):
        zigzag = _read_varint(data)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == STRUCT:
        struct, field = {}, 0
        while head := data.read(1)[0]:
            field, kind = field + (head >> 4) if head >> 4 else read(data, I16), head & 15
            struct[field] = kind, b"" if kind in (TRUE, FALSE) else read(data, kind)
        return struct
    if kind in (LIST, SET):
        size, kind = divmod(data.read(1)[0], 16)
        return kind, [read(data, kind) for _ in range(size if size < 15 else _read_varint(data))]
    return data.read(_read_varint(data) if kind == BINARY else {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8}[kind])


def encoded(kind: int, value: Any) -> bytes:
    if kind == BINARY:
        return varint(len(value)) + value
    if isinstance(value, bytes):  # It has a fixed size, or is encoded already.
        return value
    if kind == STRUCT:
        parts, last = list[bytes](), 0
        for field, (kind, item) in value.items():
            step = field - last
            head = bytes([step << 4 | kind]) if 0 < step < 16 else bytes([kind]) + encoded(I16, field)
            parts += head, encoded(kind, item)
            last = field
        return b"".join(parts) + b"\0"
    if kind in (LIST, SET):
        kind, items = value
        size = bytes([len(items) << 4 | kind]) if len(items) < 15 else bytes([15 << 4 | kind]) + varint(len(items))
        return size + b"".join([encoded(kind, item) for item in items])
    return varint((value << 1) ^ (value >> 63))


def _read_varint(data: IO[bytes]) -> int:
    number = shift = 0
    while (byte := data.read(1)[0]) > 127:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
