"""Lines of text, and the format that has one query on each."""

import gzip
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from stepline.formats.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Entry, Wanted

_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"


def open_text(path: Path) -> IO[str]:
    """A byte that is not UTF-8 is let through, for `checked` to fail its record alone."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines with their ends. One past the limit is cut just beyond it, so it is never held whole."""
    with open_text(path) as file:
        read = partial(file.readline, MAX_RECORD_BYTES + 1)
        for number, line in enumerate(iter(read, ""), 1):
            if number == 1 and line.startswith(_UTF16_MARKS):
                raise BadRecord(_NOT_UTF8)
            rest = line
            while len(rest) > MAX_RECORD_BYTES and not rest.endswith("\n"):
                rest = read()
            yield number, line


def checked(text: str) -> bytes:
    """A record's bytes, if it is valid text within the limit."""
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise BadRecord(_NOT_UTF8) from None
    if len(data) > MAX_RECORD_BYTES:
        raise BadRecord(TOO_LARGE)
    return data


def read_txt(path: Path, wanted: Wanted) -> Iterator[Entry]:
    for number, line in numbered_lines(path):
        if not line.isspace():
            yield number, partial(_parse, line)


def _parse(line: str) -> dict[str, Any]:
    checked(line)
    return {Wanted.INPUT: line.rstrip(" \t\n")}
