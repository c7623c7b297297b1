"""Reads CSV and TSV, as spreadsheets and scripts write them. Every cell stays text.

There are two kinds of TSV. Excel and pandas quote cells as in CSV, so a cell may hold tabs and line breaks. Plain TSV,
the form of most text corpora, has one row on each line, and its quotes are text. A file does not say which it is, so
`_Table` works that out from its rows. Tables with `|` between their cells also come in both kinds.
"""

import csv
import re
from array import array
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from stepline.formats import records
from stepline.formats.columns import ID, INPUT, InputColumns, LazyRecord, RecordError, normalize_name
from stepline.formats.records import MAX_RECORD_BYTES, Renumbered
from stepline.runtime.number_text import DECIMAL_COMMA, AmbiguousNumber

_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 1 << 20
_SEPARATORS = ",;\t|"
# A table of one column has no separator, so the commas in its lines are text. No decoded file holds this character.
_NO_SEPARATOR = "\ud800"
# Quoted or plain is decided by this many rows with quotes, if one kind's signs outnumber the other's by this factor.
_ROWS_SAMPLED = 1000
_CLEAR_MAJORITY = 10
_TOO_MANY_CELLS = "; put quotes around a cell that holds the separator, or name every column, even one of row names"


class _Header(NamedTuple):
    last_line: int
    separator: str
    names: list[str]


def read_delimited(path: Path, columns: InputColumns) -> Iterator[LazyRecord]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = islice(records.numbered_lines(path), _HEADER_WITHIN_LINES)
    top = [line if len(line) <= _LONGEST_HEADER else "" for _, line in lines]
    if len(top) == _HEADER_WITHIN_LINES or not all(map(str.isspace, top)):
        header = _find_header(top, columns)
        yield from _Table(path, header, top[header.last_line - 1], columns)


def _find_header(top: list[str], columns: InputColumns) -> _Header:
    """Finds the first row that names the most of the job's columns, with whichever separator shows them."""
    candidates = []
    for start in range(len(top)):
        for separator in _SEPARATORS:
            rows = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
            names = next(rows)
            candidates.append(_Header(start + rows.line_num, separator if len(names) > 1 else _NO_SEPARATOR, names))

    def fit(header: _Header) -> tuple[bool, int, bool]:
        places = columns.find(tuple(dict.fromkeys(map(normalize_name, header.names))))
        # Where no row fits, the error should show one that looks like a header.
        return INPUT in places, len(places), not places and len(header.names) > 1

    return max(candidates, key=fit)


class _Lines:
    """The lines that `csv.reader` reads. A row's lines can be put back, so a stray quote swallows no later row."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self._put_back: list[tuple[int, str]] = []
        self._size = 0
        self.row: list[str] = []
        """The lines of the row that was read last."""
        self.number = 0
        """The number of that row's first line."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        number, line = self._put_back.pop() if self._put_back else next(self._lines)
        if not self.row:
            self.number, self._size = number, 0
        self.row.append(line)
        self._size += len(line)
        if self._size > MAX_RECORD_BYTES:
            raise csv.Error(records.TOO_LARGE)
        return line

    def keep_first_line(self) -> None:
        """Ends the row after its first line, and puts the others back."""
        self._put_back += reversed(list(enumerate(self.row[1:], self.number + 1)))
        del self.row[1:]


class _Table:
    """The rows under a header."""

    def __init__(self, path: Path, header: _Header, header_line: str, columns: InputColumns) -> None:
        self._path, self._header, self._places = path, header, columns.require(header.names)
        self._separator, self._width = header.separator, _width(header.names)
        self._carried = columns.carried(tuple(map(str.strip, header.names[: self._width])))
        self._used = sorted({*self._places.values(), *self._carried.values()})
        self._may_be_empty = {ID, INPUT, *columns.read}
        # The header shows whether the space after a separator is layout or text.
        self._is_spaced = f"{header.separator} " in header_line.strip()
        self._header_is_quoted = header_line.startswith('"')
        is_tsv_column = header.separator == _NO_SEPARATOR and path.name.lower().endswith((".tsv", ".tsv.gz"))
        self._may_be_plain = header.separator in "\t|" or is_tsv_column

    def __iter__(self) -> Iterator[LazyRecord]:
        """Yields a record for each row, except for blank lines and the empty rows that spreadsheets leave.

        Without an id column, a row's position is its id. An empty row then counts as it does for other readers, unless
        only empty rows follow it.
        """
        has_ids = ID in self._places
        empty_rows = array("q")  # Their line numbers, until a row with content follows.
        for lines, cells in self._rows():
            if isinstance(cells, csv.Error):
                cells_or_none = self._split(lines.row[0]) if self._may_be_plain else []
                load = partial(self._misquoted, lines.row[0], cells)
                record: LazyRecord = lines.number, load, partial(self._pick, cells_or_none)
            elif self._may_be_plain and '"' in lines.row[0] and self._is_plain(lines, cells):
                bind = Renumbered if len(lines.row) > 1 or not any(map(str.strip, cells)) else partial
                lines.keep_first_line()
                record = self._record(lines.number, self._split(lines.row[0]), bind)
            elif any(map(str.strip, cells)):
                record = self._record(lines.number, cells, partial)
            elif has_ids or (len(cells) < 2 and records.is_blank(lines.row[0])):
                continue
            elif not any(cells) and '"' not in lines.row[0]:
                empty_rows.append(lines.number)
                continue
            else:
                record = self._record(lines.number, cells, Renumbered)
            if empty_rows:
                yield from (self._record(number, [""] * self._width, Renumbered) for number in empty_rows)
                del empty_rows[:]
            yield record

    def _record(self, line: int, cells: list[str], bind: type[partial[Any]]) -> LazyRecord:
        return line, bind(self._parse, cells), partial(self._pick, cells)

    def _pick(self, cells: list[str]) -> dict[str, str]:
        return {name: cells[place] for name, place in self._carried.items() if place < len(cells)}

    def _rows(self) -> Iterator[tuple[_Lines, list[str] | csv.Error]]:
        """Reads the rows as CSV. Where a quote is out of place, it yields the error and goes on with the next line."""
        lines = _Lines(islice(records.numbered_lines(self._path, newline=""), self._header.last_line, None))
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=self._is_spaced, strict=True)
        while True:
            lines.row = []
            try:
                yield lines, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                lines.keep_first_line()
                yield lines, error

    def _misquoted(self, line: str, error: csv.Error) -> dict[str, Any]:
        if len(line) > MAX_RECORD_BYTES:
            raise RecordError(records.TOO_LARGE)
        if self._may_be_plain:
            return self._parse(self._split(line))
        raise RecordError(f'a quote is out of place ({error}); inside a quoted cell, write " as ""')

    def _is_plain(self, lines: _Lines, cells: list[str]) -> bool:
        """Whether the quotes of a row that is valid CSV are text. It never guesses how many rows there are."""
        if self._kind == "quoted" or not self._fits_plain(lines.row, cells):
            return False
        if self._kind is None and len(lines.row) > 1:
            raise RecordError(
                f"line {lines.number}: a quote opens here and closes on line {lines.number + len(lines.row) - 1}, so "
                "these lines could be one row with a quoted cell, or several rows whose quotes are text; "
                "save the table as comma-separated .csv, or as .jsonl"
            )
        return self._kind == "plain"

    def _fits_plain(self, row: list[str], cells: list[str]) -> bool:
        """Whether the lines on which a quoted row starts and ends are also well-formed rows of a plain table."""
        # Quotes around several rows of a table would hold some of their separators.
        if len(row) > 1 and self._width > 1 and not any(self._separator in cell for cell in cells):
            return False
        return self._fits(self._split(row[0])) and self._fits(self._split(row[-1]))

    @cached_property
    def _kind(self) -> Literal["quoted", "plain"] | None:
        """The kind of table that its rows with quotes show it to be, if they do. It takes a pass of its own."""
        quoted_cell = re.compile(f'(?<![^{self._separator}]) *"(?:[^"]++|"")*+"')
        quoted, plain = int(self._header_is_quoted), 0
        with_quotes = ((lines.row, cells) for lines, cells in self._rows() if '"' in lines.row[0])
        for row, cells in islice(with_quotes, _ROWS_SAMPLED):
            # A program that quotes cells writes valid CSV, and quotes each cell that holds a quote.
            if isinstance(cells, csv.Error) or '"' in quoted_cell.sub("", "".join(row)):
                plain += 1
            elif any('"' in cell for cell in cells) or not self._fits_plain(row, cells):
                quoted += 1
            elif len(cells) != len(self._header.names) == len(self._split(row[0])):
                plain += 1  # The quotes open in one column and close in another.
        return "plain" if plain > _CLEAR_MAJORITY * quoted else "quoted" if quoted > _CLEAR_MAJORITY * plain else None

    def _split(self, line: str) -> list[str]:
        """Returns a line's cells, with its quotes as text."""
        cells = line.rstrip("\r\n").split(self._separator)
        return [cell.lstrip(" ") for cell in cells] if self._is_spaced else cells

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) > self._places[INPUT] and _width(cells) <= self._width

    def _parse(self, cells: list[str]) -> dict[str, Any]:
        places = self._places
        records.record_bytes("".join(cells[place] for place in self._used if place < len(cells)))
        # An empty cell leaves a field unset, but is an id, an input or a prompt's text like any other.
        record: dict[str, Any] = {
            role: cells[place]
            for role, place in places.items()
            if place < len(cells) and (cells[place].strip() or role in self._may_be_empty)
        }
        if not self._fits(cells):
            advice = _TOO_MANY_CELLS if len(cells) > self._width else ""
            record[INPUT] = RecordError(f"the row has {len(cells)} cells and the header has {self._width}{advice}")
        elif self._width > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == self._header.names:
            record[INPUT] = RecordError("the row repeats the header, as in joined files; give them as separate inputs")
        elif self._separator == ";" and DECIMAL_COMMA.fullmatch(record[INPUT]):
            # Spreadsheets use semicolons in just the countries that write decimals with a comma.
            record[INPUT] = AmbiguousNumber(record[INPUT])
        return record


def _width(cells: list[str]) -> int:
    """Counts a row's cells, without the empty ones that trailing separators leave."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
