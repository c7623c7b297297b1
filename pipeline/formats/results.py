"""A query's result, and how it is written as JSON."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import orjson

_STRING_OR_NON_FINITE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')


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


def result_json(result: Result) -> bytes:
    if result.error is not None:
        return b'{"id":%b,"error":%b}' % (to_json(result.id), to_json(result.error))
    truncated = b',"truncated":true' if result.truncated else b""
    return b'{"id":%b,"output":%b%b}' % (to_json(result.id), to_json(result.output), truncated)


def to_json(value: Any) -> bytes:
    """Writes strict JSON, in which NaN and the infinities become the strings "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, np.ndarray):
        return _array_json(portable_array(value))
    if isinstance(value, RawJson):
        return value.text.encode()
    if is_array_dict(value):
        return _json_by_item(value)
    try:
        data = orjson.dumps(value)
        if b"null" not in data or isinstance(value, str):
            return data
    except orjson.JSONEncodeError:  # An integer past 64 bits, half a surrogate pair, or RawJson.
        pass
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
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    is_half = array.itemsize == 2 and array.dtype.kind not in "iu"
    return np.asarray(array, np.float32 if is_half else None, order="C")


def _array_json(array: np.ndarray) -> bytes:
    data = orjson.dumps(array if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind != "f" or b"n" not in data:
        return data
    # orjson wrote null for each of these, in this order.
    names = tuple(json.dumps(number).encode() for number in array[~np.isfinite(array)].tolist())
    return data.replace(b"null", b'"%b"') % names
