"""Turning the sequences of a `map` into queries. Runs of short ones become bundles."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.runtime import Query, Runtime
from stepline.runtime.inputs import as_arrays
from stepline.workers.values import to_arrays

_FEWEST = 4
# A sequence waits about this long for others. It also bounds the memory that long ones take meanwhile.
_GATHERING_SECONDS = 0.005
# A bundle that fails runs twice. So many times its sequences then go alone, which bounds the waste.
_ALONE_AFTER_FAILURE = 16


class Bundler:
    def __init__(self, runtime: Runtime, snapshot: Callable[[Any], Any], fields: dict[str, Any]) -> None:
        self._runtime, self._snapshot, self._fields = runtime, snapshot, fields
        self._next_id = self._alone_until = 0

    def queries(self, sequences: Iterable[Any]) -> Iterator[Query]:
        # None of the caller's code runs while a list is read, so joining its items is the only copy that they need.
        is_stored = type(sequences) in (list, tuple)
        values = iter(sequences) if is_stored else (self._snapshot(value) for value in sequences)
        while True:
            first, limits = self._next_id, self._runtime.bundle_limits
            size = max(1, limits.sequences) if first >= self._alone_until else 1
            if not (group := list(islice(values, size)) if is_stored or size == 1 else _gather(values, size)):
                return
            self._next_id += len(group)
            if len(group) >= _FEWEST and (joined := _join(group, limits.mean_steps * len(group))):
                yield Query(joined[0], first, self._fields, lengths=joined[1])
            else:
                for number, value in enumerate(group, first):
                    yield Query(self._snapshot(value) if is_stored else value, number, self._fields)

    def undo(self, bundle: Query, lengths: list[int]) -> list[Query]:
        """The members of a bundle that failed, to run alone. Each then gets its own output or error."""
        self._alone_until = max(self._alone_until, self._next_id) + _ALONE_AFTER_FAILURE * len(lengths)
        members = np.split(bundle.input, list(accumulate(lengths[:-1])))
        return [Query(value, number, self._fields) for number, value in enumerate(members, bundle.id)]


def _gather(values: Iterator[Any], size: int) -> list[Any]:
    group, due = [], time.monotonic() + _GATHERING_SECONDS
    for value in values:
        group.append(value)
        if len(group) == size or time.monotonic() > due:
            break
    return group


def _join(group: list[Any], most_steps: float) -> tuple[np.ndarray, list[int]] | None:
    """A copy of the sequences end to end, and their lengths, if they are short and of one type."""
    kinds = set(map(type, group))
    try:
        if kinds == {list} and sum(map(len, group)) <= most_steps:
            group = list(map(as_arrays, group))
        lengths = [each.shape[0] for each in group]
        if 0 in lengths or sum(lengths) > most_steps or len({each.dtype for each in group}) > 1:
            return None
        if kinds == {Tensor}:
            return to_arrays(torch.cat(group)), lengths
        return (np.concatenate(group), lengths) if kinds in ({list}, {np.ndarray}) else None
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # Alone, each is taken or refused as usual.


def split(output: Any, lengths: list[int] | None) -> Any:
    """A bundle's output as its members'. Each is a copy, since a view would keep all the others alive.

    Without `lengths`, each member has only its last step.
    """
    if isinstance(output, dict):
        members = zip(*(split(part, lengths) for part in output.values()), strict=True)
        return [dict(zip(output, member, strict=True)) for member in members]
    copying: Any = torch  # Its stubs say that these return nothing.
    return copying.unbind_copy(output) if lengths is None else copying.split_with_sizes_copy(output, lengths)
