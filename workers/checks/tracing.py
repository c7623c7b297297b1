"""Modes that watch a model's operations, for the checks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stepline.workers.checks.tolerance import coarsest, tolerance
from stepline.workers.torch_internals import (
    DispatchMode,
    is_dynamo_imported,
    is_mutating,
    tensors_in,
    tree_map_only,
    version,
)

_KEEPS_VALUES = {
    *("long", "to", "view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "clone", "__getitem__")
}
# No kernel rounds them, and a model may compare what they give with an exact value.
_COPIES = {"clone", "index", "index_select", "gather", "cat", "stack", "where"}
_PRODUCTS = ("mm", "mv", "dot", "conv", "linear", "attention", "rnn")
# Their integers index the very tensor that they were chosen from, so no value can put them out of range.
_SELECTIONS = {"argmax", "argmin", "max", "min", "topk", "sort", "argsort"}

_eager_lock, _eager_stances = threading.Lock(), ExitStack()
_eager_scopes = 0


@contextmanager
def eagerly() -> Iterator[None]:
    """Inside, code under `torch.compile` runs as written. A check must see its operations, and not compile anew.

    The setting is global, so it is restored only when the last thread leaves.
    """
    global _eager_scopes
    with _eager_lock:
        if is_dynamo_imported():
            _eager_stances.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_scopes += 1
    try:
        yield
    finally:
        with _eager_lock:
            _eager_scopes -= 1
            if not _eager_scopes:
                _eager_stances.close()


class Tracer(TorchFunctionMode):
    """Counts a step's operations, and finds the tables that its inputs index.

    An index out of range is a fatal fault on a GPU, so the runtime checks such inputs beforehand.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.operations = 0
        self.bounds: dict[int, tuple[int, int]] = {}
        """The half-open range of valid values, by the input's number."""
        self.tables: dict[int, Tensor | None] = {}
        """The table that sets each upper bound."""
        self.has_scalars = False
        """Some result is a single number, which may be a reduction over the batch or a branch on a value."""
        self._traced = [(x, version(x), i, 0) for i, x in enumerate(inputs) if x.dtype in (torch.int32, torch.int64)]
        """Each tensor that holds an input's values, with its version, the input's number, and what was added."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations += isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
        self.has_scalars |= _is_reduced(args, result)
        name = getattr(func, "__name__", "")
        if func is functional.embedding:
            self._bound(args[0], 0, len(args[1]), args[1])
        elif func is functional.one_hot and (classes := (*args[1:], *(kwargs or {}).values(), -1)[0]) > 0:
            self._bound(args[0], 0, classes)
        elif name == "__getitem__" and isinstance(
            index := args[1][0] if type(args[1]) is tuple and args[1] else args[1], Tensor
        ):
            self._bound(index, -len(args[0]), len(args[0]), args[0])
        elif name == "index_select" and len(args) == 3:
            self._bound(args[2], 0, args[0].shape[args[1]], args[0])
        elif name in ("add", "__add__", "__radd__") and len(args) == 2 and type(args[1]) is int and not kwargs:
            self._traced += [(result, version(result), i, added + args[1]) for i, added in self._sources(args[0])]
        elif name in _KEEPS_VALUES and args and isinstance(result, Tensor) and result.numel() == args[0].numel():
            self._traced += [(result, version(result), *source) for source in self._sources(args[0])]
        return result

    def _sources(self, tensor: Any) -> list[tuple[int, int]]:
        return [(i, added) for traced, then, i, added in self._traced if traced is tensor and then == version(tensor)]

    def _bound(self, index: Any, low: int, high: int, table: Tensor | None = None) -> None:
        for i, added in self._sources(index):
            known = self.bounds.get(i, (low - added, high - added))
            self.bounds[i] = max(low - added, known[0]), min(high - added, known[1])
            if high - added <= known[1]:
                self.tables[i] = table


def _is_reduced(args: Any, result: Any) -> bool:
    """Whether an operation has made one number of many, as `x.max()`, `mask.any()` and `positions[0]` do."""
    if not (isinstance(result, Tensor) and result.numel() == 1 and args and isinstance(args[0], Tensor)):
        return False
    return args[0].numel() > 1 and not isinstance(args[0], nn.Parameter)


class OperationLog(DispatchMode):
    """Lists the kernels that run, with their shapes. Two runs with the same list round alike."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Any] = []
        self.makes_indices = False
        """Some operation turns floats into integers, which an extreme value could put out of a table's range."""

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        self.entries.append((func, [tensor.shape for tensor in (*given, *made) if not tensor.is_nested]))
        if func.__name__.partition(".")[0] not in _SELECTIONS and any(x.is_floating_point() for x in given):
            self.makes_indices |= bool(made) and not any(y.is_floating_point() or y.dtype == torch.bool for y in made)
        return result


class RoundingNoise(DispatchMode):
    """Moves each operation's result by more than another kernel's rounding would. It shows what rounding can do."""

    def __init__(self, device: torch.device, seed: int, least_precision: torch.dtype | None) -> None:
        super().__init__()
        self._generator, self._least_precision = torch.Generator(device).manual_seed(seed), least_precision

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or is_mutating(func) or func.overloadpacket.__name__ in _COPIES:
            return result
        is_product = any(word in func.__name__ for word in _PRODUCTS)
        return tree_map_only(Tensor, lambda y: self._move(y, is_product), result)

    def _move(self, y: Tensor, is_product: bool) -> Tensor:
        if y.is_nested or not y.is_floating_point() or y.device.type != self._generator.device.type or not y.numel():
            return y
        # A sum's error follows its terms, even where they cancel. Other whole numbers are exact, and may be indices.
        size = y.abs().where(y.isfinite(), 0).double()
        size = size + size.mean() if is_product else size.where(y != y.round(), 0)
        signed = torch.rand(y.shape, generator=self._generator, dtype=torch.float64, device=y.device) * 2 - 1
        return y + (signed * size * tolerance(coarsest(y.dtype, self._least_precision)) / 8).to(y.dtype)


@contextmanager
def in_float32() -> Iterator[None]:
    """Runs a 16-bit model in float32, without a copy of the model."""
    with _WidenFunctions(), _WidenOperations():
        yield


class _WidenFunctions(TorchFunctionMode):
    """For the code that compares types before it runs any operation, as `nn.LSTM` does."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__":
            found = func(*args)
            return _widened(found) if isinstance(found, torch.dtype) else found
        args, kwargs = tree_map_only(nn.Parameter, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


class _WidenOperations(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only((Tensor, torch.dtype), _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.itemsize == 2 and value.is_floating_point() else value
    return torch.float32 if value in (torch.float16, torch.bfloat16) else value
