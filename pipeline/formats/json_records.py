"""Reads JSON Lines and JSON arrays of records, both as a stream."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import orjson

from stepline.formats import records
from stepline.formats.records import ID, INPUT, MAX_RECORD_BYTES, InputColumns, LazyRecord, RecordError
from stepline.formats.results import json_id

_BLOCK = 1 << 16
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()
# This table turns digits into 0 and all else but the point into a space. After it, one substring search finds any
# integer that may not fit 64 bits.
_DIGITS = bytes(ord("0") if byte in b"0123456789" else byte if byte in b"." else ord(" ") for byte in range(256))
_LONG_INTEGER = b" " + b"0" * 19


def parse_json(data: bytes) -> Any:
    """Parses JSON, with exact long integers and the NaN and Infinity that Python writes. Raises ValueError."""
    digits = data.translate(_DIGITS)
    # orjson would round a long integer to a float. The first search can skip ahead, and is many times quicker.
    if _LONG_INTEGER[1:] not in digits or _LONG_INTEGER not in digits:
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
    lines = records.numbered_lines(path)
    return ((number, partial(parse_json_record, line, columns)) for number, line in lines if not line.isspace())


def read_json(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    """Reads an array of records or of bare inputs, or records one after another, as many tools write `.json`."""
    with records.open_text(path) as file:
        scanner = _Scanner(file)
        in_array = scanner.take("[")
        bare = in_array and scanner.peek() != "{"
        while scanner.peek() not in ("", "]"):
            line = scanner.line
            value, text = scanner.value()
            yield line, partial(_parse_item, value, text, bare, columns)
            if in_array and not scanner.take(","):
                break
        if (in_array and not scanner.take("]")) or scanner.peek():
            found = repr(scanner.peek()) if scanner.peek() else "the end of the file"
            raise RecordError(f"line {scanner.line}: not valid JSON: did not expect {found}")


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


def _parse_item(value: Any, text: str, bare: bool, columns: InputColumns) -> dict[str, Any]:
    records.record_bytes(text)
    return {INPUT: value} if bare and not isinstance(value, dict) else _select_fields(value, text, columns)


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
