"""A job's input: it reads each file by its format, and turns the records into requests."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.formats.columns import ID, INPUT, InputColumns, LazyRecord, RecordError
from stepline.formats.json_records import json_lines
from stepline.formats.paths import AUDIO, InputPath, find_inputs
from stepline.formats.records import Renumbered, numbered_lines, text_lines
from stepline.runtime.number_text import AmbiguousNumber, NumberColumn
from stepline.runtime.request import Request

SAMPLES = 64
RUN_AGAIN = "the same command runs what is missing, and writes the output"
_SAMPLED_RECORDS = 1000
_CARRIED_AT_ONCE = 32
_READ_ERRORS = (RecordError, OSError, EOFError, ValueError, zlib.error)

# Readers are imported when they are needed, since pyarrow is slow to import.
_READERS = {
    ".jsonl": "json_records.read_jsonl",
    ".ndjson": "json_records.read_jsonl",
    ".json": "json_records.read_json",
    ".csv": "delimited.read_delimited",
    ".tsv": "delimited.read_delimited",
    ".txt": "records.read_txt",
    ".parquet": "parquet_input.read_parquet",
    ".npz": "arrays.read_npz",
    ".safetensors": "arrays.read_safetensors",
}


class Record(Request):
    """The request of one of the input's records."""

    has_own_id = False
    key = b""
    """Tells it from every record whose result may differ; see `job/keys.py`."""


class _OpenFile(NamedTuple):
    name: str
    numbers: NumberColumn
    is_audio: bool


Entry = tuple[_OpenFile, int, LazyRecord]
"""A record that is not yet parsed, with its file and its number there."""


class InputFiles:
    """The files of a job's input. Their records are numbered from 0, malformed ones included, and these are its rows.

    Nothing is kept in memory, so each pass over the records reads the files again.
    """

    def __init__(self, config: Config, files: list[InputPath] | None = None, one_pass: bool = False) -> None:
        """Unless `one_pass`, what a pipe has given is kept, for the commands that read their sample more than once."""
        self.files = find_inputs(config) if files is None else files
        self.has_pipe = any(file.is_pipe for file in self.files)
        self.is_one_file = [file.path for file in self.files] == list(map(str, config.inputs)) and len(self.files) == 1
        self.columns = InputColumns(config)
        self._config, self._one_pass = config, one_pass
        self.damage: dict[str, int] = {}
        """For each file that a pass could not read to its end, by its path, the records that it could."""
        self._lengths: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return InputFiles, (self._config, self.files), {"_lengths": self._lengths}

    def __str__(self) -> str:
        return ", ".join(map(str, self._config.inputs[:3])) + (", ..." if len(self._config.inputs) > 3 else "")

    def entries(self) -> Iterator[Entry]:
        """Raises PipelineError if a file has more or fewer records than in an earlier pass, since rows would shift."""
        for file in self.files:
            opened = _OpenFile(file.name, NumberColumn(partial(self._first_texts, file)), file.ending in AUDIO)
            number, length = -1, self._lengths.get(file.path, math.inf)
            for number, record in enumerate(self._read_to_damage(file)):
                if number >= length:
                    break
                yield opened, number, record
            if not opened.is_audio and self._lengths.setdefault(file.path, number + 1) != number + 1:
                raise PipelineError(f"{file.path} changed while the job ran, or could not be read again; {RUN_AGAIN}")

    def count(self, most: int | None = None) -> int:
        return sum(1 for _ in islice(self.entries(), most))

    def parse(self, row: int, entry: Entry) -> Record:
        """Returns the record's request, which has failed already if the record is malformed."""
        file, number, (line, load, _) = entry
        try:
            values = load()
        except RecordError as error:
            values = {INPUT: error}
        value, has_own_id = values.pop(INPUT), ID in values
        # With the file's name in it, an id stays the same when other files are added, and so do its random draws.
        query_id = values.pop(ID) if has_own_id else number if self.is_one_file else f"{file.name}#{number}"
        fields = values and {name: each for name, each in values.items() if each is not None}
        if type(value) is str and file.numbers.is_ambiguous(value):
            value = AmbiguousNumber(value)
        record = Record(value, query_id, fields, row=row)
        record.has_own_id = has_own_id
        if problem := self.columns.problem(value, fields):
            place = f"row {number}" if line is None else f"line {line}"
            record.input = None
            record.fail(f"input: {'' if self.is_one_file else f'{file.name}: '}{place}: {problem}", refused=True)
        return record

    def carried(self, rows: range) -> Iterator[Mapping[str, Any]]:
        """For each of these rows, the input columns that its result carries."""
        found = (cells() for _, _, (_, _, cells) in islice(self.entries(), rows.start, rows.stop, rows.step))
        # Several at a time take a quarter less time, since the parser's code stays in the processor's cache.
        return chain.from_iterable(iter(lambda: list(islice(found, _CARRIED_AT_ONCE)), []))

    def portable(self, path: str) -> str:
        """A path that stays the same when the config's folder is moved."""
        return path.removeprefix(f"{self._config.folder}/")

    def queries(self, on_malformed: Callable[[Record], object] = id) -> Iterator[Record]:
        """Yields the well-formed records. Raises SetupError if there are only malformed ones."""
        first_error, found = None, False
        for row, entry in enumerate(self.entries()):
            parsed = self.parse(row, entry)
            if parsed.error is None:
                found = True
                yield parsed
            else:
                on_malformed(parsed)
                first_error = first_error or str(parsed.error).removeprefix("input: ")
        if first_error and not found:
            raise SetupError(f"no record of {self} can be read; {first_error}")

    def check_names(self) -> None:
        """Raises SetupError if the config uses a name that is no column, or both a column and a stage."""
        if self.columns.uses_names:
            for row, (_, _, (_, _, cells)) in enumerate(islice(self.entries(), SAMPLES if self.has_pipe else None)):
                cells()
                if row >= _SAMPLED_RECORDS and not self.columns.unseen():
                    break
            self.columns.refuse_bad_names(str(self))

    def first_renumbered_row(self) -> int | None:
        """The first row that is another record than in stepline 0.3.0, or None if all rows are the same."""
        if self.files[0].ending not in (".csv", ".tsv", ".txt"):
            return None
        return next((row for _, row, (_, load, _) in self.entries() if isinstance(load, Renumbered)), None)

    def _read_to_damage(self, file: InputPath) -> Iterator[LazyRecord]:
        """The unreadable rest of a file is one malformed record, or a SetupError if there is no other file."""
        number = -1
        try:
            for number, record in enumerate(self._read(file)):  # noqa: B007
                yield record
        except _READ_ERRORS as error:
            if self.is_one_file:
                raise SetupError(f"cannot read {file.path}: {error}") from None
            self.damage[self.portable(file.path)] = number + 1
            reason = error.strerror if isinstance(error, OSError) and error.strerror else error
            yield None, {INPUT: RecordError(f"the file cannot be read from here on: {reason}")}.copy, dict

    def _read(self, file: InputPath) -> Iterator[LazyRecord]:
        if file.ending in AUDIO:
            return iter([self.columns.bare(None, file.path, file.name)])
        if file.is_pipe:
            lines = numbered_lines(Path(file.path)) if self._one_pass else copy.copy(_kept_lines(Path(file.path)))
            return (text_lines if file.ending == ".txt" else json_lines)(lines, self.columns)
        module, function = _READERS[file.ending].split(".")
        read: Callable[..., Iterator[LazyRecord]] = getattr(import_module(f"stepline.formats.{module}"), function)
        return read(Path(file.path), self.columns)

    def _first_texts(self, file: InputPath) -> Iterator[str]:
        """Always from the file's start, so that a shard or a resumed job reads each cell the same way."""
        with suppress(*_READ_ERRORS):
            for _, load, _ in () if file.is_pipe else islice(self._read(file), _SAMPLED_RECORDS):
                with suppress(RecordError):
                    if isinstance(value := load()[INPUT], str):
                        yield value


@cache
def _kept_lines(pipe: Path) -> Iterator[tuple[int, str]]:
    """Each copy of this iterator starts from the pipe's first line."""
    return tee(numbered_lines(pipe), 1)[0]


def read_queries(
    config: Config, limit: int | None = SAMPLES, notify: Callable[[str], None] = lambda note: None
) -> list[Request]:
    """Returns the input's first well-formed queries; by default, as many as `Runtime.start` needs as samples.

    `notify` hears of the files and records that were passed over.
    """
    count, first = 0, ""

    def pass_over(record: Record) -> None:
        nonlocal count, first
        count, first = count + 1, first or str(record.error).removeprefix("input: ")

    (source := InputFiles(config, find_inputs(config, notify))).check_names()
    queries: list[Request] = list(islice(source.queries(pass_over), limit))
    if count:
        notify(f"{count:,} records cannot be read, and are left out. A job would fail them. The first: {first:.500}")
    return queries
