"""The formats of a job's output. Each can read its own file back, so that a finished job can take more records."""

import csv
import gzip
import io
import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from stepline.errors import SetupError
from stepline.formats.results import Result, as_dict, json_id, result_json, to_json

_ROWS_BEFORE_HEADER = 16
# A spreadsheet runs a cell that starts with one of these, unless it is a number.
_FORMULA = re.compile(r"(?![-+](\d++\.?\d*+|\.\d++)([eE][-+]?\d++)?\Z|-Infinity\Z)(\s*+[-+=@＝＋－＠]|[\t\r])")  # noqa: RUF001


class OutputFormat(NamedTuple):
    ending: str
    write: Callable[[IO[bytes], Iterable[Result]], None]
    """Writes all results to an open file. Unless it `streams`, it may go back to the start of both."""
    read: Callable[[Path, Collection[str]], Iterator[Result]]
    """Given the carried stages, yields results that would be written as the same records, less the input's columns."""
    streams: bool = False


def output_format(path: Path) -> OutputFormat:
    name = path.name.lower()
    if name.endswith(".parquet"):
        from stepline.formats import parquet_output  # pyarrow is slow to import.

        return OutputFormat(".parquet", parquet_output.write_parquet, parquet_output.read_results)
    for each in (JSON_LINES, _GZIP, _CSV):
        if name.endswith(each.ending):
            return each
    raise SetupError(f"the output {path} must end in .jsonl, .jsonl.gz, .csv or .parquet, or be - for stdout")


def _write_jsonl(file: IO[bytes], results: Iterable[Result]) -> None:
    file.writelines(result_json(result) + b"\n" for result in results)


def _write_gzip(file: IO[bytes], results: Iterable[Result]) -> None:
    # The default level is several times slower, for a file that is a few percent smaller.
    with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed, io.BufferedWriter(packed, 1 << 16) as lines:
        _write_jsonl(lines, results)


def _read_jsonl(path: Path, stages: Collection[str]) -> Iterator[Result]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8", newline="\n") as file:
        for line in file:
            record = json.loads(line)
            values = {name: record[name] for name in stages if name in record}
            query_id = json_id(record["id"], "id", line)
            yield Result(query_id, record.get("output"), "truncated" in record, record.get("error"), values)


def _write_csv(file: IO[bytes], results: Iterable[Result]) -> None:
    """The header has the columns of the first results. If a later one has another, the file is written again."""
    rest = iter(results)
    first = list(islice(rest, _ROWS_BEFORE_HEADER))
    if not _write_table(file, _carried_names(first), chain(first, rest)):
        _write_table(file, _carried_names(results), results)


def _carried_names(results: Iterable[Result]) -> dict[str, None]:
    columns, stages = dict[str, None](), dict[str, None]()
    for result in results:
        columns |= dict.fromkeys(result.columns)
        stages |= dict.fromkeys(result.values)
    return columns | stages


def _write_table(file: IO[bytes], names: dict[str, None], results: Iterable[Result]) -> bool:
    file.seek(0)
    file.truncate()
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    try:
        write = csv.writer(text).writerow
        write(map(_cell, ["id", "output", *names, "truncated", "error"]))
        for result in results:
            carried = {**names, **as_dict(result.columns), **result.values}
            if len(carried) > len(names):
                return False
            write(map(_cell, [result.id, result.output, *carried.values(), result.truncated, result.error]))
        return True
    finally:
        text.detach()


def _cell(value: Any) -> str:
    """Text as it is, and any other value as JSON. An apostrophe before a formula makes a spreadsheet show it."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        is_number = isinstance(value, float) or (isinstance(value, np.ndarray) and not value.ndim)
        value = "" if value is None else to_json(value).decode().strip('"' if is_number else "")
    return value if value[:1].isalnum() or not _FORMULA.match(value) else f"'{value}"


def _read_csv(path: Path, stages: Collection[str]) -> Iterator[Result]:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            values = {name: row[_cell(name)] for name in stages if _cell(name) in row}
            yield Result(row["id"], row["output"], row["truncated"] == "true", row["error"] or None, values)


JSON_LINES = OutputFormat(".jsonl", _write_jsonl, _read_jsonl, streams=True)
_GZIP = OutputFormat(".jsonl.gz", _write_gzip, _read_jsonl, streams=True)
_CSV = OutputFormat(".csv", _write_csv, _read_csv)
