"""Watching a model while it takes its trial steps."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stepline.workers.errors import ModelError
from stepline.workers.models.forms import BIDIRECTIONAL

_KEEPS_VALUES = {"long", "to", "view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "__getitem__"}
_MODULE_MACHINERY = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"_buffers", "_parameters", "_modules"}
_DEPTH = 24


def _version(tensor: Tensor) -> int:
    """Counts in-place changes, except to what a step makes under `inference_mode`."""
    return 0 if tensor.is_inference() else tensor._version


class Tracer(TorchFunctionMode):
    """Counts a step's operations, and finds the tables that its inputs index.

    An index out of range is a fatal fault on a GPU, so the runtime checks such inputs beforehand.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.operations = 0
        self.bounds: dict[int, tuple[int, int]] = {}
        """The half-open range of valid values, by the input's number."""
        self._traced = [(x, _version(x), i) for i, x in enumerate(inputs) if x.dtype in (torch.int32, torch.int64)]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations += isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
        name = getattr(func, "__name__", "")
        if func is functional.embedding:
            self._bound(args[0], 0, len(args[1]))
        elif func is functional.one_hot and (classes := (*args[1:], *(kwargs or {}).values(), -1)[0]) > 0:
            self._bound(args[0], 0, classes)
        elif name == "__getitem__" and isinstance(args[1], Tensor):
            self._bound(args[1], -len(args[0]), len(args[0]))
        elif name in _KEEPS_VALUES and args and isinstance(result, Tensor) and result.numel() == args[0].numel():
            self._traced += [(result, _version(result), i) for i in self._sources(args[0])]
        return result

    def _sources(self, tensor: Any) -> list[int]:
        return [i for traced, version, i in self._traced if traced is tensor and version == _version(tensor)]

    def _bound(self, index: Any, low: int, high: int) -> None:
        for i in self._sources(index):
            known = self.bounds.get(i, (low, high))
            self.bounds[i] = max(low, known[0]), min(high, known[1])


@contextmanager
def no_bidirectional_steps(model: Any) -> Iterator[None]:
    """A bidirectional RNN is fine over a prompt or over frequencies, but not over a sequence of one."""

    def refuse(rnn: nn.Module, args: tuple[Any, ...]) -> None:
        x = args[0] if args else None
        if isinstance(x, Tensor) and (x.dim() == 2 or x.shape[1 if rnn.batch_first else 0] == 1):
            raise ModelError(BIDIRECTIONAL)

    with ExitStack() as hooks:
        for module in model.modules() if isinstance(model, nn.Module) else ():
            if isinstance(module, nn.RNNBase) and module.bidirectional:
                hooks.callback(module.register_forward_pre_hook(refuse).remove)
        yield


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
        yield path, (value, _version(value))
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
