"""The forms in which values pass between a codec and the supervisor, which has no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Part:
    """What `encode` may return in place of plain steps: those of one row of a batch, with settings of its own."""

    steps: Any
    context: Mapping[str, Any] = field(default_factory=dict)
    """Values for the stage's `context`, by name. Each is an array, or a NumPy scalar, of just the declared type."""
    max_steps: int | None = None
    """A lower limit for this row, if the stage generates."""
    note: Any = None
    """Unless None, `decode` gets it as a second argument."""


@dataclass(frozen=True)
class Parts:
    """What `encode` returns for a value that runs as several rows, each with random draws of its own.

    Each row is decoded, and the model's `join(values)` makes the stage's value of the results, in order. For a
    consumer that splits its text, `join` is also called on the first few results, while later ones still run.
    """

    parts: Sequence[Any]
    """Steps, or a `Part`, for each row."""
    note: Any = None
    """Unless None, `join` gets it as a second argument."""
    length: int | None = None
    """The steps in the value, where that is not the sum of the parts'. A server reports it as usage."""


class TensorArray(np.ndarray):
    """An array in a value, which was a tensor and becomes one again wherever there is torch."""


class Values(list[Any]):
    """Many values in one message. Arrays of one type are pickled as one, since each would cost several microseconds."""

    @property
    def are_arrays(self) -> bool:
        """Whether all are arrays that differ only in length."""
        if not self or not isinstance(first := self[0], np.ndarray) or not first.ndim:
            return False
        kind, dtype, dimensions, step = type(first), first.dtype, first.ndim, first.shape[1:]
        return all(type(x) is kind and x.dtype is dtype and x.ndim == dimensions and x.shape[1:] == step for x in self)

    @property
    def are_tensors(self) -> bool:
        return self.are_arrays and type(self[0]) is TensorArray

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.are_arrays:
            return Values, (list(self),)
        return _cut, (np.concatenate(self).view(np.ndarray), type(self[0]), list(map(len, self)))


def _cut(joined: np.ndarray, kind: type[np.ndarray], lengths: list[int]) -> Values:
    joined = joined.view(kind)
    return Values([joined[start:end] for start, end in pairwise(accumulate(lengths, initial=0))])


def map_arrays(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    """Apply `function` to each `TensorArray` in a value's dicts and lists. It gets a plain array."""
    if type(value) is TensorArray:
        return function(value.view(np.ndarray))
    if type(value) is dict:
        return {name: map_arrays(function, item) for name, item in value.items()}
    if type(value) is list and not {TensorArray, dict, list}.isdisjoint(map(type, value)):
        return [map_arrays(function, item) for item in value]
    return value


def mark_tensors(steps: Any) -> Any:
    """A model's steps as a value."""
    if isinstance(steps, dict):
        return {name: part.view(TensorArray) for name, part in steps.items()}
    return steps.view(TensorArray)
