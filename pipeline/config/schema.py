"""A whole job's settings."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from stepline.workers.settings import Section, StageSettings


class Columns(Section):
    id: str = "id"
    input: str = "input"


class Config(Section):
    stages: Annotated[list[StageSettings], Field(min_length=1)]
    input: Path | None = None
    output: Path | None = None
    fields: Columns = Columns()
    seed: int = 0
    placement: Literal["processes", "streams"] = "processes"
    mps: Literal["auto", "off"] = "auto"
    tf32: bool = False
    # Where the workers run. The loader sets it to the config file's folder; it is not a key of the file.
    folder: Path = Field(default_factory=Path.cwd)
