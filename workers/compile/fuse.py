"""Runs a model's recurrent cells and linear layers as fused kernels, with no change to the model.

It replaces operations and not modules, so subclasses, hooks and tied weights keep working. Intercepting the operations
costs nothing in a replayed graph.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.workers.compile.kernels.calls import as_recurrence
from stepline.workers.compile.kernels.cpu import CpuLayers
from stepline.workers.compile.kernels.layer import Kind, Weights
from stepline.workers.compile.kernels.overlap import Overlap
from stepline.workers.compile.kernels.tiles import Card
from stepline.workers.values import is_plain

log = logging.getLogger(__name__)

# Intercepting costs a microsecond for each operation, which is a quarter of a tiny CPU model's time. So after
# `_MAX_IDLE_USES` uses in a row with nothing to fuse, only one use in `_RECHECK_EVERY` intercepts, in case the batch
# has grown.
_MAX_IDLE_USES, _RECHECK_EVERY = 64, 16


class Fuser(TorchFunctionMode):
    """Inside `with fuser:`, cells and linear layers on `device` run fused. All else runs as it would without.

    Run the work once before capturing it: that packs the weights and compiles. `neighbours` is the number of other
    stages that use the same GPU at the same time, and `used` names the operations that have been fused so far.
    """

    def __init__(self, device: torch.device, *, tf32: bool = False, neighbours: int = 0) -> None:
        super().__init__()
        self.used: set[str] = set()
        self._device, self._tf32, self._neighbours = device, tf32, neighbours
        self._card = describe_card(device)
        self._enabled = device.type == "cpu" or self._card is not None
        self._backend: Any = None
        self._idle_uses = 0
        self._intercepting: list[bool] = []

    def __enter__(self) -> Self:
        self._idle_uses += 1
        idle = self._card is None and self._idle_uses > _MAX_IDLE_USES and self._idle_uses % _RECHECK_EVERY != 0
        self._intercepting.append(self._enabled and not idle)
        return super().__enter__() if self._intercepting[-1] else self

    def __exit__(self, *error: Any) -> None:
        if self._intercepting.pop():
            super().__exit__(*error)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        result = None
        if call := as_recurrence(func, args, kwargs):
            result = call.through_layers(self.cell)
        elif func is torch.nn.functional.linear and not kwargs:
            result = self.linear(*args)
        return func(*args, **(kwargs or {})) if result is None else result

    def cell(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None:
        """A cell's new state. This method and the next three return None to leave the call to torch."""
        return self._run(kind, x, state, weights)

    def cell_steps(
        self, kind: Kind, xs: Tensor, state: tuple[Tensor, ...], weights: Weights
    ) -> tuple[Tensor, ...] | None:
        """A cell's states after each of the steps that lie end to end in `xs`."""
        return self._run(kind, xs, state, weights, method="run_steps") if self._card else None

    def with_residual(
        self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights, residual: Tensor
    ) -> tuple[Tensor, ...] | None:
        """A layer's outputs, and then the first of them plus `residual`, from one kernel."""
        return self._run(kind, x, state, weights, residual) if self._card else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        # The kernels take rows. Only an input that flattens without a copy is worth offering to them.
        if x.dim() == 3 and is_plain(x) and (1 in x.shape[:2] or x.is_contiguous()):
            y = self.linear(x.flatten(0, 1), weight, bias)
            return None if y is None else y.unflatten(0, x.shape[:2])
        outputs = self._run("linear", x, (), Weights(weight, None, bias))
        return outputs[0] if outputs else None

    def _run(
        self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights, *more: Tensor, method: str = "run"
    ) -> tuple[Tensor, ...] | None:
        device = self._device
        if not self._enabled or torch.is_grad_enabled() or torch.is_autocast_enabled(device.type):
            return None
        if not (x.is_cuda and device.index in (None, x.device.index) if self._card else x.is_cpu):
            return None
        try:
            self._backend = self._backend or self._load_backend()
            with torch.cuda.device(x.device) if self._card else nullcontext():
                outputs = getattr(self._backend, method)(kind, x, state, weights, *more)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        # No one error stands for a compiler that Triton lacks, or for a private operator that torch has changed.
        except Exception as error:
            library = "Triton" if self._card else "oneDNN"
            log.warning("fused cells are off, since %s cannot run here: %s: %s", library, type(error).__name__, error)
            self._enabled = False
            self.used.clear()
            return None
        if outputs:
            self.used.add(kind)
            self._idle_uses = 0
        return outputs

    def _load_backend(self) -> Any:
        if self._card is None:
            return CpuLayers()
        from stepline.workers.compile.kernels.gpu import GpuLayers  # This imports Triton, which may be absent.

        overlap = Overlap(self._device) if self._card.hopper else None
        return GpuLayers(self._card, overlap, self._tf32, self._neighbours)


def describe_card(device: torch.device) -> Card | None:
    """The properties of the device, or None unless it is an NVIDIA GPU that Triton supports."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        return None
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(gpu.multi_processor_count, shared_bytes, gpu.L2_cache_size, gpu.major)


@cache
def runs_triton(device: torch.device) -> bool:
    """Whether our Triton kernels can run on the device. Where only the software is lacking, it says so, once."""
    if not describe_card(device):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Starting the driver takes a C compiler.
    except Exception as error:
        log.warning("plain torch is used, which is slower, since Triton cannot run here: %r", error)
        return False
    return True
