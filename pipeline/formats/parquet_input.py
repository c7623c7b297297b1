"""Reads Parquet, a batch of rows at a time. A value's Python type depends on its column's type, never on the cell.

pyarrow's `as_py` converts most cells. It is replaced where it is slow (lists of numbers), unnatural (maps and tensors),
or dependent on whether pandas is installed (nanoseconds).
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepline.errors import SetupError
from stepline.formats.columns import ID, INPUT, InputColumns, LazyRecord, RecordError
from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE
from stepline.formats.results import table_id

# Small, because the job does not poll its workers while a batch is decoded.
_BATCH_VALUES = 1 << 17
_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 1024

Converter = Callable[[pa.Scalar], Any]
"""Converts one cell. It raises ValueError, OverflowError or an ArrowException if Python has no such value."""

_AS_PY: Converter = methodcaller("as_py")
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_NUMBER_ARRAYS = (pa.IntegerArray, pa.FloatingPointArray, pa.BooleanArray)


def read_parquet(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    try:
        with pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            fields = {role: schema.field(place) for role, place in columns.require(schema.names).items()}
            converters = {role: _converter(field.type, role == ID) for role, field in fields.items()}
            used = list({field.name for field in fields.values()})
            carried, first = _CarriedReader(path, file, columns.carried(tuple(schema.names))).row, 0
            for batch in _batches(file, used):
                cells = {role: (f.name, converters[role], batch.column(f.name)) for role, f in fields.items()}
                for row in range(len(batch)):
                    yield None, partial(_parse, cells, row), partial(carried, first + row)
                first += len(batch)
    except pa.ArrowException as error:
        raise RecordError(f"not a whole Parquet file: {error}") from None


class CarriedBatch:
    """Some rows of the carried columns, under their names in the output."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.row_bytes = batch.get_total_buffer_size() // max(1, len(batch))

    def take(self, indices: list[int]) -> pa.RecordBatch:
        """These rows, which ascend. A shard has only every Nth."""
        if indices[-1] - indices[0] == len(indices) - 1:
            return self.batch[indices[0] : indices[-1] + 1]
        try:
            return self.batch.take(indices)
        except pa.ArrowNotImplementedError:  # String views, for one.
            return pa.concat_batches([self.batch[index : index + 1] for index in indices])

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        names = self.batch.schema.names
        return [dict(zip(names, row, strict=True)) for row in zip(*map(json_values, self.batch.columns), strict=True)]


class CarriedRow(Mapping[str, Any]):
    """One record's carried columns. A Parquet output takes them from the batch, and any other as JSON values."""

    __slots__ = ("index", "source")

    def __init__(self, source: CarriedBatch, index: int) -> None:
        self.source, self.index = source, index

    def __getitem__(self, name: str) -> Any:
        return self.source.rows[self.index][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.rows[self.index])

    def __len__(self) -> int:
        return self.source.batch.num_columns

    def items(self) -> Any:
        return self.source.rows[self.index].items()

    def __reduce__(self) -> tuple[Any, ...]:
        return CarriedRow, (CarriedBatch(pa.concat_batches([self.source.take([self.index])])), 0)


class _CarriedReader:
    """Decodes the carried columns only as far as they are asked for, so the other passes over a file skip them."""

    def __init__(self, path: Path, file: pq.ParquetFile, places: dict[str, int]) -> None:
        self._path, self._names = path, list(places)
        header = file.schema_arrow.names
        # Columns are read by name, and those that share one all come, in their order.
        read = list(dict.fromkeys(header[place] for place in places.values()))
        order = [place for name in read for place, each in enumerate(header) if each == name]
        self._places, self._batches = list(map(order.index, places.values())), _batches(file, read)
        self._first = self._end = 0

    def row(self, number: int) -> Mapping[str, Any]:
        if not self._names:
            return {}
        while number >= self._end:
            try:
                batch = next(self._batches)
            except (pa.ArrowException, OSError, StopIteration) as error:
                raise SetupError(f"cannot read the carried columns of {self._path}: {error}") from None
            self._source = CarriedBatch(batch.select(self._places).rename_columns(self._names))
            self._first, self._end = self._end, self._end + len(batch)
        return CarriedRow(self._source, number - self._first)


def json_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A column's cells as JSON values. Times, decimals and bytes become what they do in an id."""
    item = column.type
    while isinstance(item, _LIST_TYPES):
        item = item.value_type
    convert = _converter(column.type, is_id=True)
    if pa.types.is_integer(item) or item in (pa.float64(), pa.bool_(), pa.string(), pa.large_string()):
        with suppress(UnicodeError, pa.ArrowException):
            is_flat = item == column.type and not column.null_count  # Through NumPy, that is ten times as quick.
            return column.to_numpy(zero_copy_only=False).tolist() if is_flat else column.to_pylist()

    def exactly(cell: pa.Scalar) -> Any:
        try:
            return table_id(convert(cell))
        except (ValueError, OverflowError, pa.ArrowException):  # Such as a date past the year 9999.
            return pa.repeat(cell, 1).to_string(skip_new_lines=True)[1:-1]

    return list(map(exactly, column))


def python_values(column: pa.Array) -> list[Any]:
    """A column's cells as `encode` would get them."""
    return list(map(_converter(column.type, is_id=False), column))


def _batches(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    for group in range(file.num_row_groups):
        yield from file.iter_batches(_batch_rows(file, group, names), [group], names, use_threads=False)


def _batch_rows(file: pq.ParquetFile, number: int, names: list[str]) -> int:
    """Chooses how many rows of a row group to decode at once."""
    # Damaged metadata raises here. Asked for it directly, pyarrow aborts the process.
    if next(file.iter_batches(1, [number], names, use_threads=False), None) is None:
        return 1
    group = file.metadata.row_group(number)
    chunks = [group.column(index) for index, path in enumerate(file.reader.column_paths) if path[0] in names]
    values, size = sum(chunk.num_values for chunk in chunks), sum(chunk.total_uncompressed_size for chunk in chunks)
    batches = 1 + max(0, values // _BATCH_VALUES, size // _BATCH_BYTES)
    return max(1, min(_BATCH_ROWS, group.num_rows // batches))


def _parse(cells: dict[str, tuple[str, Converter, pa.Array]], row: int) -> dict[str, Any]:
    """`cells` has each role's column name, converter and batch of cells."""
    record, problem = {}, None
    for role, (name, convert, column) in cells.items():
        try:
            record[role] = table_id(convert(column[row])) if role == ID else convert(column[row])
        except (ValueError, OverflowError, pa.ArrowException) as error:  # Such as a date past the year 9999.
            problem = f"{name} cannot be read as {str(column.type)[:80]}: {error}"
    inputs = cells[INPUT][2]
    if inputs.get_total_buffer_size() > MAX_RECORD_BYTES and inputs.slice(row, 1).nbytes > MAX_RECORD_BYTES:
        problem = TOO_LARGE
    if problem:
        record[INPUT] = RecordError(problem)
    return record


def _converter(kind: pa.DataType, is_id: bool, in_list: bool = False) -> Converter:
    """Returns the converter for cells of this type. Lists of numbers become arrays, except in an id or another list."""
    child = partial(_converter, is_id=is_id, in_list=in_list)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _unless_null(methodcaller("to_numpy"))
    if isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type):
        storage = child(kind.storage_type)
        return _unless_null(lambda cell: storage(cell.value))
    if isinstance(kind, pa.MapType):
        return _unless_null(partial(_map, child(kind.key_type), child(kind.item_type)))
    if isinstance(kind, pa.StructType):
        fields = {field.name: child(field.type) for field in kind}
        # `as_py` refuses a struct in which a name repeats.
        if len(fields) == kind.num_fields and any(each is not _AS_PY for each in fields.values()):
            return _unless_null(lambda cell: {name: fields[name](cell[place]) for place, name in enumerate(fields)})
    if isinstance(kind, _LIST_TYPES):
        if _holds_numbers(kind) and not (in_list or is_id):
            return _unless_null(_list_of_numbers)
        if (item := child(kind.value_type, in_list=True)) is not _AS_PY:
            return _unless_null(lambda cell: list(map(item, cell.values)))
    if getattr(kind, "unit", None) == "ns":
        return _unless_null(partial(_nanoseconds, is_id))
    if is_id and kind in (pa.float16(), pa.float32()):
        return _unless_null(lambda cell: np.dtype(f"float{kind.bit_width}").type(cell.as_py()))
    return _AS_PY


def _unless_null(convert: Converter) -> Converter:
    return lambda cell: convert(cell) if cell.is_valid else None


def _holds_numbers(kind: pa.DataType) -> bool:
    while isinstance(kind, _LIST_TYPES):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _map(key: Converter, item: Converter, cell: pa.MapScalar) -> Any:
    """Returns a dict, or a list of pairs where the keys are lists or structs, which no dict can have."""
    pairs = list(zip(map(key, cell.values.field(0)), map(item, cell.values.field(1)), strict=True))
    if pa.types.is_nested(cell.type.key_type):
        return pairs
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a map has the same key twice; keep one")
    return mapping


def _nanoseconds(is_id: bool, cell: pa.Scalar) -> Any:
    """Returns a datetime, time or timedelta. Those end at microseconds, so a finer id is returned as text."""
    micro, nano = divmod(cell.value, 1000)
    if pa.types.is_timestamp(cell.type):
        coarse = pa.timestamp("us", cell.type.tz)
    else:
        coarse = pa.duration("us") if pa.types.is_duration(cell.type) else pa.time64("us")
    value = pa.scalar(micro, coarse).as_py()
    if not nano:
        return value
    if not is_id:
        raise ValueError("Python's times have no nanoseconds; cast the column to microseconds, or to int64")
    return re.sub(r"(\d:\d\d:\d\d)(\.\d+)?", rf"\1.{micro % 10**6:06}{nano:03}", str(value), count=1)


def _list_of_numbers(cell: pa.ListScalar) -> np.ndarray:
    """Returns an array. If the list is ragged or holds a null, which NumPy would make NaN, its dtype is object."""
    if (array := _rectangular(cell.values)) is not None:
        return array
    return np.fromiter(map(_converter(cell.type.value_type, is_id=False), cell.values), object)


def _rectangular(values: pa.Array) -> np.ndarray | None:
    shape = [len(values)]
    while not isinstance(values, _NUMBER_ARRAYS) and not values.null_count:
        if len(values):  # Below an empty list, no width is known.
            widths = _widths(values)
            if (widths != widths[0]).any():
                return None
            shape.append(int(widths[0]))
        values = values.flatten()
    return None if values.null_count else values.to_numpy(zero_copy_only=False).reshape(shape)


def _widths(lists: pa.Array) -> np.ndarray:
    if isinstance(lists, pa.FixedSizeListArray):
        return np.array([lists.type.list_size])
    if isinstance(lists, pa.ListViewArray | pa.LargeListViewArray):
        return lists.sizes.to_numpy()
    return np.diff(lists.offsets.to_numpy())
