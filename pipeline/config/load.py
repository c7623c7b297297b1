"""From a config file to a checked `Config`, or to an error that names the line."""

import os
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stepline.config.document import Document, Keys, dotted
from stepline.config.keys import advice, keys_of
from stepline.config.schema import Columns, Config
from stepline.errors import SetupError
from stepline.ipc.settings import Generate, Section, StageSettings

_SHOULD = "Input should be "
_MAX_PROBLEMS = 10


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read `path` and apply `KEY=VALUE` overrides. `input`, `output` and `folder` come back absolute."""
    document = Document(Path(path))
    for override in overrides:
        document.set(override)

    problems = []
    for keys, section, kind in _sections(document.data):
        for key in list(section):
            if key not in keys_of(kind):
                problems.append(f"{document.origin((*keys, key))}: unknown key {key!r}; {advice(str(key), kind)}")
            elif section[key] is None:  # `~` or nothing stands for the default.
                del section[key]
    _refuse(problems)

    folder = Path(path).absolute().parent
    try:
        config = Config.model_validate({**document.data, "folder": folder})
    except ValidationError as error:
        _refuse(_describe(error, document))
        raise
    files = {"input": config.input, "output": config.output}
    return config.model_copy(update={key: folder / os.path.expanduser(file) for key, file in files.items() if file})  # noqa: PTH111


def _refuse(problems: list[str]) -> None:
    if problems:
        raise SetupError("\n".join(problems[:_MAX_PROBLEMS])) from None


def _sections(data: dict[Any, Any]) -> Iterator[tuple[Keys, dict[Any, Any], type[Section]]]:
    """Each mapping whose keys are ours, with the class that it becomes."""
    yield (), data, Config
    if isinstance(data.get("fields"), dict):
        yield ("fields",), data["fields"], Columns
    for index, stage in enumerate(data["stages"] if isinstance(data.get("stages"), list) else []):
        if isinstance(stage, dict):
            yield ("stages", index), stage, StageSettings
            if isinstance(stage.get("generate"), dict):
                yield ("stages", index, "generate"), stage["generate"], Generate


def _describe(error: ValidationError, document: Document) -> list[str]:
    """One line for each bad value. Pydantic reports each arm of a union apart."""
    expected: dict[Keys, list[str]] = {}
    reasons: dict[Keys, str] = {}
    for each in error.errors():
        keys, _ = _locate(document.data, each["loc"])
        if each["type"] == "missing":
            reasons[keys] = f"the key {each['loc'][-1]} is required"
        elif each["type"] == "is_instance_of":  # Only the Python API can give a live model.
            continue
        elif each["msg"].startswith(_SHOULD):
            wish = "a mapping of keys to values" if each["type"] == "model_type" else each["msg"].removeprefix(_SHOULD)
            expected.setdefault(keys, []).append(wish)
            reasons.setdefault(keys, "")
        else:
            reasons[keys] = each["msg"].removeprefix("Value error, ")
    lines = []
    for keys, reason in reasons.items():
        if any(other[: len(keys)] == keys != other for other in reasons) and not reason:
            continue  # The value has the right kind, and the fault lies inside it.
        value = reprlib.repr(_locate(document.data, keys)[1])
        reason = reason or f"expected {' or '.join(expected[keys])}, got {value}"
        lines.append(": ".join(filter(None, (document.origin(keys), dotted(keys), reason))))
    return lines


def _locate(value: Any, location: Keys) -> tuple[Keys, Any]:
    """Follow pydantic's location through the data, past the names that it gives to the arms of a union."""
    keys = []
    for key in location:
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and isinstance(key, int)):
            keys.append(key)
            value = value[key]
    return tuple(keys), value
