"""Writes results as Parquet, with the columns id, output, truncated and error."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepline.formats.results import Result, is_array_dict, portable_array, to_json

_GROUP_BYTES = 8 << 20
_GROUP_ROWS = 4096
# Dicts whose keys are data, such as word counts, would need a column for each key.
_LONGEST_TYPE = 10_000


def write_parquet(file: IO[bytes], results: Iterable[Result]) -> None:
    """Writes the results with the column types of the first row group, which nearly always fit the rest.

    If a later group needs another type, it reads all results to find one that fits, and writes the file again.
    """
    ids, outputs = _Column(holds_ids=True), _Column(holds_ids=False)

    def observed(groups: Iterator[list[Result]]) -> Iterator[list[Result]]:
        for group in groups:
            ids.observe([result.id for result in group])
            outputs.observe([result.output for result in group])
            yield group

    groups = observed(_groups(results))
    if _write(file, groups, ids, outputs):
        return
    deque(groups, maxlen=0)
    if not _write(file, _groups(results), ids, outputs):
        outputs.make_text()
        _write(file, _groups(results), ids, outputs)


def _write(file: IO[bytes], groups: Iterator[list[Result]], ids: "_Column", outputs: "_Column") -> bool:
    """Writes the file from its start. Returns False if a group did not fit the columns' types."""
    file.seek(0)
    file.truncate()
    groups = chain(list(islice(groups, 1)), groups)
    kinds = ids.kind, outputs.kind
    schema = pa.schema({"id": ids.type, "output": outputs.type, "truncated": pa.bool_(), "error": pa.string()})
    try:
        # pyarrow encodes one group, without the GIL, while the next is being read.
        with pq.ParquetWriter(file, schema, **_options(outputs)) as writer, ThreadPoolExecutor(1) as thread:
            written = thread.submit(lambda: None)
            for group in groups:
                if (ids.kind, outputs.kind) != kinds:
                    return False
                group_ids, group_outputs, truncated, errors = map(list, zip(*group, strict=True))
                columns = [ids.convert(group_ids), outputs.convert(group_outputs), truncated, list(map(_text, errors))]
                written.result()
                written = thread.submit(writer.write_batch, pa.record_batch(columns, schema=schema))
            written.result()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # `{}`, or a long integer in a column of floats.
        if outputs.is_text:
            raise
        return False
    return True


def _options(outputs: "_Column") -> dict[str, Any]:
    """The writer's options. Outputs get no dictionary or statistics, and floats no compression: they save little."""
    compression = "none" if outputs.holds_float_tensors else "snappy"
    return {
        "use_dictionary": ["error"],
        "write_statistics": ["id"],
        "compression": compression,
        "write_batch_size": 1 << 14,
    }


def _groups(results: Iterable[Result]) -> Iterator[list[Result]]:
    group, size = [], 0
    for result in results:
        group.append(result)
        size += _size(result.output)
        if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size(output: Any) -> int:
    if isinstance(output, np.ndarray):
        return output.nbytes
    # Python's objects take several times the room of their JSON.
    return sum(map(_size, output.values())) if is_array_dict(output) else 8 * len(to_json(output))


class _Column:
    """Infers a column's Arrow type from the values seen so far, and converts them. If no type fits all, it is text."""

    def __init__(self, holds_ids: bool) -> None:
        self._holds_ids = holds_ids
        self.is_text = False
        self._arrays: Any = None
        self.type: pa.DataType = pa.null()

    @property
    def kind(self) -> tuple[pa.DataType, bool]:
        """The type, and whether strings are written as JSON. If either changes, the file must be written again."""
        return self.type, self.is_text and not self._holds_ids

    @property
    def holds_float_tensors(self) -> bool:
        return isinstance(self._arrays, np.ndarray) and portable_array(self._arrays).dtype.kind == "f"

    def observe(self, values: list[Any]) -> None:
        arrays = [value for value in values if isinstance(value, np.ndarray) or is_array_dict(value)]
        if arrays:
            # Under `keep: last` only an empty sequence keeps its T, so the largest output shows the shape.
            self._arrays = max(arrays if self._arrays is None else [self._arrays, *arrays], key=_size)
            self.type = _tensors([], self._arrays).type
        elif not self.is_text:
            try:
                schemas = [pa.schema({"values": each}) for each in (self.type, pa.array(values).type)]
                self.type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except (pa.ArrowException, OverflowError, UnicodeError):
                self.make_text()
            # Widening would change an id: 1 beside 1.5 would come back as 1.0.
            widens_ids = self._holds_ids and self.type not in (pa.null(), pa.int64(), pa.string())
            if widens_ids or len(str(self.type)) > _LONGEST_TYPE:
                self.make_text()

    def make_text(self) -> None:
        self.is_text, self._arrays, self.type = True, None, pa.string()

    def convert(self, values: list[Any]) -> pa.Array:
        if self._arrays is not None:
            return _tensors(values, self._arrays)
        if self.is_text:
            keep = str | None if self._holds_ids else type(None)
            values = [_text(value) if isinstance(value, keep) else to_json(value).decode() for value in values]
        return pa.array(values, self.type)


def _text(text: str | None) -> str | None:
    """Escapes halves of surrogate pairs, which UTF-8 cannot hold."""
    return text and text.encode(errors="backslashreplace").decode()


def _tensors(values: list[Any], like: Any) -> pa.Array:
    """Converts arrays to nested lists, and None to null. All are shaped as `like`, but for their first dimension."""
    missing = np.array([value is None for value in values], bool)
    if isinstance(like, dict):
        children = [_tensors([value and value[name] for value in values], like[name]) for name in like]
        return pa.StructArray.from_arrays(children, list(like), mask=pa.array(missing))
    arrays = [value.ravel() for value in values if value is not None]
    flat = portable_array(np.concatenate([np.empty(0, like.dtype), *arrays])).ravel()
    sizes = np.zeros(len(values), np.int64)
    sizes[~missing] = [array.size for array in arrays]
    sizes *= 1 + (like.dtype.kind == "c")
    like = portable_array(like)
    if like.ndim == 0:
        numbers = np.zeros(len(values), like.dtype)
        numbers[sizes > 0] = flat
        return pa.array(numbers, mask=sizes == 0)
    items = pa.array(flat)
    for width in reversed(like.shape[1:]):
        items = pa.ListArray.from_arrays(np.arange(0, len(items) + 1, width, dtype=np.int32), items)
    offsets = np.cumsum([0, *(sizes // math.prod(like.shape[1:]))])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(missing))
