"""The float types in which a model computes.

`dtype:` converts a model's weights. Everything else keeps its type until an operation would raise for it, so a counter
or a time stamp is never rounded to 16 bits. `checks/casts.py` finds out at start-up which casts a model needs.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepline.workers.torch_internals import DispatchMode, tensors_in, tree_map_only
from stepline.workers.values import State


def place(model: Any, device: torch.device, dtype_name: str | None, state: Collection[str] = ()) -> torch.dtype | None:
    """Move the model and convert its weights. Returns their dtype, or None if it has none and was given none."""
    dtype: torch.dtype | None = getattr(torch, dtype_name) if dtype_name else None
    if not isinstance(model, nn.Module):
        return dtype

    def move(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.to(device, dtype if holds(dtype, value.dtype) else None)
        return type(value)(map(move, value)) if type(value) in (list, tuple) else value

    found = weights(model, state)
    for tensor in (*found, *(buffer for buffer in model.buffers() if holds(dtype, buffer.dtype))):
        tensor.data = tensor.data.to(device, dtype)
    model.to(device)
    for module in model.modules():
        # `to` misses tensors held as plain attributes, such as state on self.
        vars(module).update({name: move(value) for name, value in vars(module).items()})
    return dtype or next((weight.dtype for weight in found), None)


def weights(model: Any, state: Collection[str] = ()) -> list[Tensor]:
    """A model's float parameters. If it has none, the matrices among its buffers, but for those listed in `state`."""
    if not isinstance(model, nn.Module):
        return []
    matrices = (buffer for name, buffer in model.named_buffers() if buffer.dim() > 1 and name not in state)
    floats = [[tensor for tensor in group if tensor.is_floating_point()] for group in (model.parameters(), matrices)]
    return floats[0] or floats[1]


def submodules(model: Any, prefix: str = "") -> dict[str, nn.Module]:
    """A model's modules by name, its own first. A function has none."""
    return dict(model.named_modules(prefix=prefix)) if isinstance(model, nn.Module) else {}


def holds(wide: torch.dtype | None, narrow: torch.dtype) -> bool:
    """Whether both are float types, and every value of `narrow` fits `wide` exactly."""
    return wide is not None and narrow.is_floating_point and torch.promote_types(wide, narrow) == wide


class Precision:
    """The casts that one model needs. It starts with none, which is the model as plain PyTorch runs it."""

    def __init__(self, dtype: torch.dtype | None, is_chosen: bool) -> None:
        """`dtype` is that of the weights, and `is_chosen` says that the stage's `dtype:` set it."""
        self.dtype, self._is_chosen = dtype, is_chosen
        self.inputs: set[str | None] = set()
        """The input fields that are converted to `dtype` on their way in."""
        self.fresh: dict[str, torch.dtype] = {}
        """The type that steps give a state tensor, where `initial_state` gives another."""
        self.pinned: dict[str, torch.dtype] = {}
        """State tensors that are converted after every step too."""
        self.mode: AbstractContextManager[Any] = nullcontext()
        """Casts inside the step, where converting its arguments is not enough."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        torch.set_default_dtype(torch.float64 if self._is_chosen and self.dtype == torch.float64 else torch.float32)
        try:
            with self.mode:
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    def convert_input(self, value: Any) -> Any:
        def convert(name: str | None, x: Tensor) -> Tensor:
            is_wanted = name in self.inputs or (self._is_chosen and holds(self.dtype, x.dtype))
            return x.to(self.dtype) if is_wanted and x.is_floating_point() else x

        if isinstance(value, Tensor):
            return convert(None, value)
        return {name: convert(name, x) for name, x in value.items()}

    def convert_context(self, context: dict[str, Tensor]) -> dict[str, Tensor]:
        widens = self._is_chosen
        return {name: x.to(self.dtype) if widens and holds(self.dtype, x.dtype) else x for name, x in context.items()}

    def convert_state(self, state: State, is_fresh: bool) -> State:
        for path, dtype in (self.fresh | self.pinned if is_fresh else self.pinned).items():
            state[path] = state[path].to(dtype)
        return state


class _CastOnError:
    """Runs an operation as it is, and if that raises for mixed float types, again with one type."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._dtype = dtype
        self._raised: dict[Any, set[tuple[torch.dtype, ...]]] = {}
        """The operand types for which each operation has raised, as an exception costs more than a small kernel."""

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, torch.dtype | None]:
        """The result, and the type to which the operands were cast, if they were."""
        if func not in self._raised or _float_types(args, kwargs) not in self._raised[func]:
            try:
                return func(*args, **kwargs), None
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or len(set(_float_types(args, kwargs))) < 2:
                    raise
        dtype = self._common_type(func, args, kwargs)
        cast = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        result = func(*cast[0], **cast[1])
        self._raised.setdefault(func, set()).add(_float_types(args, kwargs))
        return result, dtype

    def _common_type(self, func: Callable[..., Any], args: Any, kwargs: Any) -> torch.dtype:
        """That of the tensor which is written to, else of a parameter, else of the model's weights, else the widest."""
        operands = [x for x in tensors_in((args, kwargs)) if x.is_floating_point()]
        written = tensors_in((kwargs.get("out"), args[:1] if writes_in_place(func) else ()))
        # `lerp` is a sum and a product, which would promote, and it is how running averages are written.
        promotes = getattr(func, "__name__", "").partition(".")[0] == "lerp"
        for tensor in (*written, *(x for x in operands if isinstance(x, nn.Parameter) and not promotes)):
            if tensor.is_floating_point():
                return tensor.dtype
        types = [x.dtype for x in operands]
        return self._dtype if self._dtype in types and not promotes else max(types, key=lambda dtype: dtype.itemsize)


class CastOnError(_CastOnError, TorchFunctionMode):
    """Casts for torch's Python functions, so that a whole cell gets one type and can be fused."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})[0]


class CastOnErrorInScript(_CastOnError, DispatchMode):
    """Casts for ATen's operations. It is slower, and reaches into TorchScript."""

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})[0]


def cast_before_rnns(model: Any) -> None:
    """`nn.LSTM` and its kin compare their input's type with their weights' in Python, where no mode can help."""

    def cast(rnn: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        dtype = next(rnn.parameters()).dtype
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)

    for module in submodules(model).values():
        if isinstance(module, nn.RNNBase):
            module.register_forward_pre_hook(cast)


def writes_in_place(func: Any) -> bool:
    """Whether an operation changes its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _float_types(args: Any, kwargs: Any) -> tuple[torch.dtype, ...]:
    return tuple(x.dtype for x in tensors_in((args, kwargs)) if x.is_floating_point())
