"""Observing one real call of some modules, to learn whether a graph could stand in for the next."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepline.nn.watch import Watch, is_plain

T = TypeVar("T")

_NORM_STATISTICS = ("running_mean", "running_var")


class Audit(TorchDispatchMode):
    def __init__(self, modules: Iterable[nn.Module], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.watch = Watch(modules)
        self.obstacle = self.watch.obstacle
        """Why there can be no graph, or None."""
        self.restless = False
        """The call changed Python state, so the watch will never hold."""
        self.draws = False
        self.bytes = 0
        """The size of all that the call computed."""
        self.written: dict[Tensor, Tensor] = {}
        """Each of the modules' tensors that the call wrote to, with its value before."""
        self.touched: set[int] = set()
        """The addresses of the modules' tensors that the latest `run` used."""
        self._device = inputs[0].device
        self._inputs = {address(tensor) for tensor in inputs}
        self._held: dict[int, list[Tensor]] = {}
        for tensor in self.watch.tensors:
            self._held.setdefault(address(tensor), []).append(tensor)
        self._known = {0, *self._inputs, *self._held}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch._dynamo, which takes seconds.

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, to the same effect as without the audit."""
        if self.obstacle:
            return function(*args)
        self.touched, generators = set(), _host_generators()
        with self:
            result = function(*args)
        if generators != _host_generators():
            self.obstacle = "it draws random numbers on the host"
        if not self.watch.holds():
            self.obstacle, self.restless = "it changes Python state, which a graph would not repeat", True
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle:
            return func(*args, **kwargs)
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for tensor in _tensors(_targets(func, named)):
            self._note_write(tensor)
        result = func(*args, **kwargs)
        self._note_call(func, _tensors(named), _tensors(result))
        return result

    def _note_write(self, target: Tensor) -> None:
        if not is_plain(target):
            return
        if address(target) in self._inputs:
            self.obstacle = "it changes its input in place"
        for tensor in self._held.get(address(target), ()):
            if tensor.requires_grad:
                self.obstacle = "it changes a parameter in place"
            elif tensor not in self.written:
                self.written[tensor] = tensor.clone()

    def _note_call(self, func: Any, reads: list[Tensor], results: list[Tensor]) -> None:
        if not all(map(is_plain, reads + results)):
            self.obstacle = "it uses tensors that are not plain and dense"
            return
        read = {address(tensor) for tensor in reads}
        on_device = any(tensor.device == self._device for tensor in reads + results)
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if not read <= self._known and func.overloadpacket is not torch.ops.aten.lift_fresh:
            self.obstacle = "it reads a tensor that its modules do not hold"
        elif any(t.device != self._device and (address(t) in self._held or (on_device and t.ndim)) for t in reads):
            self.obstacle = f"it reads a tensor that is not on {self._device}"
        elif on_device and any(t.device != self._device and t.ndim and t.numel() for t in results):
            self.obstacle = f"it moves a tensor off {self._device}"
        elif on_device and torch.Tag.data_dependent_output in func.tags:
            self.obstacle = "it reads a value on the host, as .item() or a branch on a value does"
        elif draws and not on_device:
            self.obstacle = "it draws random numbers on the host"
        self.draws |= draws
        self.touched |= read & self._held.keys()
        self.bytes += sum(tensor.nbytes for tensor in results if address(tensor) not in read)
        self._known.update(map(address, results))


def address(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()


def _targets(func: Any, named: dict[str, Any]) -> list[Any]:
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if named.get("training") or named.get("use_input_stats"):  # Batch norm's schema does not admit to its writes.
        names += _NORM_STATISTICS
    return [named.get(name) for name in names]


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _host_generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]
