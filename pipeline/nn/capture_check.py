"""Observing one real call of some modules, to learn whether a CUDA graph could replace the next."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from stepline.workers.checks.mutation import StateGuard
from stepline.workers.torch_internals import DispatchMode, tensors_in, written_tensors
from stepline.workers.values import is_plain

T = TypeVar("T")


class CaptureCheck(DispatchMode):
    """Runs calls unchanged, and notes what they read, write and allocate."""

    def __init__(self, modules: Iterable[nn.Module], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.guard = StateGuard(modules)
        self.blocker = self.guard.blocker
        """Why there can be no graph, or None."""
        self.changes_state = self.draws = False
        self.bytes = 0
        """The size of all that the calls computed."""
        self.written: dict[Tensor, Tensor] = {}
        """Each of the modules' tensors that a call wrote to, with its value before."""
        self.used: list[set[int]] = []
        """For each call, the addresses of the modules' tensors that it used."""
        self._device = inputs[0].device
        self._inputs = {address(tensor) for tensor in inputs}
        self._held: dict[int, list[Tensor]] = {}
        for tensor in self.guard.tensors:
            self._held.setdefault(address(tensor), []).append(tensor)
        self._known = {0, *self._inputs, *self._held}

    def run(self, function: Callable[..., T], *args: Any) -> T:
        if self.blocker:
            return function(*args)
        self.used.append(set())
        generators = _host_generators()
        with self:
            result = function(*args)
        if generators != _host_generators():
            self.blocker = "it draws random numbers on the host"
        if not self.guard.holds():
            self.blocker, self.changes_state = "it changes Python state, which a graph would not repeat", True
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.blocker:
            return func(*args, **kwargs)
        for tensor in filter(is_plain, written_tensors(func, args, kwargs)):
            self._note_write(tensor)
        result = func(*args, **kwargs)
        self._note_operation(func, tensors_in((args, kwargs)), tensors_in(result))
        return result

    def _note_write(self, target: Tensor) -> None:
        if address(target) in self._inputs:
            self.blocker = "it changes its input in place"
        for tensor in self._held.get(address(target), ()):
            if tensor.requires_grad:
                self.blocker = "it changes a parameter in place"
            elif tensor not in self.written:
                self.written[tensor] = tensor.clone()

    def _note_operation(self, func: Any, reads: list[Tensor], results: list[Tensor]) -> None:
        if not all(map(is_plain, reads + results)):
            self.blocker = "it uses tensors that are not plain and dense"
            return
        read = {address(tensor) for tensor in reads}
        on_device = any(tensor.device == self._device for tensor in reads + results)
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if not read <= self._known and func.overloadpacket is not torch.ops.aten.lift_fresh:
            self.blocker = "it reads a tensor that its modules do not hold"
        elif any(t.device != self._device and (address(t) in self._held or (on_device and t.ndim)) for t in reads):
            self.blocker = f"it reads a tensor that is not on {self._device}"
        elif on_device and any(t.device != self._device and t.ndim and t.numel() for t in results):
            self.blocker = f"it moves a tensor off {self._device}"
        elif on_device and torch.Tag.data_dependent_output in func.tags:
            self.blocker = "it reads a value on the host, as .item() or a branch on a value does"
        elif draws and not on_device:
            self.blocker = "it draws random numbers on the host"
        self.draws |= draws
        self.used[-1] |= read & self._held.keys()
        self.bytes += sum(tensor.nbytes for tensor in results if address(tensor) not in read)
        self._known.update(map(address, results))


def address(tensor: Tensor) -> int:
    """The address of the tensor's storage, which its views share."""
    return tensor.untyped_storage().data_ptr()


def _host_generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]
