"""Reads JSON Lines and JSON arrays of records, both as a stream."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import orjson

from stepline.formats import records
from stepline.formats.columns import ID, INPUT, InputColumns, LazyRecord, RecordError
from stepline.formats.records import MAX_RECORD_BYTES
from stepline.formats.results import json_id

_BLOCK = 1 << 16
_DEEPEST_CARRIED = 32
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()
# This table turns digits into 0 and all else but the point into a space. After it, one substring search finds any
# integer that may not fit 64 bits.
_DIGITS = bytes(ord("0") if byte in b"0123456789" else byte if byte in b"." else ord(" ") for byte in range(256))
_LONG_DIGITS = b"0" * 19
_LONG_INTEGER = b" " + _LONG_DIGITS


def parse_json(data: bytes) -> Any:
    """Parses JSON, with exact long integers and the NaN and Infinity that Python writes. Raises ValueError."""
    digits = data.translate(_DIGITS)
    # orjson would round a long integer to a float. The first search can skip ahead, and is many times quicker.
    if digits.find(_LONG_DIGITS) < 0 or _LONG_INTEGER not in digits:
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(data.decode())
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_jsonl(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    """Reads a record from each line. A file that turns out to be a JSON array is read as one."""
    with records.open_text(path) as file:
        scanner = _Scanner(file)
        is_array_of_records = scanner.take("[") and scanner.take("{")
    if is_array_of_records:
        return read_json(path, columns)
    return json_lines(records.numbered_lines(path), columns)


def json_lines(lines: Iterable[tuple[int, str]], columns: InputColumns) -> Iterator[LazyRecord]:
    for number, line in lines:
        if not line.isspace():
            yield number, partial(parse_json_record, line, columns), partial(carried_of_line, line, columns)


def read_json(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    """Reads an array of records or of bare inputs, or records one after another, as many tools write `.json`."""
    with records.open_text(path) as file:
        scanner = _Scanner(file)
        in_array = scanner.take("[")
        bare = in_array and scanner.peek() != "{"
        while scanner.peek() not in ("", "]"):
            line = scanner.line
            value, text = scanner.value()
            if line == 1 and not in_array and not scanner.peek() and _is_table_of_columns(value, columns):
                raise RecordError(
                    "it is one object with a whole column under each key, and a record for each query is needed; "
                    'from pandas, write it with to_json(orient="records")'
                )
            record = {columns.names[INPUT]: value} if bare and not isinstance(value, dict) else value
            yield line, partial(_parse_item, record, text, columns), partial(_carried, record, text, columns)
            if in_array and not scanner.take(","):
                break
        if (in_array and not scanner.take("]")) or scanner.peek():
            found = repr(scanner.peek()) if scanner.peek() else "the end of the file"
            raise RecordError(f"line {scanner.line}: not valid JSON: did not expect {found}")


def _is_table_of_columns(value: Any, columns: InputColumns) -> bool:
    """Whether it is what pandas' `to_json()` writes by default, or `to_dict("list")`, which has a list of ids."""
    places, parts = (columns.find(tuple(value)), list(value.values())) if isinstance(value, dict) else ({}, [])
    if INPUT not in places or not isinstance(inputs := parts[places[INPUT]], list | dict) or not inputs:
        return False
    if ID in places:
        return type(ids := parts[places[ID]]) is type(inputs) and len(ids) == len(inputs)
    return isinstance(inputs, dict) and all(map(str.isdigit, inputs))


def parse_json_record(line: str, columns: InputColumns) -> dict[str, Any]:
    """Parses one JSON record into its values by role."""
    line = line.removeprefix("\ufeff")  # Files joined with `cat` have a byte order mark at the start of each.
    try:
        record = parse_json(records.record_bytes(line))
    except json.JSONDecodeError as error:
        raise RecordError(f"not valid JSON: {error.msg} (column {min(error.pos, len(line.rstrip())) + 1})") from None
    except ValueError as error:
        raise RecordError(f"not valid JSON: {error}") from None
    return _select_fields(record, line, columns)


def _parse_item(record: Any, text: str, columns: InputColumns) -> dict[str, Any]:
    records.record_bytes(text)
    return _select_fields(record, text, columns)


def carried_of_line(line: str, columns: InputColumns) -> dict[str, Any]:
    try:
        return _carried(parse_json(line.removeprefix("\ufeff").encode()), line, columns)
    except ValueError:
        return {}


def _carried(record: Any, text: str, columns: InputColumns) -> dict[str, Any]:
    """A column that is nested too deeply for an output's format is carried as its JSON text."""
    if not isinstance(record, dict):
        return {}
    picked = columns.pick(record)
    if text.count("[") + text.count("{") <= _DEEPEST_CARRIED:
        return picked
    return {name: _flat_json(value) if _is_deep(value) else value for name, value in picked.items()}


def _is_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST_CARRIED):
        nested = (each for each in level if type(each) in (list, dict))
        if not (level := [item for each in nested for item in (each.values() if type(each) is dict else each)]):
            return False
    return True


def _flat_json(value: Any) -> str:
    try:
        return json.dumps(value)
    except RecursionError:
        return "(nested too deeply to be carried)"


def _select_fields(record: Any, text: str, columns: InputColumns) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise RecordError(f'a record is an object, such as {{"{columns.names[INPUT]}": ...}}')
    keys = tuple(record)
    places = columns.find(keys)
    picked = {role: record[keys[place]] for role, place in places.items()}
    if ID in picked:
        try:
            picked[ID] = json_id(picked[ID], keys[places[ID]], text)
        except RecursionError:
            raise RecordError("the id is longer than can be read, or the record is nested too deeply") from None
    if INPUT not in picked:
        picked[INPUT] = RecordError(columns.missing(INPUT, keys))
    return picked


class _Scanner:
    """Reads one JSON value at a time from a file, and counts lines.

    ijson cannot replace it: ijson refuses NaN and Infinity, and tells neither a value's line nor its size or text.
    """

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Returns the next character that is not white space, or an empty string at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        """Consumes the next character if it is `mark`, and returns whether it was."""
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> tuple[Any, str]:
        """Consumes the next value, and returns it with its text."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                # No token spans lines, so reading more cannot help if a line end follows the error.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise RecordError(f"line {line}: not valid JSON: {error.msg}") from None
            except (ValueError, RecursionError) as error:
                raise RecordError(f"line {self.line}: not valid JSON: {error}") from None
            else:
                # A number near the end of the text may go on: `1e+` reads as 1.
                if end + len("e+") < len(self._text) or not self._read_more():
                    text = self._text[self._at : end]
                    self._advance(end)
                    return value, text

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_RECORD_BYTES:
            raise RecordError(f"line {self.line}: {records.TOO_LARGE}, or mend its JSON")
        more = self._file.read(max(_BLOCK, held))  # Doubling keeps a large record's cost linear.
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
