"""Converts Parquet cells to Python values. A value's Python type depends on its column's type, and never on the cell.

pyarrow's `as_py` does most of it. It is replaced where it is slow (lists of numbers), unnatural (maps and tensors), or
dependent on whether pandas is installed (nanoseconds).
"""

import re
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

Converter = Callable[[pa.Scalar], Any]
"""Converts one cell. It raises ValueError, OverflowError or an ArrowException if Python has no such value."""

_AS_PY: Converter = methodcaller("as_py")
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_NUMBER_ARRAYS = (pa.IntegerArray, pa.FloatingPointArray, pa.BooleanArray)


def converter(kind: pa.DataType, is_id: bool, in_list: bool = False) -> Converter:
    """Returns the converter for cells of this type. Lists of numbers become arrays, except in an id or another list."""
    child = partial(converter, is_id=is_id, in_list=in_list)
    convert: Converter
    if isinstance(kind, pa.FixedShapeTensorType):
        convert = methodcaller("to_numpy")
    elif isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type):
        convert = partial(_storage, child(kind.storage_type))
    elif isinstance(kind, pa.MapType):
        convert = partial(_map, child(kind.key_type), child(kind.item_type), pa.types.is_nested(kind.key_type))
    elif isinstance(kind, pa.StructType):
        fields = {field.name: child(field.type) for field in kind}
        if len(fields) < kind.num_fields or all(each is _AS_PY for each in fields.values()):
            return _AS_PY  # It refuses a struct in which a name repeats.
        convert = partial(_struct, fields)
    elif isinstance(kind, _LIST_TYPES) and _holds_numbers(kind) and not (in_list or is_id):
        convert = _list_of_numbers
    elif isinstance(kind, _LIST_TYPES):
        if (item := child(kind.value_type, in_list=True)) is _AS_PY:
            return _AS_PY
        convert = partial(_list, item)
    elif getattr(kind, "unit", None) == "ns":
        convert = partial(_nanoseconds, is_id)
    elif is_id and kind in (pa.float16(), pa.float32()):
        convert = partial(_narrow_float, np.float16 if kind == pa.float16() else np.float32)
    else:
        return _AS_PY
    return lambda cell: convert(cell) if cell.is_valid else None


def _holds_numbers(kind: pa.DataType) -> bool:
    while isinstance(kind, _LIST_TYPES):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _storage(convert: Converter, cell: pa.ExtensionScalar) -> Any:
    return convert(cell.value)


def _struct(fields: dict[str, Converter], cell: pa.StructScalar) -> dict[str, Any]:
    return {name: convert(cell[index]) for index, (name, convert) in enumerate(fields.items())}


def _list(convert: Converter, cell: pa.ListScalar) -> list[Any]:
    return list(map(convert, cell.values))


def _narrow_float(dtype: type[np.floating[Any]], cell: pa.Scalar) -> np.floating[Any]:
    return dtype(cell.as_py())


def _map(key: Converter, item: Converter, keys_are_nested: bool, cell: pa.MapScalar) -> Any:
    """Returns a dict, or a list of pairs where the keys are lists or structs, which no dict can have."""
    pairs = list(zip(map(key, cell.values.field(0)), map(item, cell.values.field(1)), strict=True))
    if keys_are_nested:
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
    return np.fromiter(map(converter(cell.type.value_type, is_id=False), cell.values), object)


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
