"""The manifest: what a job's results were made from, so that the results of different jobs are never mixed."""

import json
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from stepline.config import Config
from stepline.runtime.model_files import FileVersion, ModelFiles
from stepline.workers.hf.checkpoint import FIXED_ARGS

INPUT = "the input"

# These decide how the results are computed, not what they are. Any other setting counts, also one added later.
_FREE: Any = {
    **dict.fromkeys(("input", "output", "folder", "placement", "mps", "peer_copies"), True),
    "stages": {"__all__": {"name", "device", "slots", "chunk", "replicas", "fuse", "compile", "kv_bytes", "timeout"}},
}


class Fingerprint(BaseModel):
    """The settings that affect results, as flat keys, and the input file."""

    settings: dict[str, str]
    files: dict[str, FileVersion]


class Manifest(BaseModel):
    """The content of `manifest.json`."""

    format: Literal[1] = 1
    """The version of this file and of the journal."""
    fingerprint: Fingerprint
    model_files: ModelFiles
    records_name_files: bool = False
    """Whether any result lists files that `encode` read for it. If none does, none has to be checked."""
    rows_are_of_0_3: bool = False
    """The results were saved by version 0.3 or earlier, which divided some tables into other rows."""
    outputs: list[str] = []
    """The SHA-256 of each file at the output's path that this job wrote, or was allowed to replace."""
    overwriting: bool = False
    """The job was begun by `--overwrite`, and has not yet finished."""
    finished: bool = False
    succeeded: int = 0
    failed: int = 0

    model_config = {"protected_namespaces": ()}

    @classmethod
    def of(cls, config: Config, **fields: Any) -> Self:
        """The manifest of a job that begins now."""
        (version := FileVersion.of(str(config.input))).hash(str(config.input))
        (files := ModelFiles(os.path.realpath(config.folder))).add_named(config)
        fingerprint = Fingerprint(settings=_settings(config), files={INPUT: version})
        return cls(fingerprint=fingerprint, model_files=files, **fields)

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, fields: Any) -> Any:
        """Version 0.3 and earlier kept the models' files beside the input, and did not note the config's folder."""
        match fields:
            case {"format": 1, "fingerprint": {"files": dict(files)}} if "model_files" not in fields:
                moved = {name: {**files.pop(name), "source": "load"} for name in list(files) if name != INPUT}
                return {**fields, "model_files": {"folder": "", "files": moved}, "rows_are_of_0_3": True}
        return fields

    def changes(self, config: Config) -> list[str]:
        """How the job that `config` describes now differs from this one."""
        changes, saved, current = [], self.fingerprint.settings, _settings(config)
        # Version 0.3 ignored these args, and they are refused now. Removing them must not cost a job its results.
        hf_stages = [i for i, stage in enumerate(config.stages) if stage.hf_name]
        ignored = tuple(f"stages.{i}.args.{name}" for i in hf_stages for name in FIXED_ARGS)
        for key in sorted(key for key in saved.keys() | current.keys() if not key.startswith(ignored)):
            before, now = (each.get(key, "unset") for each in (saved, current))
            if before != now:
                changes.append(f"{key} was {before[:60]} and is now {now[:60]}")
        if not self.fingerprint.files[INPUT].is_at(str(config.input)):
            changes.append(f"{INPUT} has changed")
        self.model_files.move_to(os.path.realpath(config.folder))
        return [*changes, *self.model_files.changes().values()]

    def to_json(self) -> bytes:
        # pydantic's own encoder refuses a file name that is not UTF-8.
        return json.dumps(self.model_dump(exclude={"model_files": {"revision"}}), indent=2, default=sorted).encode()


def _settings(config: Config) -> dict[str, str]:
    settings = config.model_dump(exclude=_FREE, exclude_defaults=True)
    for stage, dumped in zip(pairwise(config.stages), settings["stages"][1:], strict=True):
        if dumped.get("via") == "steps" and not any(each.hf_name for each in stage):
            del dumped["via"]  # It is what such stages did before they had to say so.
    return dict(_flatten(settings))


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(each, f"{key}.{name}" if key else str(name))
    else:
        yield key, json.dumps(value)
