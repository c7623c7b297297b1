"""Joins Parquet files of one schema into one, without decoding their data.

pyarrow encodes a column on one thread, at a fraction of a disk's speed. So row groups are encoded side by side, each as
a file in memory, and joined here. A file is `PAR1 | column chunks | footer | the footer's size | PAR1`, and only its
footer holds offsets. The numbers below are the ids of its fields, from `parquet.thrift`.
"""

import io
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from stepline.formats.thrift import I32, I64, LIST, STRUCT, Struct, encoded, read

_MAGIC = b"PAR1"
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_RAW_SIZE, _GROUP_ROWS = 1, 2, 3
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_TYPE, _ENCODINGS, _PATH, _CODEC, _VALUES, _RAW_SIZE, _SIZE, _DATA_OFFSET, _DICTIONARY_OFFSET = *range(1, 8), 9, 11
_UNCOMPRESSED = 0


class Pages(NamedTuple):
    """A column chunk that was encoded without pyarrow, and is not compressed."""

    dictionary: bytes
    """Its dictionary page, if it has one."""
    data: Any
    encodings: list[int]
    values: int
    """Nulls and empty lists count too."""


class ParquetJoiner:
    """Writes the row group of each file that is added, and then a footer for them all. There must be one file."""

    def __init__(self, target: IO[bytes]) -> None:
        self._target = target
        self._end = target.write(_MAGIC)
        self._groups: list[bytes] = []
        self._rows = 0

    def add(self, file: Any, instead: Mapping[str, Pages]) -> None:
        """The file has at most one row group. `instead` replaces the content of some of its columns, by name."""
        data = _bytes_of(file)
        self._footer = read(io.BytesIO(data[-8 - int.from_bytes(data[-8:-4], "little") :]), STRUCT)
        self._rows += self._footer[_FILE_ROWS][1]
        for group in _items(self._footer, _FILE_GROUPS):
            chunks, raw_size = [], 0
            for chunk in _items(group, _GROUP_CHUNKS):
                metadata = chunk[_CHUNK_METADATA][1]
                pages = instead.get(_items(metadata, _PATH)[0].decode())
                metadata = self._write(metadata, pages) if pages else self._copy(metadata, data)
                chunks.append({_CHUNK_OFFSET: (I64, 0), _CHUNK_METADATA: (STRUCT, metadata)})
                raw_size += metadata[_RAW_SIZE][1]
            fields = {_GROUP_CHUNKS: (LIST, (STRUCT, chunks)), _GROUP_RAW_SIZE: (I64, raw_size)}
            self._groups.append(encoded(STRUCT, fields | {_GROUP_ROWS: group[_GROUP_ROWS]}))

    def finish(self) -> None:
        whole = {_FILE_ROWS: (I64, self._rows), _FILE_GROUPS: (LIST, (STRUCT, self._groups))}
        footer = encoded(STRUCT, self._footer | whole)
        self._target.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _copy(self, metadata: Struct, file: memoryview) -> Struct:
        """Copies a column chunk, and returns its metadata for the new place. An offset of 0 stands for none."""
        offsets = {field: metadata.get(field, (I64, 0))[1] for field in (_DATA_OFFSET, _DICTIONARY_OFFSET)}
        start = offsets[_DICTIONARY_OFFSET] or offsets[_DATA_OFFSET]
        moved = {field: (I64, offset - start + self._end) for field, offset in offsets.items() if offset}
        self._end += self._target.write(file[start : start + metadata[_SIZE][1]])
        return metadata | moved

    def _write(self, replaced: Struct, pages: Pages) -> Struct:
        start = self._end
        self._end += self._target.write(pages.dictionary) + self._target.write(_bytes_of(pages.data))
        return {
            _TYPE: replaced[_TYPE],
            _ENCODINGS: (LIST, (I32, pages.encodings)),
            _PATH: replaced[_PATH],
            _CODEC: (I32, _UNCOMPRESSED),
            _VALUES: (I64, pages.values),
            _RAW_SIZE: (I64, self._end - start),
            _SIZE: (I64, self._end - start),
            _DATA_OFFSET: (I64, start + len(pages.dictionary)),
            **({_DICTIONARY_OFFSET: (I64, start)} if pages.dictionary else {}),
        }


def _bytes_of(buffer: Any) -> memoryview:
    return memoryview(buffer).cast("B").toreadonly()


def _items(struct: Struct, field: int) -> list[Any]:
    return struct[field][1][1]
