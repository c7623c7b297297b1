"""Running a module on other tensors, and with some operations replaced, without touching the module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stepline.workers.cuda.graphs import CaptureError

Edits = Mapping[int, Callable[..., Any]]
"""Functions to call instead, by the operation's number within its branch."""

_HOOKS = (Tensor.register_hook, Tensor.retain_grad, Tensor.register_post_accumulate_grad_hook)


class Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    modes: tuple[bool, bool]

    def reads(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]


class Swap(TorchFunctionMode):
    """Hands each torch function the stand-ins of the sources that it was called with. Other threads see nothing."""

    def __init__(
        self, sources: Sequence[Tensor], stand_ins: dict[int, Tensor], edits: Edits, trace: list[Operation] | None
    ) -> None:
        super().__init__()
        self._stand_ins, self._edits, self._trace = stand_ins, edits, trace
        self._sources = {id(stand_ins[id(source)]): source for source in sources}
        self._count = 0

    def run(self, module: nn.Module, x: Tensor) -> Any:
        with self:
            output = module(self._stand_in(x))
        if self._trace is not None:
            self._trace.append(Operation("return", (output,), {}, output, _modes()))
        return tree_map_only(Tensor, self._stand_in, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOOKS:
            raise CaptureError("it puts a hook on a tensor")
        given = (args, kwargs or {})
        args, kwargs = tree_map_only(Tensor, self._stand_in, given)
        result = self._edits.get(self._count, func)(*args, **kwargs)
        self._count += 1
        if self._trace is not None:
            traced = tree_map_only(Tensor, lambda tensor: self._sources.get(id(tensor), tensor), given)
            self._trace.append(Operation(func, traced[0], traced[1], result, _modes()))
        if args and result is args[0]:
            return given[0][0]  # Or `self.count += 1` would store a stand-in in the module.
        return result

    def _stand_in(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(id(tensor), tensor)


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
