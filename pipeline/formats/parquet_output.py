"""Writes results as Parquet, with the columns id, output, those that are carried, truncated and error."""

import json
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from stepline.formats.parquet_columns import Cells, Column, UnfitError, restore, size_of, texts
from stepline.formats.parquet_input import CarriedRow
from stepline.formats.parquet_join import Pages, ParquetJoiner
from stepline.formats.parquet_tensors import tensor_pages
from stepline.formats.results import Result

_GROUP_BYTES = 8 << 20
_GROUP_ROWS = 4096
_MOST_THREADS = 12
_PLAIN_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_FORMS = b"stepline.forms"
"""The key, in the file's metadata, of how each column's values are stored."""


class _Group(NamedTuple):
    """The results of one row group, by column."""

    cells: dict[str, Cells]
    truncated: Sequence[bool]
    errors: Sequence[str | None]


def write_parquet(file: IO[bytes], results: Iterable[Result]) -> None:
    """Writes the results with the column types of the first row group, which nearly always fit the rest.

    If a later group needs another type, it reads all results to find one that fits, and writes the file again.
    """
    columns = {name: Column(name) for name in ("id", "output")}

    def observe(group: _Group) -> _Group:
        columns.update({name: columns.get(name, Column(name)).observe(cells) for name, cells in group.cells.items()})
        return group

    groups = map(observe, _groups(results))
    try:
        _write(file, groups, columns)
        return None
    except UnfitError:
        deque(groups, maxlen=0)
    while True:
        try:
            return _write(file, _groups(results), columns)
        except UnfitError as error:
            columns[error.args[0]] = columns[error.args[0]].as_text()


def read_results(path: Path, stages: Collection[str]) -> Iterator[Result]:
    with pq.ParquetFile(path, pre_buffer=False) as file:
        forms = json.loads(file.schema_arrow.metadata[_FORMS])
        names = ["id", "output", "truncated", "error", *(name for name in stages if name in forms)]
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_GROUP_ROWS, [group], names):
                for row in zip(*(restore(batch[name], forms.get(name, "plain")) for name in names), strict=True):
                    query_id, output, truncated, error, *values = row
                    by_stage = {} if error else dict(zip(names[4:], values, strict=True))
                    yield Result(query_id, None if error else output, truncated, error, by_stage)


def _write(file: IO[bytes], groups: Iterator[_Group], columns: dict[str, Column]) -> None:
    """Writes the file from its start. Raises UnfitError if a group changes `columns`, or does not fit them."""
    file.seek(0)
    file.truncate()
    groups = chain(list(islice(groups, 1)) or [_Group({}, [], [])], groups)
    first, joiner, pending = dict(columns), ParquetJoiner(file), deque[Future[Any]]()
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        for group in groups:
            for name, column in columns.items():
                if name not in first or not column.stores_as(first[name]):
                    raise UnfitError(name)
            pending.append(pool.submit(_encode, group, list(columns.values())))
            while pending and (len(pending) > threads or pending[0].done()):
                joiner.add(*pending.popleft().result())
        for each in pending:
            joiner.add(*each.result())
    joiner.finish()


def _encode(group: _Group, columns: list[Column]) -> tuple[pa.Buffer, dict[str, Pages]]:
    """One row group as a whole file, and the columns that it has only nulls for. Most of this runs without the GIL."""
    nothing, arrays, apart = [None] * len(group.errors), {}, {}
    for column in columns:
        cells = group.cells.get(column.name, nothing)
        if pages := tensor_pages(cells, column.like):
            apart[column.name], cells = pages, nothing
        arrays[column.name] = column.convert(cells)
    has_floats = any(column.holds_float_tensors and column.name not in apart for column in columns)
    arrays |= {"truncated": pa.array(group.truncated, pa.bool_()), "error": texts(list(group.errors))}
    table = pa.table(arrays, metadata={_FORMS: json.dumps({column.name: column.form for column in columns})})
    # Outputs get no dictionary or statistics, and floats no compression: they save little.
    pq.write_table(
        table,
        sink := pa.BufferOutputStream(),
        use_dictionary=["error", *(column.name for column in columns if pa.types.is_dictionary(column.type))],
        write_statistics=["id"],
        compression="none" if has_floats else "snappy",
        write_batch_size=1 << 14,
        write_page_index=False,
    )
    return sink.getvalue(), apart


def _groups(results: Iterable[Result]) -> Iterator[_Group]:
    group, size = [], 0
    for result in results:
        group.append(result)
        size += size_of(result.output)
        if result.values:
            size += sum(map(size_of, result.values.values()))
        if type(carried := result.columns) is CarriedRow:
            size += carried.source.row_bytes
        elif carried:
            size += size_of(carried) // 4
        if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield _by_column(group)
            group, size = [], 0
    if group:
        yield _by_column(group)


def _by_column(results: list[Result]) -> _Group:
    ids, outputs, truncated, errors, values, columns = zip(*results, strict=True)
    return _Group({"id": list(ids), "output": list(outputs), **_carried(columns), **_lists(values)}, truncated, errors)


def _lists(rows: Sequence[Mapping[str, Any]]) -> dict[str, Cells]:
    if len(headers := set(map(tuple, rows))) == 1:
        return dict(zip(*headers, map(list, zip(*(row.values() for row in rows), strict=True)), strict=True))
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}


def _in_arrow(cells: Cells) -> Cells:
    """Converts a column of one plain type at once, which spares it a second conversion to find that type."""
    if len(kinds := set(map(type, cells)) - {type(None)}) == 1 and (kind := _PLAIN_TYPES.get(*kinds)):
        with suppress(OverflowError, UnicodeError):
            return pa.chunked_array([cells], kind)
    return cells


def _carried(rows: Sequence[Any]) -> dict[str, Cells]:
    """The carried columns. Those that come from Parquet stay in Arrow, and so keep their types."""
    if CarriedRow not in set(map(type, rows)):
        return {name: _in_arrow(cells) for name, cells in _lists(rows).items()}
    parts = []
    for source, run in groupby(rows, lambda row: getattr(row, "source", None)):
        some = list(run)
        if source is None:
            parts.append((len(some), _lists(some)))
        else:
            batch = source.take([row.index for row in some])
            parts.append((len(some), dict(zip(batch.schema.names, batch.columns, strict=True))))
    names = dict.fromkeys(name for _, cells in parts for name in cells)
    return {name: _joined([cells.get(name, pa.nulls(count)) for count, cells in parts], rows, name) for name in names}


def _joined(parts: list[Any], rows: Sequence[Any], name: str) -> Cells:
    """One column from several batches, which may come from files of different types."""
    try:
        return pa.concat_tables([pa.table({name: part}) for part in parts], promote_options="permissive")[name]
    except (pa.ArrowException, OverflowError, UnicodeError):
        return [row.get(name) for row in rows]
