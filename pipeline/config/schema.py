"""A whole job's settings, and the advice for a user who gives a key that does not exist."""

import difflib
import os
import reprlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field

from stepline.errors import SetupError
from stepline.ipc.settings import Generate, Section, StageSettings

STANDARD_STREAM = Path("-")
"""As an input it is stdin, and as an output stdout."""
ALL_COLUMNS = "*"


def _check_path(value: object) -> object:
    if not isinstance(value, str | PathLike) or "\0" in str(value) or value == "":
        raise ValueError(f"expected a file's name, got {reprlib.repr(value)}")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


File = Annotated[Path, BeforeValidator(_check_path)]


class Columns(Section):
    """The config's `fields`: the names of the input file's id and input columns."""

    id: str = "id"
    input: str = "input"


class Config(Section):
    stages: Annotated[list[StageSettings], Field(min_length=1)]
    input: File | Annotated[list[File], Field(min_length=1)] | None = None
    output: File | None = None
    fields: Columns = Columns()
    columns: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = Field(default=[])
    seed: int = 0
    placement: Literal["processes", "streams"] = "processes"
    mps: Literal["auto", "off"] = "auto"
    peer_copies: Literal["auto", "off"] = "auto"
    tf32: bool = False
    # Where the workers run. The loader sets it to the config file's folder; it is not a key of the file.
    folder: Path = Field(default_factory=Path.cwd)
    # Where the file or `--set` gave each value, as `columns.1` or `stages.0.reads`. The loader sets it too.
    origins: dict[str, str] = Field(default={}, exclude=True, repr=False)

    def locate(self, stage: int, key: str) -> str:
        """The start of a message about a stage's key, such as `job.yaml, line 7: `."""
        return self.locate_key("stages", stage, key)

    def locate_key(self, *keys: str | int) -> str:
        """The same for any value, such as `"columns", 1`, or for the nearest one around it."""
        if origin := self.origins.get(".".join(map(str, keys))):
            return f"{origin}: "
        return self.locate_key(*keys[:-1]) if keys else ""

    @property
    def inputs(self) -> list[Path]:
        """The files, folders, globs and pipes that `input` names."""
        return self.input if isinstance(self.input, list) else [self.input] if self.input else []

    def with_files(self, inputs: Sequence[str | Path], output: str | Path | None, folder: Path) -> Self:
        """A copy with these in place of `input` and `output`, where given. Relative ones start from `folder`."""

        def absolute(path: str | Path) -> Path:
            if path == "":  # An unset variable in a script, which would name the whole folder.
                raise SetupError("a path is empty; give the name of a file")
            return Path(path) if Path(path) == STANDARD_STREAM else folder / os.path.expanduser(path)  # noqa: PTH111

        paths = list(map(absolute, inputs)) or self.inputs
        files = {"input": paths[0] if len(paths) == 1 else paths or None}
        return self.model_copy(update=files | ({} if output is None else {"output": absolute(output)}))


_PLACES: dict[type[Section], str] = {
    Config: "at the top level",
    StageSettings: "in a stage",
    Generate: "under a stage's generate",
}
# The names that transformers, vLLM and the OpenAI API have for our keys.
_OTHER_NAMES = {
    "max_steps": ("max_new_tokens", "max_tokens", "max_completion_tokens", "max_length"),
    "min_steps": ("min_new_tokens", "min_tokens", "min_length"),
    "beams": ("num_beams", "beam_size"),
    "n": ("num_return_sequences",),
    "timestamps": ("return_timestamps",),
    "stop": ("eos_token_id", "stop_token_ids", "ignore_eos"),
    "temperature": ("do_sample",),
    "generate": ("generation_config", "generate_kwargs", "sampling_params"),
    "max_input": ("max_model_len", "max_input_length", "max_input_tokens"),
    "truncate": ("truncation",),
    "slots": ("batch_size", "max_batch_size", "max_num_seqs"),
    "replicas": ("data_parallel_size", "num_replicas"),
    "dtype": ("torch_dtype", "precision"),
    "device": ("device_map",),
    "model": ("model_name", "model_id", "model_name_or_path", "pretrained_model_name_or_path"),
    "weights": ("checkpoint", "checkpoint_path", "ckpt_path", "state_dict"),
    "args": ("kwargs", "model_kwargs", "revision", "subfolder", "cache_dir", "token"),
    "chat": ("chat_template", "apply_chat_template"),
}
# Entries of a generation_config that have no key of ours.
_GENERATION_CONFIG = (
    *("length_penalty", "early_stopping", "renormalize_logits", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"),
)


def keys_of(section: type[Section]) -> list[str]:
    """The keys that a user may give. `folder` and `origins` are set by the loader."""
    return [key for key in section.model_fields if key not in ("folder", "origins")]


def advice(key: str, section: type[Section]) -> str:
    """The way out, for a key that `section` does not have."""
    if key in _GENERATION_CONFIG:
        return f"an encoder-decoder takes it as args: {{generation_config: {{{key}: ...}}}}"
    known = keys_of(section)
    ours = next((name for name, others in _OTHER_NAMES.items() if key in others), key)
    if ours in known:
        return f"did you mean {ours}?"
    for other, place in _PLACES.items():
        if ours in keys_of(other):
            return f"it belongs {place}" if ours == key else f"did you mean {ours}, {place}?"
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f"did you mean {close[0]}?"
    return f"the keys here are {', '.join(known)}"
