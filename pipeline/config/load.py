"""Reads a YAML 1.2 config file into a checked `Config`, or raises an error that names the line."""

import os
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.error import MarkedYAMLError

from stepline.config.names import check_names
from stepline.config.schema import Columns, Config, advice, keys_of
from stepline.errors import SetupError
from stepline.ipc.settings import Generate, Section, StageSettings

_SHOULD = "Input should be "
_MAX_PROBLEMS = 10
MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000
MAX_EXPANDED_CHARACTERS = 4 * 1024 * 1024
MAX_DEPTH = 50

Keys = tuple[Any, ...]
"""The path to a value: `("stages", 0, "slots")`."""

_TAG = "tag:yaml.org,2002:"
_TYPED = {_TAG + name for name in ("null", "bool", "int", "float")}
# The library also recognises dates and two marks of YAML 1.1. In 1.2 they are words.
_WORDS = {_TAG + name for name in ("str", "timestamp", "value", "merge")}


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
        config = Config.model_validate({**document.data, "folder": folder, "origins": document.origins()})
    except ValidationError as error:
        _refuse(_describe(error, document))
        raise
    check_names(config)
    return config.with_files(config.inputs, config.output, folder)


class Document:
    """A config file's values, with `--set` applied to them. It remembers where each was written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._yaml = YAML(typ="safe", pure=True)
        self._origins: dict[Keys, str] = {(): str(path)}
        self._values = self._characters = 0
        self._override: str | None = None
        self.data = self._parse(_read(path), ())
        if not isinstance(self.data, dict):
            raise SetupError(f"{path}: a config is a mapping with at least the key stages; `stepline init` writes one")

    def origin(self, keys: Keys) -> str:
        """The line or `--set` that gave this value, or else the nearest one around it."""
        return self._origins.get(keys) or self.origin(keys[:-1])

    def origins(self) -> dict[str, str]:
        return {dotted(keys): at for keys, at in self._origins.items() if 0 < len(keys) < 4}

    def set(self, override: str) -> None:
        """Apply `stages.0.slots=64`."""
        self._override = f"--set {override}"
        key, equals, text = override.partition("=")
        names = key.strip().split(".")
        if not equals or not all(names):
            raise SetupError(f"{self._override}: expected KEY=VALUE, such as stages.0.slots=64")
        holder, keys = self.data, self._step(self.data, (), names[0])
        for name in names[1:]:
            if isinstance(holder, dict) and holder.get(keys[-1]) is None:
                holder[keys[-1]] = {}
                self._origins[keys] = self._override
            holder = holder[keys[-1]]
            keys = self._step(holder, keys, name)
        self._origins = {way: origin for way, origin in self._origins.items() if way[: len(keys)] != keys}
        self._origins[keys] = self._override
        if text.lstrip().startswith(("[", "{", '"', "'")):
            holder[keys[-1]] = self._parse(text, keys)
        else:  # One scalar, so that the `: ` or ` #` in a prompt stays text.
            tag = self._yaml.resolver.resolve(ScalarNode, text, (True, False))
            holder[keys[-1]] = self._build(ScalarNode(tag, text), keys) if str(tag) in _TYPED else text

    def _step(self, holder: Any, keys: Keys, name: str) -> Keys:
        if isinstance(holder, dict):
            return (*keys, name)
        if not isinstance(holder, list):
            raise SetupError(f"{self._override}: {dotted(keys)} is a single value, with no {name} inside")
        for index, item in enumerate(holder):
            if name == str(index) or (isinstance(item, dict) and item.get("name") == name):
                return (*keys, index)
        raise SetupError(f"{self._override}: {dotted(keys)} has no item {name}; it has {len(holder)}, counted from 0")

    def _parse(self, text: str, keys: Keys) -> Any:
        try:
            node = self._yaml.compose(text)
        except MarkedYAMLError as error:
            context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
            raise SetupError(f"{self._place(error.problem_mark)}: not valid YAML: {error.problem}{context}") from None
        except YAMLError as error:
            raise SetupError(f"{self._override or self._path}: not valid YAML: {error}") from None
        except RecursionError:
            raise SetupError(f"{self._override or self._path}: nested over {MAX_DEPTH} deep") from None
        return node and self._build(node, keys)

    def _place(self, mark: Any) -> str:
        return self._override or f"{self._path}, line {mark.line + 1}"

    def _build(self, node: Node, keys: Keys, depth: int = 0) -> Any:
        """An alias is built anew at each use, so it counts towards the limits and `--set` changes one copy."""
        place = self._place(node.start_mark)
        self._values += 1
        self._characters += len(node.value)
        if self._values > MAX_VALUES or self._characters > MAX_EXPANDED_CHARACTERS or depth > MAX_DEPTH:
            raise SetupError(
                f"{place}: with its aliases expanded, the config is past the limit of {MAX_VALUES:,} values, "
                f"{MAX_EXPANDED_CHARACTERS >> 20} MiB or {MAX_DEPTH} levels; put large data in a file named in args"
            )
        if isinstance(node, MappingNode) and node.tag == _TAG + "map":
            return self._build_mapping(node, keys, depth + 1)
        if isinstance(node, SequenceNode) and node.tag == _TAG + "seq":
            for index, item in enumerate(node.value):
                self._origins[(*keys, index)] = self._place(item.start_mark)
            return [self._build(item, (*keys, index), depth + 1) for index, item in enumerate(node.value)]
        if not isinstance(node, ScalarNode) or node.tag not in _WORDS | _TYPED:
            raise SetupError(f"{place}: the tag {node.tag} is not supported; write a plain value")
        try:
            return node.value if node.tag in _WORDS else self._yaml.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise SetupError(f"{place}: cannot read {node.value[:40]!r}; put it in quotes if it is text") from None

    def _build_mapping(self, node: MappingNode, keys: Keys, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _TAG + "merge":
                for source in reversed(value_node.value) if isinstance(value_node, SequenceNode) else [value_node]:
                    if not isinstance(source, MappingNode):
                        raise SetupError(f"{self._place(key_node.start_mark)}: << takes a mapping, or a list of them")
                    merged |= self._build(source, keys, depth)
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            place = self._place(key_node.start_mark)
            if not isinstance(key_node, ScalarNode):
                raise SetupError(f"{place}: a key must be a word or a number; put text with braces in quotes")
            if key_node.tag != _TAG + "merge":
                key = self._build(key_node, keys, depth)
                if key in own:
                    raise SetupError(f"{place}: {key} is repeated (first at {self.origin((*keys, key))}); keep one")
                self._origins[(*keys, key)] = place
                own[key] = self._build(value_node, (*keys, key), depth)
        return merged | own


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(
                f"{path}: a config is at most {MAX_BYTES >> 10} KiB; put large data in a file named in args"
            )
        return data.decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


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
