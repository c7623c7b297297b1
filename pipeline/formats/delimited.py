"""CSV and TSV, as spreadsheets and scripts write them. Every cell stays text."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from stepline.formats.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    BadRecord,
    LazyRecord,
    Wanted,
    failing_record,
    normalize_name,
)
from stepline.formats.text import numbered_lines, record_bytes

_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 1 << 20
_SEPARATORS = ",;\t|"
# A table of one column has no separator, so the commas in its lines are text.
_NO_SEPARATOR = "\x1f"


class _Header(NamedTuple):
    last_line: int
    separator: str
    names: list[str]


class _Lines:
    """Lines for `csv.reader`. Those of a broken record can be put back, so a stray quote swallows no later row."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self._put_back: list[tuple[int, str]] = []
        self._size = 0
        self.record: list[tuple[int, str]] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        numbered = self._put_back.pop() if self._put_back else next(self._lines)
        self.record.append(numbered)
        self._size += len(numbered[1])
        if self._size > MAX_RECORD_BYTES:
            raise csv.Error(TOO_LARGE)
        return numbered[1]

    def start_record(self) -> None:
        self.record, self._size = [], 0

    def keep_first_line(self) -> tuple[int, str]:
        self._put_back += reversed(self.record[1:])
        return self.record[0]


def read_delimited(path: Path, columns: Wanted) -> Iterator[LazyRecord]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    numbered = numbered_lines(path)
    top = list(islice(numbered, _HEADER_WITHIN_LINES))
    if all(line.isspace() for _, line in top) and len(top) < _HEADER_WITHIN_LINES:
        return
    header = _find_header([line if len(line) <= _LONGEST_HEADER else "" for _, line in top], columns)
    parse = partial(_parse, columns.require(header.names), _width(header.names))
    # The header shows whether the space after a separator is layout or text.
    spaced = f"{header.separator} " in top[header.last_line - 1][1].strip()
    lines = _Lines(chain(top[header.last_line :], numbered))
    rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=spaced, strict=True)
    while True:
        lines.start_record()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            number, line = lines.keep_first_line()
            if len(line) > MAX_RECORD_BYTES:
                yield failing_record(number, TOO_LARGE)
            elif header.separator == "\t":  # Plain TSV has no quoting: its quotes are text.
                yield number, partial(parse, line.removesuffix("\n").split("\t"))
            else:
                yield failing_record(number, f'a quote is out of place ({error}); inside a quoted cell, write " as ""')
        else:
            if any(map(str.strip, cells)):
                yield lines.record[0][0], partial(parse, cells)


def _find_header(top: list[str], columns: Wanted) -> _Header:
    """The first row that names the most of the wanted columns, with whichever separator shows them."""
    candidates = []
    for start in range(len(top)):
        for separator in _SEPARATORS:
            rows = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
            names = next(rows)
            candidates.append(_Header(start + rows.line_num, separator if len(names) > 1 else _NO_SEPARATOR, names))

    def fit(header: _Header) -> tuple[bool, int, bool]:
        places = columns.find(tuple(dict.fromkeys(map(normalize_name, header.names))))
        # Where no row fits, the error should show one that looks like a header.
        return Wanted.INPUT in places, len(places), not places and len(header.names) > 1

    return max(candidates, key=fit)


def _parse(places: dict[str, int], width: int, cells: list[str]) -> dict[str, Any]:
    record_bytes("".join(cells[place] for place in places.values() if place < len(cells)))
    # An empty cell leaves a field unset, but is an id or an input like any other.
    record: dict[str, Any] = {
        role: cells[place]
        for role, place in places.items()
        if place < len(cells) and (cells[place].strip() or role in (Wanted.ID, Wanted.INPUT))
    }
    if _width(cells) > width or len(cells) <= places[Wanted.INPUT]:
        advice = "; put quotes around a cell that holds the separator" if len(cells) > width else ""
        record[Wanted.INPUT] = BadRecord(f"the row has {len(cells)} cells and the header has {width}{advice}")
    return record


def _width(cells: list[str]) -> int:
    """Without the empty cells that trailing separators leave."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
