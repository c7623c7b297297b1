"""Reads Parquet, a batch of rows at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stepline.formats.ids import table_id
from stepline.formats.parquet_values import Converter, converter
from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE, InputColumns, LazyRecord, RecordError

# Small, because the job does not poll its workers while a batch is decoded.
_BATCH_VALUES = 1 << 17
_BATCH_BYTES = 1 << 20
_BATCH_ROWS = 1024


def read_parquet(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    try:
        with pq.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            fields = {role: schema.field(place) for role, place in columns.require(schema.names).items()}
            converters = {role: converter(field.type, role == InputColumns.ID) for role, field in fields.items()}
            used = list({field.name for field in fields.values()})
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(_batch_rows(file, group, used), [group], used, use_threads=False):
                    cells = {role: (f.name, converters[role], batch.column(f.name)) for role, f in fields.items()}
                    for row in range(len(batch)):
                        yield None, partial(_parse, cells, row)
    except pa.ArrowException as error:
        raise RecordError(f"not a whole Parquet file: {error}") from None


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
            record[role] = table_id(convert(column[row])) if role == InputColumns.ID else convert(column[row])
        except (ValueError, OverflowError, pa.ArrowException) as error:  # Such as a date past the year 9999.
            problem = f"{name} cannot be read as {str(column.type)[:80]}: {error}"
    inputs = cells[InputColumns.INPUT][2]
    if inputs.get_total_buffer_size() > MAX_RECORD_BYTES and inputs.slice(row, 1).nbytes > MAX_RECORD_BYTES:
        problem = TOO_LARGE
    if problem:
        record[InputColumns.INPUT] = RecordError(problem)
    return record
