"""From what users give to rows of exactly the first stage's type. Nothing is rounded, wrapped or guessed on the way."""

import hashlib
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stepline.ipc.layout import DTYPES, Field, Layout
from stepline.runtime.number_text import parse_numbers
from stepline.workers.plans import MAX_QUERY_BYTES
from stepline.workers.settings import StageSettings

_INTEGER = Layout.parse("int64")
_SHAPES_TRIED = 4
# NumPy stops at 64, and time and the batch add theirs.
_MOST_DIMENSIONS = 32


class InputError(ValueError):
    """One query's input cannot be used."""

    stage: str | None = None
    """The stage that wanted it, if not the first."""


def query_key(seed: int, query_id: Any) -> int:
    """Seeds a query's draws. The id counts as text, since a CSV file cannot tell 7 from "7"."""
    digest = hashlib.blake2b(f"{seed}:{query_id}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def to_rows(value: Any, layout: Layout, bounds: Mapping[int, tuple[int, int]]) -> np.ndarray:
    """A sequence as `uint8[T, row_bytes]`."""
    fits = type(value) is np.ndarray and value.ndim and (value.dtype, value.shape[1:]) == layout.bare
    if fits and value.nbytes <= MAX_QUERY_BYTES:  # The usual case.
        return layout.pack(_in_vocabulary(value, bounds.get(0)))
    columns = _columns(value)
    if not layout.is_dict:
        if isinstance(columns, dict):
            raise InputError(f"the input should be a sequence of {layout}, not of objects")
        return layout.pack(_convert(columns, layout.fields[0], bounds.get(0)))
    if not isinstance(columns, dict):
        if columns.shape != (0,):
            raise InputError(f"the input should be a sequence of {layout}")
        columns = {field.name: columns for field in layout.fields}
    if columns.keys() != {field.name for field in layout.fields}:
        raise InputError(f"the input has the keys {', '.join(map(str, columns))}, and the stage takes {layout}")
    steps = {str(f.name): _convert(columns[f.name], f, bounds.get(i)) for i, f in enumerate(layout.fields)}
    if len({len(part) for part in steps.values()}) > 1:
        raise InputError(f"the input's parts differ in length: { {name: len(part) for name, part in steps.items()} }")
    return layout.pack(steps)


def pack_context(fields: Mapping[str, Any], stages: Sequence[StageSettings]) -> dict[int, dict[str, bytes]]:
    """The values that the stages declare in `context:`, by stage and name."""
    context: dict[int, dict[str, bytes]] = {}
    for index, stage in enumerate(stages):
        for name, declared in stage.context.items():
            try:
                if fields.get(name) is None:
                    raise InputError(f"the query has no {name}, which context: asks for")
                context.setdefault(index, {})[name] = _one_value(fields[name], name, Layout.parse(declared))
            except InputError as error:
                error.stage = stage.label
                raise
    return context


def max_steps(fields: Mapping[str, Any]) -> int | None:
    given = fields.get("max_steps")
    if given is None or (isinstance(given, str) and not given.strip()):
        return None
    number = int(np.frombuffer(_one_value(given, "max_steps", _INTEGER), np.int64)[0])
    if number < 1:
        raise InputError(f"max_steps should be 1 or more, not {number}")
    return number


def _one_value(value: Any, name: str, layout: Layout) -> bytes:
    try:
        array = _array(value)
        # A cell that holds one number reads as a sequence of one.
        shape = layout.fields[0].shape
        return to_rows(
            (array.reshape(shape) if array.size == 1 == np.prod(shape) else array)[None], layout, {}
        ).tobytes()
    except InputError as error:
        raise InputError(f"{name} should be {layout}: {error}") from None


def as_sequence(step: Any, layout: Layout | None) -> Any:
    """One item of a live input: a step, or several where it has a dimension more than the stage takes."""
    if isinstance(step, dict):
        return [step]
    array = _array(step)
    return array if layout and array.ndim > len(layout.fields[0].shape) else array[None]


def as_arrays(value: Any) -> Any:
    """The costly part of `to_rows`, for another process to do. A bad input stays as it is, for `to_rows` to refuse."""
    if isinstance(value, list) and value and type(value[0]) is int:
        with suppress(struct.error):  # Token ids take NumPy nearly three times as long.
            return np.frombuffer(struct.pack(f"{len(value)}q", *value), np.int64)
    try:
        return _columns(value)
    except InputError:
        return value


def infer(samples: Sequence[Any], model_dtype: str | None) -> tuple[list[Layout], list[int]]:
    """The types that the samples could have, the likeliest first, and their lengths."""
    seen = [described for value in samples if (described := _describe(value, model_dtype))]
    by_shape: dict[frozenset[Any], Counter[Layout]] = defaultdict(Counter)
    for layout, _ in seen:
        by_shape[frozenset((field.name, field.shape) for field in layout.fields)][layout] += 1
    candidates = []
    for layouts in sorted(by_shape.values(), key=lambda layouts: -layouts.total())[:_SHAPES_TRIED]:
        # A model of floats also takes whole numbers, so any fraction makes floats the first try.
        found = sorted((layout for layout, _ in layouts.most_common()), key=lambda each: -each.float_fields)
        floats = Layout(tuple(f if f.is_float else f._replace(dtype=_float(model_dtype)) for f in found[0].fields))
        candidates += [*found, floats, found[0].as_integers()]
    return list(dict.fromkeys(candidates)), [length for _, length in seen]


def _float(model_dtype: str | None) -> str:
    return "float64" if model_dtype == "float64" else "float32"


def _describe(value: Any, model_dtype: str | None) -> tuple[Layout, int] | None:
    try:
        columns = _columns(value)
    except InputError:
        return None
    fields, length = [], 0
    for name, array in columns.items() if isinstance(columns, dict) else [(None, columns)]:
        if not array.ndim or not array.size:
            return None
        dtype = array.dtype.name if array.dtype.name in DTYPES else "int64"
        # Numbers from a text file have no width of their own, and a model with weights sets it.
        if "float" in array.dtype.name and (model_dtype or not isinstance(value, np.ndarray) or dtype == "int64"):
            dtype = _float(model_dtype)
        fields.append(Field(name, dtype, array.shape[1:]))
        length = len(array)
    return (Layout(tuple(fields)), length) if fields else None


def _columns(value: Any) -> np.ndarray | dict[Any, np.ndarray]:
    """A dict of sequences, or a sequence of dicts, becomes a dict of arrays."""
    if isinstance(value, np.ndarray):
        return _array(value)
    if isinstance(value, str):
        value = _parse(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        if not all(isinstance(step, Mapping) and step.keys() == value[0].keys() for step in value):
            raise InputError("the input's steps do not all have the same keys")
        value = {name: [step[name] for step in value] for name in value[0]}
    return {name: _array(part) for name, part in value.items()} if isinstance(value, Mapping) else _array(value)


def _parse(text: str) -> Any:
    try:
        return parse_numbers(text)
    except ValueError as error:
        raise InputError(str(error)) from None


def _array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(_parse(value) if isinstance(value, str) else value)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError):
        raise InputError("the input's steps differ in shape") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError("the input holds something other than numbers of at most 64 bits, such as text or null")
    if array.ndim > _MOST_DIMENSIONS:
        raise InputError(f"the input is nested {array.ndim} deep, and the limit is {_MOST_DIMENSIONS}")
    return array


def _convert(array: np.ndarray, field: Field, bounds: tuple[int, int] | None) -> np.ndarray:
    if array.shape == (0,):
        return np.zeros((0, *field.shape), field.dtype)
    if not array.ndim or array.shape[1:] != field.shape:
        raise InputError(f"the input has shape {list(array.shape)}, and the stage takes a sequence of {field}")
    if len(array) * field.bytes > MAX_QUERY_BYTES:
        raise InputError(f"the input is over the limit of {MAX_QUERY_BYTES >> 20} MiB for one query; split it")
    converted = array
    if array.dtype != field.dtype:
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
    return _in_vocabulary(converted, bounds)


def _in_vocabulary(steps: np.ndarray, bounds: tuple[int, int] | None) -> np.ndarray:
    if bounds and steps.size:
        # For a short array, `min` and `max` take several times as long.
        for token in (steps.item(steps.argmin()), steps.item(steps.argmax())):
            if not bounds[0] <= token < bounds[1]:
                raise InputError(f"token id {token} is outside the model's vocabulary, 0 to {bounds[1] - 1}")
    return steps
