"""Which calls can share a batch: those of one *signature*, whose arguments differ only in their tensors' rows."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepline.errors import SetupError
from stepline.nn import gpu
from stepline.workers.checks.tolerance import coarsest
from stepline.workers.torch_internals import tree_flatten
from stepline.workers.values import is_plain

_CONSTANTS = (type(None), bool, int, float, str)


class Arguments:
    """One call's arguments, flattened."""

    __slots__ = ("leaves", "nest", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.nest = tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        if not self.tensors:
            raise TypeError("a call needs at least one tensor, whose first dimension is the batch")
        if torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors):
            raise ValueError("Shared passes no gradients back; detach the input, or call the model directly")

    def tensors_on(self, device: torch.device) -> list[Tensor]:
        return [(x.detach() if x.requires_grad else x).to(device) for x in self.tensors]

    def rows(self) -> int:
        """The batch size, or 0 if the arguments are not one batch."""
        if not all(type(leaf) in _CONSTANTS or (is_plain(leaf) and leaf.ndim) for leaf in self.leaves):
            return 0
        counts = {tensor.shape[0] for tensor in self.tensors}
        return counts.pop() if len(counts) == 1 else 0

    def key(self, device: torch.device) -> Hashable:
        """A value that is equal for calls of one signature."""
        parts = [(x.shape[1:], x.dtype) if isinstance(x, Tensor) else (x, type(x)) for x in self.leaves]
        return self.nest, gpu.autocast_dtype(device), gpu.backend_settings(), *parts


class Forward:
    """The model as a function of a signature's tensors. Any thread may call it, whatever its own modes."""

    def __init__(self, model: nn.Module, arguments: Arguments, device: torch.device) -> None:
        self.model, self.device, self._autocast = model, device, gpu.autocast_dtype(device)
        self._nest = arguments.nest
        self._template = [... if isinstance(leaf, Tensor) else leaf for leaf in arguments.leaves]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        args, kwargs = self._nest.unflatten([next(given) if leaf is ... else leaf for leaf in self._template])
        with torch.inference_mode(False), torch.no_grad(), gpu.autocast(self.device, self._autocast):
            return self.model(*args, **kwargs)

    def precision(self, tensors: Sequence[Tensor]) -> torch.dtype:
        """The least precise float type among the weights, autocast and these tensors."""
        return coarsest(self._autocast, *(tensor.dtype for tensor in (*tensors, *self.model.parameters())))


def refuse_training(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if module.training:
            raise SetupError(
                f"{name or type(model).__name__} is in training mode, where dropout draws and batch norm mixes "
                "callers' rows; call model.eval() first"
            )
