"""Parquet in, a batch of rows at a time. Lists of numbers become arrays without passing through Python lists."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, LazyRecord, Wanted

# Small, because the job does not poll its workers while a batch is decoded.
_BATCH_VALUES = 1 << 17
_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 1024
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def read_parquet(path: Path, wanted: Wanted) -> Iterator[LazyRecord]:
    try:
        with pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            header = file.schema_arrow.names
            names = {role: header[place] for role, place in wanted.require(header).items()}
            used = list(set(names.values()))
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(_batch_rows(file, group, used), [group], used, use_threads=False):
                    columns = {role: batch.column(name) for role, name in names.items()}
                    for row in range(len(batch)):
                        yield None, partial(_parse, columns, row)
    except pa.ArrowException as error:
        raise BadRecord(f"not a whole Parquet file: {error}") from None


def _batch_rows(file: pq.ParquetFile, number: int, names: list[str]) -> int:
    # Damaged metadata raises here. Asked for it directly, pyarrow aborts the process.
    if next(file.iter_batches(1, [number], names, use_threads=False), None) is None:
        return 1
    group = file.metadata.row_group(number)
    chunks = [group.column(index) for index, path in enumerate(file.reader.column_paths) if path[0] in names]
    values, size = sum(chunk.num_values for chunk in chunks), sum(chunk.total_uncompressed_size for chunk in chunks)
    batches = 1 + max(0, values // _BATCH_VALUES, size // _BATCH_BYTES)
    return max(1, min(_BATCH_ROWS, group.num_rows // batches))


def _parse(columns: dict[str, pa.Array], row: int) -> dict[str, Any]:
    try:
        record = {role: _value(column[row]) for role, column in columns.items()}
    except (ValueError, OverflowError) as error:  # Text that is not UTF-8, or a date out of Python's range.
        raise BadRecord(str(error)) from None
    inputs = columns[Wanted.INPUT]
    if inputs.get_total_buffer_size() > MAX_RECORD_BYTES and inputs.slice(row, 1).nbytes > MAX_RECORD_BYTES:
        record[Wanted.INPUT] = BadRecord(TOO_LARGE)
    return record


def _value(cell: pa.Scalar) -> Any:
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    if isinstance(cell, pa.ExtensionScalar) and pa.types.is_nested(cell.type.storage_type):
        return _value(cell.value)
    if isinstance(cell, pa.StructScalar):
        return {name: _value(each) for name, each in cell.items()}
    if isinstance(cell, pa.ListScalar) and (array := _rectangular(cell.values)) is not None:
        return array
    return cell.as_py()


def _rectangular(values: pa.Array) -> np.ndarray | None:
    """None for nulls, ragged lists and other items than numbers: NumPy would turn a null into NaN."""
    shape = [len(values)]
    while isinstance(values, _LISTS) and len(values) and not values.null_count:
        fixed = isinstance(values, pa.FixedSizeListArray)
        widths = np.array([values.type.list_size]) if fixed else np.diff(values.offsets.to_numpy())
        if (widths != widths[0]).any():
            return None
        shape.append(int(widths[0]))
        values = values.flatten()
    if values.null_count or not isinstance(values, pa.IntegerArray | pa.FloatingPointArray | pa.BooleanArray):
        return None
    return values.to_numpy(zero_copy_only=False).reshape(shape)
