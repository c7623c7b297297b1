"""What the readers of all input formats share: lines of text and their limits. It also reads `.txt`."""

import gzip
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from stepline.config.schema import STANDARD_STREAM
from stepline.formats.columns import INPUT, InputColumns, LazyRecord, RecordError

MAX_RECORD_BYTES = 64 * 1024 * 1024
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it"
_NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")


class Renumbered(partial[dict[str, Any]]):
    """The parsing function of a record that stepline 0.3.0 skipped, or merged with the next.

    Job folders store row numbers, and from such a record on, those of 0.3.0 mean other records.
    """


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Opens UTF-8 text. Invalid bytes are let through, so that `record_bytes` can fail just their record."""
    if path == STANDARD_STREAM:
        return open(0, encoding="utf-8-sig", errors="surrogateescape", newline=newline, closefd=False)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline=newline)


def numbered_lines(path: Path, newline: str | None = None) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A line over the size limit is cut just past it, to bound memory."""
    with open_text(path, newline) as file:
        read = partial(file.readline, MAX_RECORD_BYTES + 1)
        for number, line in enumerate(iter(read, ""), 1):
            if number == 1 and line.startswith(_UTF16_MARKS):
                raise RecordError(_NOT_UTF8)
            rest = line
            while len(rest) > MAX_RECORD_BYTES and not rest.endswith(("\n", "\r")):
                rest = read()
            yield number, line


def is_blank(line: str) -> bool:
    """Whether a line has only spaces and tabs. Other white space, such as a no-break space, is text."""
    return not line.strip(" \t\r\n")


def record_bytes(text: str) -> bytes:
    """Encodes a record. Raises RecordError if it was not valid UTF-8 or is over the size limit."""
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise RecordError(_NOT_UTF8) from None
    if len(data) > MAX_RECORD_BYTES:
        raise RecordError(TOO_LARGE)
    return data


def read_txt(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    return text_lines(numbered_lines(path), columns)


def text_lines(lines: Iterable[tuple[int, str]], columns: InputColumns) -> Iterator[LazyRecord]:
    for number, line in lines:
        if not is_blank(line):
            record = {INPUT: line.rstrip(" \t\n")}
            bind = Renumbered if line.isspace() else partial
            yield number, bind(_parse_line, line, record), partial(columns.pick_roles, record)


def _parse_line(line: str, record: dict[str, Any]) -> dict[str, Any]:
    record_bytes(line)
    return record
