"""Which calls can share a batch: those whose arguments differ only in their tensors' rows."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from stepline.errors import SetupError
from stepline.nn import gpu
from stepline.nn.watch import is_plain

_CONSTANTS = (type(None), bool, int, float, str)


class Arguments:
    """One call's arguments, taken apart."""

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
        parts = [(x.shape[1:], x.dtype) if isinstance(x, Tensor) else (x, type(x)) for x in self.leaves]
        return self.nest, gpu.settings(device), *parts


class Kind:
    """The model as a function of one kind of call's tensors, and what is known about it."""

    def __init__(self, model: nn.Module, arguments: Arguments, device: torch.device) -> None:
        self.model, self.device = model, device
        self.forget()
        self.sample: list[Tensor] = []
        """A row of an earlier call, kept while the probe needs another that differs."""
        self.title = ", ".join(
            f"{str(x.dtype).removeprefix('torch.')}[{', '.join(['n', *map(str, x.shape[1:])])}]"
            for x in arguments.tensors
        )
        self._nest = arguments.nest
        self._blanks = [... if isinstance(leaf, Tensor) else leaf for leaf in arguments.leaves]
        self.autocast = gpu.settings(device)[0]

    def forget(self) -> None:
        """Start again, as when the model has changed."""
        self.calls = 0
        self.merges: bool | None = None
        """Whether its calls may share a batch. None until a probe could tell."""
        self.wants_graphs = True
        self.ladder: Any = None
        self.note = "one by one, until it comes again"

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        """Any thread may call this, whatever its own modes."""
        given = iter(tensors)
        args, kwargs = self._nest.unflatten([next(given) if leaf is ... else leaf for leaf in self._blanks])
        with torch.inference_mode(False), torch.no_grad(), gpu.autocast(self.device, self.autocast):
            return self.model(*args, **kwargs)


def refuse_training(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if module.training:
            raise SetupError(
                f"{name or type(model).__name__} is in training mode, where dropout draws and batch norm mixes "
                "callers' rows; call model.eval() first"
            )
