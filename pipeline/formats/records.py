"""What the readers of all input formats share: records, their columns, and lines of text. It also reads `.txt`."""

import gzip
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from stepline.config import Config

MAX_RECORD_BYTES = 64 * 1024 * 1024
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it"
_NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")

ID, INPUT = "<id>", "<input>"
"""The roles of two columns. The role of any other is the name of a per-query field, which cannot look like these."""

LazyRecord = tuple[int | None, Callable[[], dict[str, Any]]]
"""A record that is not yet parsed: its line number, if the format has lines, and a function that parses it.

Parsing is put off so that counting and skipping records is cheap. The function returns the record's values by role,
and is valid until the reader moves on. If the id can be read but the input cannot, the input is a `RecordError`.
"""


class RecordError(Exception):
    """Something cannot be read. From a `LazyRecord` it fails that record, and from a reader the whole file."""


class Renumbered(partial[dict[str, Any]]):
    """The parsing function of a record that stepline 0.3.0 skipped, or merged with the next.

    Job folders store row numbers, and from such a record on, those of 0.3.0 mean other records.
    """


class InputColumns:
    """The columns that a job reads, and where to find them in a header. `names` maps each role to a column's name."""

    def __init__(self, config: Config) -> None:
        fields = [name for stage in config.stages for name in stage.context]
        if any(stage.max_steps for stage in config.stages):
            fields.append("max_steps")
        self.names = {ID: config.fields.id, INPUT: config.fields.input} | {name: name for name in fields}
        self._id_is_required = config.fields.id != "id"
        self.find = lru_cache(maxsize=64)(self._find)

    def _find(self, header: tuple[str, ...]) -> dict[str, int]:
        """Maps each role to its index in `header`. Letter case and spacing matter only where two names match."""
        places = {}
        normalized = [normalize_name(name) for name in header]
        for role, name in self.names.items():
            alike = [place for place, each in enumerate(normalized) if each == normalize_name(name)]
            matches = [place for place in alike if header[place] == name] or alike
            if len(matches) > 1:
                raise RecordError(f"{len(matches)} columns are called {name!r}; keep one")
            if matches:
                places[role] = matches[0]
        return places

    def require(self, header: Sequence[str]) -> dict[str, int]:
        """Like `find`, but raises if a required column is absent, since no row of such a table could be read."""
        places = self.find(tuple(header))
        if INPUT not in places:
            raise RecordError(self.missing(INPUT, header))
        if self._id_is_required and ID not in places:
            raise RecordError(self.missing(ID, header))
        return places

    def missing(self, role: str, header: Iterable[str]) -> str:
        """The error message for a column that `header` lacks."""
        found = ", ".join(repr(name[:40]) for name in list(header)[:10]) or "none"
        return (
            f"no field is called {self.names[role]!r} (found {found}); "
            f"name the right one in the config, as `fields: {{{role.strip('<>')}: NAME}}`"
        )


def normalize_name(name: str) -> str:
    """Turns a name such as `Max Steps` into `max_steps`."""
    return "_".join(name.replace("-", " ").split()).casefold()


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
    """Encodes a record. Raises RecordError if it was not valid UTF-8 or is over the size limit."""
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
            yield number, partial(_parse_line, line)
        elif not is_blank(line):
            yield number, Renumbered(_parse_line, line)


def _parse_line(line: str) -> dict[str, Any]:
    record_bytes(line)
    return {INPUT: line.rstrip(" \t\n")}
