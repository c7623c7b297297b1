"""Chooses the writer of a job's output file by the file's name."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from stepline.errors import SetupError
from stepline.formats.results import Result, result_json

Writer = Callable[[IO[bytes], Iterable[Result]], None]
"""Writes all results to an open file. It may iterate over them more than once."""


def result_writer(path: Path) -> Writer:
    if path.suffix.lower() == ".jsonl":
        return _write_jsonl
    if path.suffix.lower() == ".parquet":
        from stepline.formats.parquet_output import write_parquet  # pyarrow is slow to import.

        return write_parquet
    raise SetupError(f"the output {path} must end in .jsonl or .parquet")


def _write_jsonl(file: IO[bytes], results: Iterable[Result]) -> None:
    file.writelines(result_json(result) + b"\n" for result in results)
