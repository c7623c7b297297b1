"""A job's input file, as queries."""

import zlib
from collections.abc import Iterator
from decimal import Decimal
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stepline.config import Config
from stepline.errors import SetupError
from stepline.formats.records import BadRecord, Entry, Reader, Wanted
from stepline.runtime.records import Finished, Query

SAMPLES = 64

# By name, so that pyarrow is imported only for Parquet.
_TEXT_READERS = {
    ".jsonl": "json_records.read_jsonl",
    ".ndjson": "json_records.read_jsonl",
    ".json": "json_records.read_json",
    ".csv": "delimited.read_delimited",
    ".tsv": "delimited.read_delimited",
    ".txt": "text.read_txt",
}
_BINARY_READERS = {
    ".parquet": "parquet_input.read_parquet",
    ".npz": "arrays.read_npz",
    ".safetensors": "arrays.read_safetensors",
}


class Source:
    """Rows count from 0 over the file's records, malformed ones included. Each pass reads the file anew."""

    def __init__(self, config: Config) -> None:
        if config.input is None:
            raise SetupError("there is no input file; name one with `input:` in the config, or with -i")
        self.path = config.input
        if not self.path.is_file():
            problem = "is not a regular file" if self.path.exists() else "does not exist"
            raise SetupError(f"the input {self.path} {problem}")
        self._read = _reader(self.path)
        self._wanted = Wanted(config)

    def entries(self) -> Iterator[Entry]:
        """Each record, not yet parsed. A fault that leaves the rest of the file unreadable is a SetupError."""
        try:
            yield from self._read(self.path, self._wanted)
        except (BadRecord, OSError, EOFError, ValueError, zlib.error) as error:
            raise SetupError(f"cannot read {self.path}: {error}") from None

    def count(self) -> int:
        return sum(1 for _ in self.entries())

    def parse(self, row: int, entry: Entry) -> Query | Finished:
        """The row's query, tagged with the row; or its failure, if the record is malformed."""
        line, load = entry
        try:
            record = load()
        except BadRecord as error:
            record = {Wanted.INPUT: error}
        value, query_id = record.pop(Wanted.INPUT), _json_id(record.pop(Wanted.ID, row))
        if value is None or isinstance(value, BadRecord):
            place = f"row {row}" if line is None else f"line {line}"
            reason = value or f"{self._wanted.names[Wanted.INPUT]} is null"
            return Finished(Query(None, query_id, tag=row), error=f"input: {place}: {reason}")
        return Query(value, query_id, {name: each for name, each in record.items() if each is not None}, tag=row)

    def queries(self) -> Iterator[Query]:
        """The well-formed records. A file that has only malformed ones is a SetupError."""
        first_error, found = None, False
        for row, entry in enumerate(self.entries()):
            parsed = self.parse(row, entry)
            if isinstance(parsed, Query):
                found = True
                yield parsed
            else:
                first_error = first_error or str(parsed.error).removeprefix("input: ")
        if first_error and not found:
            raise SetupError(f"no record of {self.path} can be read; {first_error}")


def read_queries(config: Config, limit: int | None = SAMPLES) -> list[Query]:
    """The first well-formed queries of the config's input. By default, those that `Runtime.start` wants to see."""
    return list(islice(Source(config).queries(), limit))


def _reader(path: Path) -> Reader:
    name = path.name.lower()
    readers = _TEXT_READERS if name.endswith(".gz") else _TEXT_READERS | _BINARY_READERS
    reader = readers.get(Path(name.removesuffix(".gz")).suffix)
    if reader is None:
        raise SetupError(
            f"cannot tell the format of {path} from its name; it must end in {' '.join(_TEXT_READERS)} "
            f"(each also with .gz) or {' '.join(_BINARY_READERS)}"
        )
    module, function = reader.split(".")
    return getattr(import_module(f"stepline.formats.{module}"), function)


def _json_id(value: Any) -> Any:
    """Tables have types that JSON lacks, such as dates and decimals."""
    if isinstance(value, str | int | float | list | dict | None):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return int(value) if isinstance(value, Decimal) and value.as_tuple().exponent == 0 else str(value)
