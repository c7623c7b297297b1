"""A query's result, and how it is written as JSON. An id loses nothing on its way from the input to the output."""

import json
import re
from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import orjson

from stepline.formats.half_json import FEWEST_VALUES, HALF_TYPES, half_json

_STRING_OR_NON_FINITE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')
_HEX = "hex:"
_USUAL_TYPES = frozenset(map(np.dtype, (np.int64, np.float32)))


class RawJson:
    """A JSON value that is kept as its text, because Python would write it differently: the id `1.10`, for example."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class Result(NamedTuple):
    """One record of the output: a query's id, with its output or its error."""

    id: Any
    output: Any = None
    """A JSON value, an array or a dict of arrays."""
    truncated: bool = False
    error: str | None = None
    values: Mapping[str, Any] = {}
    """The values of the carried stages, in the forms of `output`."""
    columns: Mapping[str, Any] = {}
    """The carried columns of the input."""


def result_json(result: Result) -> bytes:
    query_id, output, truncated, error, values, columns = result
    rest = b",%b" % to_json(as_dict(columns))[1:-1] if columns else b""
    for name in values:
        rest += b",%b:%b" % (to_json(name), to_json(values[name]))
    if error is not None:
        return b'{"id":%b,"error":%b%b}' % (to_json(query_id), to_json(error), rest)
    if truncated:
        rest += b',"truncated":true'
    return b'{"id":%b,"output":%b%b}' % (to_json(query_id), to_json(output), rest)


def as_dict(columns: Mapping[str, Any]) -> dict[str, Any]:
    return columns if type(columns) is dict else dict(columns.items())


def to_json(value: Any) -> bytes:
    """Writes strict JSON, in which NaN and the infinities become the strings "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, np.ndarray):
        if value.size >= FEWEST_VALUES and value.ndim <= 2 and value.dtype in HALF_TYPES:
            return half_json(value, _array_json)
        return _array_json(portable_array(value))
    try:
        data = orjson.dumps(value)
        # orjson writes NaN and the infinities as null.
        if isinstance(value, (str, int)) or not (nulls := data.count(b"null")) or value is None:
            return data
        if type(value) is dict and nulls == [*filterfalse(None, value.values())].count(None):
            return data
    except orjson.JSONEncodeError:  # Also for an integer past 64 bits, and half a surrogate pair.
        if isinstance(value, RawJson):
            return value.text.encode()
        if is_array_dict(value):
            return _json_by_item(value)
    try:
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    except TypeError:
        return _json_by_item(value)
    return _STRING_OR_NON_FINITE.sub(lambda found: found[1] or f'"{found[0]}"', text).encode(errors="backslashreplace")


def _json_by_item(value: Any) -> bytes:
    """Writes a container whose items no JSON library knows. Any other unknown value is written as its text."""
    if isinstance(value, dict):
        return b"{%b}" % b",".join(b"%b:%b" % (to_json(str(name)), to_json(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(map(to_json, value))
    return to_json(str(value))


def is_array_dict(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), np.ndarray)


def portable_array(array: np.ndarray) -> np.ndarray:
    """Converts to types that every reader knows: 16-bit floats to float32, complex numbers to `[real, imaginary]`."""
    if array.dtype in _USUAL_TYPES and array.flags.c_contiguous:
        return array
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    is_half = array.itemsize == 2 and array.dtype.kind not in "iu"
    return np.asarray(array, np.float32 if is_half else array.dtype.newbyteorder("="), order="C")


def _array_json(array: np.ndarray) -> bytes:
    data = orjson.dumps(array if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind != "f" or b"n" not in data:
        return data
    # orjson wrote null for each of these, in this order.
    names = tuple(json.dumps(number).encode() for number in array[~np.isfinite(array)].tolist())
    return data.replace(b"null", b'"%b"') % names


def _spelled(kind: type[int | float], text: str) -> Any:
    number = kind(text)
    return number if to_json(number) == text.encode() else RawJson(text)


_KEEPS_SPELLING = json.JSONDecoder(parse_int=partial(_spelled, int), parse_float=partial(_spelled, float))


def json_id(value: Any, key: str, record_text: str) -> Any:
    """The id of a JSON record, with its numbers as the record spells them. As floats, `1.10` and `1.1` are one id.

    `value` is what the record's `key` was parsed to. It is returned itself if it would be written the same way.
    """
    if type(value) is str or (type(value) is int and value != 0):  # 0 may have been -0.
        return value
    quoted_key = f'"{key}"'
    if record_text.count(quoted_key) == 1 and "\\" not in record_text:
        # This must be the id's key, so the input, which may be large, need not be parsed again.
        exact = _KEEPS_SPELLING.raw_decode(record_text.partition(quoted_key)[2].lstrip(": \t\r\n"))[0]
    else:
        exact = _KEEPS_SPELLING.decode(record_text)[key]
    return value if exact == value else RawJson(to_json(exact).decode())


def table_id(value: Any) -> Any:
    """The id of a row of Parquet or of an array, whose types JSON may lack: bytes, decimals, times and UUIDs."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return table_id(value[()])
    if isinstance(value, list | tuple | np.ndarray):
        return [table_id(item) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: table_id(item) for key, item in value.items()}
        return table_id(list(value.items()))
    if isinstance(value, np.generic):
        return _numpy_id(value)
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.isprintable() and not text.startswith(_HEX) else _HEX + value.hex()
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else format(value, "f")
    return str(value)


def _numpy_id(value: np.generic) -> Any:
    if isinstance(value, np.float16 | np.float32):
        return float(str(value))  # The shortest digits that tell it apart: 0.1, and not 0.10000000149011612.
    item = value.item()
    # Python has no type for a long double, nor for nanoseconds, which `item` gives as a bare integer.
    is_time = isinstance(value, np.datetime64 | np.timedelta64)
    if isinstance(item, np.generic) or (is_time and not isinstance(item, date | timedelta | None)):
        return str(value)
    return table_id(item)
