"""Reads lines of text for all text formats, and `.txt` files, which have one query on each line."""

import gzip
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE, InputColumns, LazyRecord, RecordError, Renumbered

_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Opens UTF-8 text. Invalid bytes are let through, so that `record_bytes` can fail just their record."""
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
    """Encodes a record. Raises BadRecord if it was not valid UTF-8 or is over the size limit."""
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise RecordError(_NOT_UTF8) from None
    if len(data) > MAX_RECORD_BYTES:
        raise RecordError(TOO_LARGE)
    return data


def read_txt(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    for number, line in numbered_lines(path):
        if not line.isspace():
            yield number, partial(_parse, line)
        elif not is_blank(line):
            yield number, Renumbered(_parse, line)


def _parse(line: str) -> dict[str, Any]:
    record_bytes(line)
    return {InputColumns.INPUT: line.rstrip(" \t\n")}
