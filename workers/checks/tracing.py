"""Modes that watch a model's operations, for the checks."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from sys import modules
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stepline.workers.checks.tolerance import coarsest, tolerance
from stepline.workers.errors import ModelError
from stepline.workers.models.adapters import BIDIRECTIONAL
from stepline.workers.torch_internals import DispatchMode, tree_map_only, version
from stepline.workers.values import tensors_in

_KEEPS_VALUES = {"long", "to", "view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "__getitem__"}
_PRODUCTS = ("mm", "mv", "dot", "conv", "linear", "attention", "rnn")
# Their integers index the very tensor that they were chosen from, so no value can put them out of range.
_SELECTIONS = {"argmax", "argmin", "max", "min", "topk", "sort", "argsort"}
_MOST_SCALARS = 16


def eagerly() -> AbstractContextManager[Any]:
    """Inside, code under `torch.compile` runs as written. A check must see its operations, and not compile anew."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in modules else nullcontext()


class Tracer(TorchFunctionMode):
    """Counts a step's operations, and finds the tables that its inputs index.

    An index out of range is a fatal fault on a GPU, so the runtime checks such inputs beforehand.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.operations = 0
        self.bounds: dict[int, tuple[int, int]] = {}
        """The half-open range of valid values, by the input's number."""
        self.has_scalars = False
        """Some result is a single number, which may be a reduction over the batch or a branch on a value."""
        self._traced = [(x, version(x), i) for i, x in enumerate(inputs) if x.dtype in (torch.int32, torch.int64)]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations += isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
        self.has_scalars |= _is_reduced(args, result)
        name = getattr(func, "__name__", "")
        if func is functional.embedding:
            self._bound(args[0], 0, len(args[1]))
        elif func is functional.one_hot and (classes := (*args[1:], *(kwargs or {}).values(), -1)[0]) > 0:
            self._bound(args[0], 0, classes)
        elif name == "__getitem__" and isinstance(args[1], Tensor):
            self._bound(args[1], -len(args[0]), len(args[0]))
        elif name in _KEEPS_VALUES and args and isinstance(result, Tensor) and result.numel() == args[0].numel():
            self._traced += [(result, version(result), i) for i in self._sources(args[0])]
        return result

    def _sources(self, tensor: Any) -> list[int]:
        return [i for traced, then, i in self._traced if traced is tensor and then == version(tensor)]

    def _bound(self, index: Any, low: int, high: int) -> None:
        for i in self._sources(index):
            known = self.bounds.get(i, (low, high))
            self.bounds[i] = max(low, known[0]), min(high, known[1])


def _is_reduced(args: Any, result: Any) -> bool:
    """Whether an operation has made one number of many, as `x.max()`, `mask.any()` and `positions[0]` do."""
    if not (isinstance(result, Tensor) and result.numel() == 1 and args and isinstance(args[0], Tensor)):
        return False
    return args[0].numel() > 1 and not isinstance(args[0], nn.Parameter)


class ScalarWatch(TorchFunctionMode):
    """Notices when a single number in a step has a sign or a magnitude that it has never had.

    That is how rows start to mix long after start-up, as in `if (x == STOP).any():` or `x / x.max().clamp(min=1)`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._scalars: list[Tensor] = []
        self._seen: set[tuple[int, Any]] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and isinstance(result, Tensor) and result.numel() == 1:
            self._scalars.append(result)
        return result

    def found_new(self) -> bool:
        """Call after each step."""
        scalars, self._scalars, known = self._scalars, [], len(self._seen)
        self._seen.update((min(place, _MOST_SCALARS), _magnitude(each.item())) for place, each in enumerate(scalars))
        return len(self._seen) > known


def _magnitude(number: complex) -> Any:
    real = number.real
    return (real > 0, math.frexp(real)[1]) if real and math.isfinite(real) else str(real)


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

    def __init__(self, device: torch.device, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or func._schema.is_mutable:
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
        return y + (signed * size * tolerance(coarsest(y.dtype)) / 8).to(y.dtype)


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
