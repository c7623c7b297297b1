"""Swapping fused kernels into a model that knows nothing of them.

Operations are swapped, not modules, so subclasses, hooks and tied weights stay right. A replayed graph pays nothing.
"""

import logging
from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.workers.kernels.calls import as_recurrence
from stepline.workers.kernels.cpu import CpuLayers
from stepline.workers.kernels.layer import Kind, Weights, is_ordinary
from stepline.workers.kernels.overlap import Overlap
from stepline.workers.kernels.tiles import Card

log = logging.getLogger(__name__)

_LAUNCH_NOTHING = {Tensor.dim, Tensor.size}

# Watching costs a microsecond an operation, a quarter of a tiny CPU model's time. After this many uses in a row with
# nothing to fuse, only every so many is watched, in case the batch has grown.
_PATIENCE, _RECHECK = 64, 16


class _Layers(Protocol):
    def run(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None: ...


class Fuser(TorchFunctionMode):
    """Inside `with fuser:`, cells and linear layers on `device` run fused. All else runs as it would without.

    Run the work once before capturing it: that packs the weights and compiles. `neighbours` is the number of other
    stages that use the same GPU at the same time, and `used` names the operations that have been fused so far.
    """

    def __init__(self, device: torch.device, *, tf32: bool = False, neighbours: int = 0) -> None:
        super().__init__()
        self.used: set[str] = set()
        self._device, self._tf32, self._neighbours = device, tf32, neighbours
        self._card = _describe(device)
        self._overlap = Overlap(device) if self._card and self._card.hopper else None
        self._layers: _Layers | None = CpuLayers() if device.type == "cpu" else None
        self._fruitless = 0
        self._watching: list[bool] = []

    def __enter__(self) -> Self:
        if self._overlap:
            self._overlap.restart()
        self._fruitless += 1
        resting = self._fruitless > _PATIENCE and self._fruitless % _RECHECK != 0
        self._watching.append(self._card is not None or (self._layers is not None and not resting))
        return super().__enter__() if self._watching[-1] else self

    def __exit__(self, *error: Any) -> None:
        if self._watching.pop():
            super().__exit__(*error)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        result, call = None, as_recurrence(func, args, kwargs)
        if call:
            result = call.through_layers(self._run)
        elif func is torch.nn.functional.linear and not kwargs:
            result = self._linear(*args)
        stacks_states = call is not None and call.time is not None
        if self._overlap and (result is None or stacks_states) and func not in _LAUNCH_NOTHING:
            self._overlap.note_other_work()
        return func(*args, **(kwargs or {})) if result is None else result

    def run_steps(
        self, kind: Kind, xs: Tensor, state: tuple[Tensor, ...], weights: Weights
    ) -> tuple[Tensor, ...] | None:
        """A cell's states after each of the steps that lie end to end in `xs`, if a kernel takes them all."""
        return self._run(kind, xs, state, weights, "run_steps") if self._card else None

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        # The kernels take rows. Only an input that flattens without a copy is worth offering to them.
        if x.dim() == 3 and is_ordinary(x) and (1 in x.shape[:2] or x.is_contiguous()):
            y = self._linear(x.flatten(0, 1), weight, bias)
            return None if y is None else y.unflatten(0, x.shape[:2])
        outputs = self._run("linear", x, (), Weights(weight, None, bias))
        return outputs[0] if outputs else None

    def _run(
        self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights, method: str = "run"
    ) -> tuple[Tensor, ...] | None:
        device = self._device
        if torch.is_grad_enabled() or torch.is_autocast_enabled(device.type):
            return None
        if self._card:
            mine = x.is_cuda and device.index in (None, x.device.index)
            outputs = self._run_on_gpu(self._card, method, kind, x, state, weights) if mine else None
        else:
            outputs = self._layers.run(kind, x, state, weights) if self._layers and x.is_cpu else None
        if outputs:
            self.used.add(kind)
            self._fruitless = 0
        return outputs

    def _run_on_gpu(self, card: Card, method: str, kind: Kind, x: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
        try:
            if self._layers is None:
                from stepline.workers.kernels.gpu import GpuLayers  # Imports Triton, which may be absent.

                self._layers = GpuLayers(card, self._overlap, self._tf32, self._neighbours)
            with torch.cuda.device(x.device):
                return getattr(self._layers, method)(kind, x, *rest)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # Triton has no one error for a missing compiler, header or driver library.
            log.warning("fused cells are off, since Triton cannot run here: %s: %s", type(error).__name__, error)
            self._card = self._overlap = self._layers = None
            self.used.clear()
            return None


def _describe(device: torch.device) -> Card | None:
    """None unless this is an NVIDIA GPU that Triton supports."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        return None
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(gpu.multi_processor_count, shared_bytes, gpu.L2_cache_size, gpu.major >= 9)
