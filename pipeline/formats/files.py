"""A job's input and output files: it chooses each format by the file's name, and turns records into requests."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO

from stepline.config import Config
from stepline.errors import SetupError
from stepline.formats.records import ID, INPUT, InputColumns, LazyRecord, RecordError, Renumbered
from stepline.formats.results import Result, result_json
from stepline.runtime.number_text import AmbiguousNumber, NumberColumn
from stepline.runtime.request import Request

SAMPLES = 64
_NUMBER_SAMPLES = 1000

# Readers are imported when they are needed, since pyarrow is slow to import.
_TEXT_READERS = {
    ".jsonl": "json_records.read_jsonl",
    ".ndjson": "json_records.read_jsonl",
    ".json": "json_records.read_json",
    ".csv": "delimited.read_delimited",
    ".tsv": "delimited.read_delimited",
    ".txt": "records.read_txt",
}
_BINARY_READERS = {
    ".parquet": "parquet_input.read_parquet",
    ".npz": "arrays.read_npz",
    ".safetensors": "arrays.read_safetensors",
}


class InputFile:
    """A job's input file. Its records are numbered from 0, malformed ones included, and these numbers are its rows.

    Nothing is kept in memory, so each pass over the records reads the file again.
    """

    def __init__(self, config: Config) -> None:
        if config.input is None:
            raise SetupError("there is no input file; name one with `input:` in the config, or with -i")
        self.path = config.input
        if not self.path.is_file():
            problem = "is not a regular file" if self.path.exists() else "does not exist"
            raise SetupError(f"the input {self.path} {problem}")
        self._read = _reader(self.path)
        self._columns, self._numbers = InputColumns(config), NumberColumn(self._first_texts)

    def entries(self) -> Iterator[LazyRecord]:
        """Yields each record unparsed. Raises SetupError if the rest of the file cannot be read."""
        try:
            yield from self._read(self.path, self._columns)
        except (RecordError, OSError, EOFError, ValueError, zlib.error) as error:
            raise SetupError(f"cannot read {self.path}: {error}") from None

    def count(self) -> int:
        return sum(1 for _ in self.entries())

    def first_renumbered_row(self) -> int | None:
        """The first row that is another record than in stepline 0.3.0, or None if all rows are the same.

        A job folder of 0.3.0 may keep its results only for the rows before it. Only tables and `.txt` files are read
        to find out, and none of their records is parsed.
        """
        if _suffix(self.path) not in (".csv", ".tsv", ".txt"):
            return None
        return next((row for row, (_, load) in enumerate(self.entries()) if isinstance(load, Renumbered)), None)

    def parse(self, row: int, entry: LazyRecord) -> Request:
        """Returns the record's request, which has failed already if the record is malformed."""
        line, load = entry
        try:
            record = load()
        except RecordError as error:
            record = {INPUT: error}
        value, query_id = record.pop(INPUT), record.pop(ID, row)
        if value is None or isinstance(value, RecordError):
            place = f"row {row}" if line is None else f"line {line}"
            reason = value or f"{self._columns.names[INPUT]} is null"
            return Request(None, query_id, row=row).fail(f"input: {place}: {reason}", refused=True)
        if type(value) is str and self._numbers.is_ambiguous(value):
            value = AmbiguousNumber(value)
        fields = record and {name: each for name, each in record.items() if each is not None}
        return Request(value, query_id, fields, row=row)

    def queries(self) -> Iterator[Request]:
        """Yields the well-formed records. Raises SetupError if the file has only malformed ones."""
        first_error, found = None, False
        for row, entry in enumerate(self.entries()):
            parsed = self.parse(row, entry)
            if parsed.error is None:
                found = True
                yield parsed
            else:
                first_error = first_error or str(parsed.error).removeprefix("input: ")
        if first_error and not found:
            raise SetupError(f"no record of {self.path} can be read; {first_error}")

    def _first_texts(self) -> Iterator[str]:
        """Always from the file's start, so that a shard or a resumed job reads each cell the same way."""
        for _, load in islice(self.entries(), _NUMBER_SAMPLES):
            with suppress(RecordError):
                if isinstance(value := load()[INPUT], str):
                    yield value


def read_queries(config: Config, limit: int | None = SAMPLES) -> list[Request]:
    """Returns the input's first well-formed queries; by default, as many as `Runtime.start` needs as samples."""
    return list(islice(InputFile(config).queries(), limit))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _reader(path: Path) -> Callable[[Path, InputColumns], Iterator[LazyRecord]]:
    readers = _TEXT_READERS if path.name.lower().endswith(".gz") else _TEXT_READERS | _BINARY_READERS
    reader = readers.get(_suffix(path))
    if reader is None:
        raise SetupError(
            f"cannot tell the format of {path} from its name; it must end in {' '.join(_TEXT_READERS)} "
            f"(each also with .gz) or {' '.join(_BINARY_READERS)}"
        )
    module, function = reader.split(".")
    return getattr(import_module(f"stepline.formats.{module}"), function)


def result_writer(path: Path) -> Callable[[IO[bytes], Iterable[Result]], None]:
    """The function that writes all results to an open file. It may iterate over them more than once."""
    if path.suffix.lower() == ".jsonl":
        return _write_jsonl
    if path.suffix.lower() == ".parquet":
        from stepline.formats.parquet_output import write_parquet  # pyarrow is slow to import.

        return write_parquet
    raise SetupError(f"the output {path} must end in .jsonl or .parquet")


def _write_jsonl(file: IO[bytes], results: Iterable[Result]) -> None:
    file.writelines(result_json(result) + b"\n" for result in results)
