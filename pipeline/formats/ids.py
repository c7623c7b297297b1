"""Turns the ids of an input file into JSON values. An id loses nothing on the way, and different ids stay different."""

import json
from datetime import date, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from stepline.formats.results import RawJson, to_json

_HEX = "hex:"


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
