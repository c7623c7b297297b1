"""A whole job's settings."""

import reprlib
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stepline.ipc.settings import Section, StageSettings


def _check_path(value: object) -> object:
    if not isinstance(value, str | PathLike) or "\0" in str(value):
        raise ValueError(f"expected a file's name, got {reprlib.repr(value)}")
    return value


File = Annotated[Path, BeforeValidator(_check_path)]


class Columns(Section):
    id: str = "id"
    input: str = "input"


class Config(Section):
    stages: Annotated[list[StageSettings], Field(min_length=1)]
    input: File | None = None
    output: File | None = None
    fields: Columns = Columns()
    seed: int = 0
    placement: Literal["processes", "streams"] = "processes"
    mps: Literal["auto", "off"] = "auto"
    peer_copies: Literal["auto", "off"] = "auto"
    tf32: bool = False
    # Where the workers run. The loader sets it to the config file's folder; it is not a key of the file.
    folder: Path = Field(default_factory=Path.cwd)
