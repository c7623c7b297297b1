"""The manifest: what a job's results were made from, so that the results of different jobs are never mixed."""

import hashlib
import json
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from stepline.config import Config
from stepline.config.names import carried_stages, uses
from stepline.formats import InputFiles
from stepline.formats.paths import AUDIO, TEXT
from stepline.runtime.model_files import FileVersion, ModelFiles
from stepline.workers.hf.checkpoint import FIXED_ARGS

# These decide how the results are computed, not what they are. Any other setting counts, also one added later.
_FREE: Any = {
    **dict.fromkeys(("input", "output", "columns", "folder", "placement", "mps", "peer_copies"), True),
    "stages": {"__all__": {"name", "device", "slots", "chunk", "replicas", "fuse", "compile", "kv_bytes", "timeout"}},
}
_INPUT_OF_FORMAT_1 = "the input"


class InputVersion(BaseModel):
    """The input's files. While they are the same, so is each row. The default is the version of no input."""

    names: str = ""
    """A hash of what the files' names say: their order, their formats, and the ids that they give."""
    files: list[FileVersion] = []
    """Without the audio files. Each of those is a file that its record names."""

    @classmethod
    def of(cls, source: InputFiles, hashed: bool) -> Self:
        """Unless `hashed`, files are known by their stamps, and one that is only touched or moved counts as changed."""
        files = [FileVersion.of(path) for path in _tables(source)]
        for path, version in zip(_tables(source), files, strict=True) if hashed else ():
            version.hash(path)
        return cls(names=_names(source), files=files)

    def is_of(self, source: InputFiles) -> bool:
        """A file that cannot be opened equals another such."""
        return self.names == _names(source) and all(
            version.is_at(path) or (not version.sha256 and not os.access(path, os.R_OK))
            for path, version in zip(_tables(source), self.files, strict=True)
        )

    def is_start_of(self, source: InputFiles) -> bool:
        """Whether the input is this version's one file, perhaps with lines added to it. Format 1 can tell no more."""
        if not source.is_one_file or self.files[0].is_at(path := source.files[0].path):
            return source.is_one_file
        digest = hashlib.sha256()
        with Path(path).open("rb") as file:
            for line in file if path.lower().endswith(TEXT) else ():
                digest.update(line)
                if digest.hexdigest() == self.files[0].sha256:
                    return True
        return False


class Manifest(BaseModel):
    """The content of `manifest.json`."""

    format: Literal[1, 2] = 2
    """The version of this file and of the journal. stepline 0.3 and earlier wrote format 1."""
    settings: dict[str, str]
    """Those that affect results, as flat keys."""
    input: InputVersion
    """The version to which the journal's row numbers refer."""
    damage: dict[str, int] = {}
    """`InputFiles.damage`. If a file system fails only for a while, the same files give other rows."""
    model_files: ModelFiles
    records_name_files: bool = False
    """Whether any result lists files that `encode` read or `save` wrote. If none does, none has to be checked."""
    uses_ids: bool = True
    """Whether a result may depend on its record's id, through random draws or a saved file. A finished run tells."""
    outputs: list[str] = []
    """The SHA-256 of each file at the output's path that this job wrote, or was allowed to replace."""
    overwriting: bool = False
    """The job was begun by `--overwrite`, and has not yet finished."""
    finished: bool = False

    # What the finished output holds.
    columns: list[str] = []
    limit: int | None = None
    succeeded: int = 0
    failed: int = 0
    truncated: int = 0
    needs_journal: bool = False
    """The journal has failures to retry, or results past the limit."""

    model_config = {"protected_namespaces": ()}

    @classmethod
    def of(cls, config: Config, **fields: Any) -> Self:
        """The manifest of a job that begins now."""
        (files := ModelFiles(os.path.realpath(config.folder))).add_named(config)
        return cls(settings=_settings(config), model_files=files, **fields)

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, fields: Any) -> Any:
        """It kept the models' files beside the input, and did not note the config's folder."""
        match fields:
            case {"format": 1, "fingerprint": {"settings": settings, "files": dict(files)}}:
                version = {"files": [files.pop(_INPUT_OF_FORMAT_1, {})]}
                models = {"folder": "", "files": {name: {**each, "source": "load"} for name, each in files.items()}}
                moved = {"settings": settings, "input": version, "model_files": models}
                return {**fields, **moved, "needs_journal": bool(fields.get("failed"))}
        return fields

    def changes(self, config: Config, source: InputFiles) -> list[str]:
        """How the job that `config` describes now differs from this one, so that none of its results can be kept."""
        self.model_files.move_to(os.path.realpath(config.folder))
        changes, saved, current = list(self._changed_edges(config, source)), self.settings, _settings(config)
        # Version 0.3 ignored these args, and they are refused now. Removing them must not cost a job its results.
        hf_stages = [i for i, stage in enumerate(config.stages) if stage.hf_name]
        ignored = tuple(f"stages.{i}.args.{name}" for i in hf_stages for name in FIXED_ARGS)
        for key in sorted(key for key in saved.keys() | current.keys() if not key.startswith(ignored)):
            before, now = (each.get(key, "unset") for each in (saved, current))
            if before != now:
                changes.append(f"{key} was {before[:60]} and is now {now[:60]}")
        if self.format == 1 and not self.input.is_start_of(source):
            changes.append("the input has changed")
        return [*changes, *self.model_files.changes().values()]

    def _changed_edges(self, config: Config, source: InputFiles) -> Iterator[str]:
        """Version 0.3 sent token ids between an `hf:` stage and a model with a codec, where text now travels."""
        for i, (producer, consumer) in enumerate(pairwise(config.stages) if self.format == 1 else (), 1):
            if bool(producer.hf_name) == bool(consumer.hf_name):
                continue
            if consumer.via == "steps":
                self.settings[f"stages.{i}.via"] = json.dumps("steps")
            elif not (self.finished and not self.failed and self.has_input(source)):
                member = b"def encode(" if producer.hf_name else b"def decode("
                code = [Path(self.model_files.path(name)) for name in self.model_files.files if name.endswith(".py")]
                if any(path.is_file() and member in path.read_bytes() for path in code):
                    yield f"{consumer.label} got token ids, and would now get text (give it via: steps to resume)"

    def has_input(self, source: InputFiles) -> bool:
        return self.input.files[0].is_at(source.files[0].path) if self.format == 1 else self.input.is_of(source)

    def to_json(self) -> bytes:
        # pydantic's own encoder refuses a file name that is not UTF-8.
        return json.dumps(self.model_dump(exclude={"model_files": {"revision"}}), indent=2, default=sorted).encode()


def _tables(source: InputFiles) -> list[str]:
    return [file.path for file in source.files if file.ending not in AUDIO]


def _names(source: InputFiles) -> str:
    digest = hashlib.sha256()
    for file in source.files:
        path = source.portable(file.path) if file.ending in AUDIO else ""
        digest.update(ascii((file.ending, path, "" if source.is_one_file else file.name)).encode())
    return digest.hexdigest()


def _settings(config: Config) -> dict[str, str]:
    settings = config.model_dump(exclude=_FREE, exclude_defaults=True)
    for pair, dumped in zip(pairwise(config.stages), settings["stages"][1:], strict=True):
        if dumped.get("via") == "steps" and not any(each.hf_name for each in pair):
            del dumped["via"]  # It is what such stages did before they had to say so.
    # A stage's name matters only where a result holds it, or another stage uses it.
    carried, used = carried_stages(config), {name for _, _, name in uses(config)}
    for stage, dumped in zip(config.stages, settings["stages"], strict=True):
        dumped |= {
            key: stage.label for key, names in (("carried as", carried), ("read as", used)) if stage.label in names
        }
    return dict(_flatten(settings))


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(each, f"{key}.{name}" if key else str(name))
    else:
        yield key, json.dumps(value)
