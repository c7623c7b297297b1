"""The columns of a Parquet output: each finds an Arrow type for its values, and converts them both ways."""

import json
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import orjson
import pyarrow as pa

from stepline.formats.parquet_input import json_values, python_values
from stepline.formats.results import is_array_dict, portable_array, to_json

# Dicts whose keys are data, such as word counts, would need a column for each key.
_LONGEST_TYPE = 10_000
_ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError)

Cells: TypeAlias = list[Any] | pa.ChunkedArray
"""Python values, or a carried column of a Parquet input."""
Form = Literal["plain", "tensors", "json", "id text"]
"""How values are stored. Under `json` each is its JSON text, and under `id text` each but a string."""


class UnfitError(Exception):
    """The values do not fit the type of the column that this names."""


class Column(NamedTuple):
    """A column's type, as far as its values have been seen. If no type fits them all, it is text."""

    name: str
    type: pa.DataType = pa.null()
    form: Form = "plain"
    like: Any = None
    """Under `tensors`, the largest value, since under `keep: last` only an empty sequence keeps its T."""

    def observe(self, cells: Cells) -> "Column":
        """The column that also holds these."""
        if self.form in ("json", "id text") or (isinstance(cells, pa.ChunkedArray) and cells.type == self.type):
            return self
        if isinstance(cells, list) and (self.form == "tensors" or self.type == pa.null()):
            values = [cell for cell in (self.like, *cells) if cell is not None]
            if not values:
                return self
            if (like := _common_tensor(values)) is not None:
                return self if like is self.like else Column(self.name, _tensors([], like).type, "tensors", like)
        try:
            found = _plain(cells).type if isinstance(cells, list) else cells.type
            schemas = [pa.schema({"values": each}) for each in (self.type, found)]
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except _ARROW_ERRORS:
            return self.as_text()
        # Widening would change an id: 1 beside 1.5 would come back as 1.0.
        widens_ids = self.name == "id" and kind not in (pa.null(), pa.int64(), pa.string())
        is_unwieldy = isinstance(cells, list) and len(str(kind)) > _LONGEST_TYPE
        return self.as_text() if widens_ids or is_unwieldy else Column(self.name, kind)

    def as_text(self) -> "Column":
        return Column(self.name, pa.string(), "id text" if self.name == "id" else "json")

    def stores_as(self, other: "Column") -> bool:
        return self.type == other.type and (self.form == other.form or self.name == "id")

    def convert(self, cells: Cells) -> pa.Array | pa.ChunkedArray:
        if self.form in ("json", "id text"):
            keep = str | None if self.form == "id text" else type(None)
            values = cells if isinstance(cells, list) else json_values(cells)
            return texts([value if isinstance(value, keep) else to_json(value).decode() for value in values])
        try:
            if "struct<>" in str(self.type):  # Parquet has no such type.
                raise UnfitError(self.name)
            if not isinstance(cells, list):
                return cells if cells.type == self.type else cells.cast(self.type)
            return _tensors(cells, self.like) if self.form == "tensors" else _plain(cells, self.type)
        except _ARROW_ERRORS:  # Such as a long integer in a column of floats.
            raise UnfitError(self.name) from None

    @property
    def holds_float_tensors(self) -> bool:
        return isinstance(self.like, np.ndarray) and portable_array(self.like).dtype.kind == "f"


def restore(column: pa.Array, form: Form) -> list[Any]:
    """Values that `convert` would store as this column."""
    if form == "tensors":
        return _arrays(column)
    values = column.to_pylist()
    return [None if text is None else json.loads(text) for text in values] if form == "json" else values


def texts(values: list[Any]) -> pa.Array:
    """Escapes halves of surrogate pairs, which UTF-8 cannot hold."""
    return pa.array([text and text.encode(errors="backslashreplace") for text in values], pa.string())


def size_of(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, dict | list) and _holds_arrays(value):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 8 * len(to_json(value))  # Python's objects take several times the room of their JSON.


def _holds_arrays(value: dict[Any, Any] | list[Any]) -> bool:
    return np.ndarray in map(type, value.values() if isinstance(value, dict) else value[:1])


def _plain(values: list[Any], kind: pa.DataType | None = None) -> pa.Array:
    def listed(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: listed(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(listed, value))
        return portable_array(value).tolist() if isinstance(value, np.ndarray) else value

    # pyarrow takes only flat arrays, and may round one that stands beside a list. orjson is the quickest way to look.
    try:
        orjson.dumps(values)
    except orjson.JSONEncodeError:
        values = listed(values)
    return pa.array(values, kind)


def _common_tensor(values: list[Any]) -> Any:
    """The largest value, if all are arrays or dicts of arrays that differ only in their first dimension."""
    examples = {}
    for value in values:
        if isinstance(value, np.ndarray):
            examples[_layout(value)] = value
        elif is_array_dict(value) and all(type(k) is str and isinstance(v, np.ndarray) for k, v in value.items()):
            examples[(*value, *map(_layout, value.values()))] = value
        else:
            return None
    like = max(values, key=size_of)
    return like if all(_fits(example, like) for example in examples.values()) else None


def _layout(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.ndim, array.shape[1:], array.size == 0


def _fits(value: Any, like: Any) -> bool:
    if isinstance(value, dict) or isinstance(like, dict):
        is_alike = type(value) is type(like) and value.keys() == like.keys()
        return is_alike and all(_fits(value[name], like[name]) for name in like)
    if value.dtype.kind in "mM" or 0 in value.shape[1:]:
        return False
    return not value.size or _layout(_no_rows(value)) == _layout(_no_rows(like))


def _no_rows(array: np.ndarray) -> np.ndarray:
    """An array with the type and the later dimensions that this one has in the file."""
    portable = portable_array(array[:0] if array.ndim else array)
    return portable[:0] if portable.ndim else portable


def _tensors(values: list[Any], like: Any) -> pa.Array:
    """Converts arrays to nested lists, and None to null. All are shaped as `like`, but for their first dimension."""
    missing = np.array([value is None for value in values], bool)
    if isinstance(like, dict):
        children = [_tensors([value and value[name] for value in values], like[name]) for name in like]
        return pa.StructArray.from_arrays(children, list(like), mask=pa.array(missing))
    like = _no_rows(like)
    arrays = [(portable_array(each) if each.dtype.kind == "c" else each).ravel() for each in values if each is not None]
    if arrays and all(array.dtype == ml_dtypes.bfloat16 for array in arrays):  # Its own cast may hold the GIL.
        bits = np.concatenate([array.view(np.uint16) for array in arrays], dtype=np.uint32)
        flat = np.left_shift(bits, 16, out=bits).view(np.float32)
    else:
        flat = np.concatenate([np.empty(0, like.dtype), *arrays], dtype=like.dtype, casting="unsafe")
    sizes = np.zeros(len(values), np.int64)
    sizes[~missing] = [array.size for array in arrays]
    if like.ndim == 0:
        numbers = np.zeros(len(values), like.dtype)
        numbers[sizes > 0] = flat
        return pa.array(numbers, mask=sizes == 0)
    items = pa.array(flat)
    for width in reversed(like.shape[1:]):
        items = pa.ListArray.from_arrays(np.arange(0, len(items) + 1, width, dtype=np.int32), items)
    offsets = np.cumsum([0, *(sizes // math.prod(like.shape[1:]))])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(missing))


def _arrays(column: pa.Array) -> list[Any]:
    """The reverse of `_tensors`."""
    is_valid = column.is_valid().to_pylist()
    if isinstance(column, pa.StructArray):
        fields = {field.name: _arrays(column.field(field.name)) for field in column.type}
        rows = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return [row if valid else None for row, valid in zip(rows, is_valid, strict=True)]
    if isinstance(column, pa.ListArray):
        return python_values(column)
    numbers = column.drop_null().to_numpy(zero_copy_only=False)
    each = (numbers[place, ...] for place in range(len(numbers)))
    return [next(each) if valid else numbers[:0] for valid in is_valid]
