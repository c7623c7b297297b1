"""From what users give to steps of exactly the first stage's type. Nothing is wrapped or guessed on the way."""

import hashlib
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stepline.ipc.control import MAX_QUERY_BYTES
from stepline.ipc.layout import DTYPES, Field, Layout
from stepline.ipc.settings import StageSettings
from stepline.runtime.number_text import parse_numbers
from stepline.runtime.request import Ragged

_SHAPES_TRIED = 4
# NumPy stops at 64, and time and the batch add theirs.
_MOST_DIMENSIONS = 32
_PYTHON_TYPES = ("int64", "float32", "float64", "complex64", "complex128")
_TOKEN_IDS = np.dtype(np.int64), ()


class InputError(ValueError):
    """One query's input cannot be used."""

    stage: str | None = None
    """The stage that wanted it, if not the first."""


class _Column(NamedTuple):
    array: np.ndarray
    is_typed: bool
    """It came as an array or a tensor. Python's numbers, and those in a text file, have no width of their own."""


@dataclass(frozen=True)
class InputType:
    """The type of a first stage's input, and which other types may be converted to it."""

    layout: Layout
    bounds: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    is_declared: bool = True
    """The user or a stock model has set it. Otherwise the first queries did, and they must not retype later ones."""
    sets_own_type: bool = True
    """The model computes in a type of its own, such as that of its weights, whatever the width of its input."""

    def convert(self, value: Any) -> np.ndarray:
        """A sequence as an array of the layout's `element`s."""
        layout = self.layout
        if type(value) is np.ndarray and value.ndim and (value.dtype, value.shape[1:]) == layout.element:
            return _within_limit(value)
        if layout.element == _TOKEN_IDS and (ids := _integers(value)) is not None:
            return _within_limit(ids)
        columns = _columns(value)
        if not layout.is_dict:
            if None not in columns:
                raise InputError(f"the input should be a sequence of {layout}, not of objects")
            return self._convert(columns[None], 0)
        if None in columns:
            if columns[None].array.shape != (0,):
                raise InputError(f"the input should be a sequence of {layout}")
            return np.zeros(0, layout.record)
        if columns.keys() != {field.name for field in layout.fields}:
            raise InputError(f"the input has the keys {', '.join(map(str, columns))}, and the stage takes {layout}")
        parts = {field.name: self._convert(columns[field.name], i) for i, field in enumerate(layout.fields)}
        if len(lengths := set(map(len, parts.values()))) > 1:
            raise InputError(
                f"the input's parts differ in length: { {name: len(part) for name, part in parts.items()} }"
            )
        records = np.zeros(lengths.pop(), layout.record)
        for i, part in enumerate(parts.values()):
            records[f"f{i}"] = part
        return records

    def convert_checked(self, value: Any) -> np.ndarray:
        """`convert`, and check the token ids."""
        steps = self.convert(value)
        if self.bounds and (error := self._bad_token(steps)):
            raise error
        return steps

    def convert_all(self, values: Sequence[Any]) -> tuple[list[np.ndarray], dict[int, InputError]]:
        """`convert` each value, and check its token ids. Also returns the errors, by the number of the value."""
        (dtype, shape), found, errors = self.layout.element, list(values), {}
        for number, value in enumerate(values):
            is_ready = type(value) is np.ndarray and value.dtype is dtype and value.shape[1:] == shape and value.ndim
            if not (is_ready and value.nbytes <= MAX_QUERY_BYTES):
                try:
                    found[number] = self.convert(value)
                except InputError as error:
                    found[number], errors[number] = np.zeros((0, *shape), dtype), error
        # Looking at all of them at once costs about as much as looking at one.
        if self.bounds and found and self._bad_token(found[0] if len(found) == 1 else np.concatenate(found)):
            errors |= {number: bad for number, steps in enumerate(found) if (bad := self._bad_token(steps))}
        return found, errors

    def convert_batch(self, values: Sequence[Any]) -> Ragged:
        """As `convert_all`, for values that fail together. Arrays of one type are converted as one."""
        if not isinstance(values, Ragged):
            is_alike = set(map(type, values)) == {np.ndarray} and len({(x.dtype, x.ndim) for x in values}) == 1
            arrays = values if is_alike and values[0].ndim else [self.convert(value) for value in values]
            try:
                values = Ragged(np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64, len(arrays)))
            except ValueError:
                raise InputError("the inputs' steps differ in shape") from None
        return Ragged(self.convert_checked(values.steps), values.lengths)

    def join(self, pieces: list[np.ndarray]) -> np.ndarray:
        """Converted sequences, end to end, as the rows that a link carries."""
        return self.layout.pack(pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dtype=self.layout.element[0]))

    def as_sequence(self, step: Any) -> Any:
        """One item of a live input: a step, or several where it has a dimension more. It is for `convert`."""
        if type(step) is np.ndarray and (step.dtype, step.shape) == self.layout.element:
            return step[None]
        if isinstance(step, dict):
            return [step]
        try:
            array, is_typed = _column(step)
        except InputError:
            return [step]
        array = array if array.ndim > len(self.layout.fields[0].shape) else array[None]
        return array if array.dtype == self.layout.element[0] else _Column(array, is_typed)

    def _bad_token(self, steps: np.ndarray) -> InputError | None:
        for i, (low, high) in self.bounds.items() if len(steps) else ():
            tokens = steps[f"f{i}"] if self.layout.is_dict else steps
            # For a short array, `min` and `max` take several times as long.
            for token in (tokens.item(tokens.argmin()), tokens.item(tokens.argmax())):
                if not low <= token < high:
                    return InputError(f"token id {token} is outside the model's vocabulary, 0 to {high - 1}")
        return None

    def _convert(self, column: _Column, number: int) -> np.ndarray:
        array, field = column.array, self.layout.fields[number]
        if array.shape == (0,):
            return np.zeros((0, *field.shape), field.dtype)
        if not array.ndim or array.shape[1:] != field.shape:
            raise InputError(f"the input has shape {list(array.shape)}, and the stage takes a sequence of {field}")
        _within_limit(array, field.bytes)
        if array.dtype == field.dtype:
            return array
        converted = _cast(array, field)
        if not (self.is_declared or number in self.bounds or self._converts_freely(column, field)):
            own = _natural_type(column, "float64" if _needs_float64(array) else "float32")
            takes = field._replace(name=None, dtype="float64" if _needs_float64(array) else own)
            raise InputError(
                f"the input is {own}, and other queries have set the stage's type to {field.dtype}, which could change "
                f"its result; give all queries one type, or choose it, as in takes: {takes}"
            )
        return converted

    def _converts_freely(self, column: _Column, field: Field) -> bool:
        """Whether the model would compute the same from the column's own type."""
        array = column.array
        if array.dtype.name == field.dtype or not array.size:
            return True
        if field.dtype == "float32" and _needs_float64(array):
            return False
        if not column.is_typed:
            return field.dtype in _PYTHON_TYPES
        is_integer = array.dtype.kind in "biu"
        is_stand_in = array.dtype.name not in DTYPES and field.dtype == _natural_type(column, "float32")
        return is_stand_in or (self.sets_own_type and field.dtype in _PYTHON_TYPES[not is_integer :])


def query_key(seed: int, query_id: Any) -> int:
    """Seeds a query's draws. The id counts as text, since a CSV file cannot tell 7 from "7"."""
    digest = hashlib.blake2b(f"{seed}:{query_id}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def part_key(key: int, number: int) -> int:
    """Seeds the draws of one part of a query, or of a part."""
    digest = hashlib.blake2b(struct.pack("<qq", key, number), digest_size=8, person=b"part").digest()
    return int.from_bytes(digest, "little", signed=True)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Several sequences as one whose steps are a flat dict. The field `h` of the sequence `a` is called `a.h`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_dict = isinstance(value, Mapping)
        flat |= {f"{name}.{field}": each for field, each in value.items()} if is_dict else {name: value}
    return flat


def pack_context(fields: Mapping[str, Any], stages: Mapping[int, StageSettings]) -> dict[int, dict[str, bytes]]:
    """The values that the stages declare in `context:`, by stage and name."""
    context: dict[int, dict[str, bytes]] = {}
    for index, stage in stages.items():
        for name, declared in stage.context.items():
            try:
                if fields.get(name) is None:
                    raise InputError(f"the query has no {name}, which context: asks for")
                context.setdefault(index, {})[name] = _one_value(fields[name], name, Layout.parse(declared)).tobytes()
            except InputError as error:
                error.stage = stage.label
                raise
    return context


def max_steps(fields: Mapping[str, Any]) -> int | None:
    given = fields.get("max_steps")
    if given is None or (isinstance(given, str) and not given.strip()):
        return None
    if type(given) is int and 0 < given < 2**63:
        return given
    with suppress(InputError):
        column = _column(given)
        number: int = _one_value(column, "max_steps", Layout.parse("int64")).item()
        if number > 0 and column.array.dtype != bool:
            return number
    raise InputError(f"max_steps should be a whole number, 1 or more, not {given!r:.50}")


def infer(samples: Sequence[Any], model_dtype: str | None) -> tuple[list[Layout], list[int]]:
    """The types that the samples could have, the likeliest first, and their lengths."""
    seen = []
    for value in samples:
        with suppress(InputError):
            columns = _columns(value)
            if columns and all(column.array.ndim and column.array.size for column in columns.values()):
                seen.append(columns)
    # Like torch, take plain numbers as float32, unless that would cost a time stamp its seconds.
    wide = {name for columns in seen for name, column in columns.items() if _needs_float64(column.array)}

    def float_type(name: Any) -> str:
        return "float64" if name in wide or model_dtype == "float64" else "float32"

    by_shape: dict[frozenset[Any], Counter[Layout]] = defaultdict(Counter)
    for columns in seen:
        fields = [
            Field(name, _natural_type(each, float_type(name)), each.array.shape[1:]) for name, each in columns.items()
        ]
        by_shape[frozenset((field.name, field.shape) for field in fields)][Layout(tuple(fields))] += 1
    candidates = []
    for layouts in sorted(by_shape.values(), key=lambda layouts: -layouts.total())[:_SHAPES_TRIED]:
        # A model of floats also takes whole numbers, so any fraction makes floats the first try.
        found = sorted((layout for layout, _ in layouts.most_common()), key=lambda each: -each.float_fields)
        floats = Layout(tuple(f._replace(dtype=float_type(f.name)) for f in found[0].fields))
        candidates += [*found, floats, found[0].as_integers()]
    return list(dict.fromkeys(candidates)), [len(next(iter(columns.values())).array) for columns in seen]


def _natural_type(column: _Column, float_type: str) -> str:
    name = column.array.dtype.name
    if "float" in name:
        return name if column.is_typed and name in DTYPES else float_type
    return name if name in DTYPES else "int64"


def _needs_float64(array: np.ndarray) -> bool:
    """Whether float32 would change a number by 1 or more. It holds every whole number only up to 2**24."""
    if array.dtype.name not in ("int32", "int64", "uint32", "uint64", "float64") or not array.size:
        return False
    sizes = np.abs(array.astype(np.float64, copy=False))
    large = sizes[(sizes > 2**24) & (sizes < 2**63)]
    return bool((large.astype(np.float32) != large).any())


def _one_value(value: Any, name: str, layout: Layout) -> np.ndarray:
    try:
        array, shape = _column(value).array, layout.fields[0].shape
        # A cell that holds one number reads as a sequence of one.
        return InputType(layout).convert((array.reshape(shape) if array.size == 1 == np.prod(shape) else array)[None])
    except InputError as error:
        raise InputError(f"{name} should be {layout}: {error}") from None


def _columns(value: Any) -> dict[Any, _Column]:
    """The arrays in a dict of sequences or a sequence of dicts, by name. That of a plain sequence is called None."""
    value = _plain(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        if not all(isinstance(step, Mapping) and step.keys() == value[0].keys() for step in value):
            raise InputError("the input's steps do not all have the same keys")
        value = {name: [step[name] for step in value] for name in value[0]}
    if isinstance(value, Mapping):
        return {name: _column(part) for name, part in value.items()}
    return {None: _column(value)}


def _plain(value: Any) -> Any:
    """The numbers in a cell of a text file, or in a ragged Parquet list."""
    try:
        if isinstance(value, str):
            return parse_numbers(value)
    except ValueError as error:
        raise InputError(str(error)) from None
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


def _integers(value: Any) -> np.ndarray | None:
    """A list of whole numbers as int64, or else None. Token ids take NumPy nearly three times as long."""
    try:
        if isinstance(value, list) and value and type(value[0]) is int:
            return np.frombuffer(struct.pack(f"{len(value)}q", *value), _TOKEN_IDS[0])
    except struct.error:
        pass
    return None


def _column(value: Any) -> _Column:
    if type(value) is _Column:
        return value
    value = leaf = _plain(value)
    if (ids := _integers(value)) is not None:
        return _Column(ids, False)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise InputError("the input's steps differ in shape") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError("the input holds something other than numbers of at most 64 bits, such as text or null")
    if array.ndim > _MOST_DIMENSIONS:
        raise InputError(f"the input is nested {array.ndim} deep, and the limit is {_MOST_DIMENSIONS}")
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    return _Column(array, isinstance(leaf, np.ndarray | np.generic))


def _within_limit(array: np.ndarray, step_bytes: int | None = None) -> np.ndarray:
    if (array.nbytes if step_bytes is None else len(array) * step_bytes) > MAX_QUERY_BYTES:
        raise InputError(f"the input is over the limit of {MAX_QUERY_BYTES >> 20} MiB for one query; split it")
    return array


def _cast(array: np.ndarray, field: Field) -> np.ndarray:
    """Floats may be rounded. Anything else must survive exactly."""
    if array.dtype.kind == "c" and "complex" not in field.dtype:
        raise InputError(f"the input is complex, and the stage takes {field.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(field.dtype)
        inexact = field.is_float or "complex" in field.dtype
        changed = np.isinf(converted) & ~np.isinf(array) if inexact else converted != array
    if not inexact and array.dtype.kind == "f" and array.size and 2**53 <= np.abs(array).max() < 2**63:
        raise InputError("the input has a decimal point beside an integer too large to survive it")
    if changed.any():
        hint = "" if inexact else "; if the model takes fractions, say so with takes:"
        raise InputError(f"the input holds {array[changed][0]}, which {field.dtype} cannot hold{hint}")
    return converted
