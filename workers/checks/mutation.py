"""Finding Python state that a model changes as it runs. Queries would share it, and a CUDA graph would freeze it."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepline.workers.errors import ModelError
from stepline.workers.torch_internals import version

_MODULE_MACHINERY = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_buffers", "_parameters", "_modules"}
_DEPTH = 24


class Attributes:
    """A model's attributes as they were before its first step, against which every later trial is checked."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._before = dict(_attributes(model, "self", set()))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        yield
        before, after = self._before, dict(_attributes(self._model, "self", set()))
        for path in (*after, *before):
            if path not in before or path not in after or not _same(before[path], after[path]):
                raise ModelError(
                    f"the model changes {path} as it runs. Queries would share it, and a CUDA graph would freeze it. "
                    "Keep it in the state that step returns, or make it a tensor of one row and list it under state:. "
                    "If it is a constant, compute it in the constructor"
                )


def _attributes(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        yield path, (value, version(value))
    elif isinstance(value, np.ndarray):
        yield path, hash(value.tobytes())
    elif isinstance(value, int | float | complex | str | bytes | np.generic | None):
        yield path, repr(value)
    elif id(value) not in seen and path.count(".") + path.count("[") < _DEPTH:
        seen.add(id(value))
        if isinstance(value, Mapping | list | tuple | deque | set):
            yield path, len(value)
        for name, child in _children(value):
            yield from _attributes(child, path + name, seen)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{i}]", child) for i, child in enumerate(value)]
    if isinstance(value, nn.Module):
        members = {name: child for name, child in vars(value).items() if name not in _MODULE_MACHINERY}
        for group in ("_buffers", "_parameters", "_modules"):
            members.update(members.pop(group))
        # Weight norm and pruning recompute `weight` from its parts at every call.
        derived = {name.rpartition("_")[0] for name in members if name.endswith(("_g", "_orig"))}
        return [(f".{name}", child) for name, child in members.items() if name not in derived]
    is_plain_object = not callable(value) and type(value).__module__ not in ("builtins", "logging")
    return [(f".{name}", child) for name, child in getattr(value, "__dict__", {}).items()] if is_plain_object else []


def _same(before: Any, after: Any) -> bool:
    if not isinstance(before, tuple) or not isinstance(after, tuple):
        return type(before) is type(after) and before == after
    return before[1] == after[1] if before[0] is after[0] else torch.equal(before[0], after[0])
