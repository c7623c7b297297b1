"""Swapping fused kernels into a model that knows nothing of them.

Operations are swapped, not modules, so subclasses, hooks and tied weights stay right. A replayed graph pays nothing.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.workers.kernels.cpu import CpuLayers
from stepline.workers.kernels.layer import Kind, Weights
from stepline.workers.kernels.overlap import Overlap
from stepline.workers.kernels.tiles import Card

log = logging.getLogger(__name__)

_LAYERS: dict[Any, Kind] = {
    torch.lstm_cell: "lstm_cell",
    torch.gru_cell: "gru_cell",
    torch.rnn_tanh_cell: "rnn_tanh_cell",
    torch.rnn_relu_cell: "rnn_relu_cell",
    torch.nn.functional.linear: "linear",
}
_STACKS: dict[Any, Kind] = {
    torch.lstm: "lstm_cell",
    torch.gru: "gru_cell",
    torch.rnn_tanh: "rnn_tanh_cell",
    torch.rnn_relu: "rnn_relu_cell",
}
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
        result = None
        if func in _LAYERS and not kwargs:
            result = self._layer(_LAYERS[func], *args)
        elif func in _STACKS and not kwargs:
            result = self._stack(_STACKS[func], *args)
        if self._overlap and (result is None or func in _STACKS) and func not in _LAUNCH_NOTHING:
            self._overlap.note_other_work()
        return func(*args, **(kwargs or {})) if result is None else result

    def _layer(self, kind: Kind, x: Tensor, *rest: Any) -> Tensor | tuple[Tensor, ...] | None:
        if kind == "linear":
            state, weights = (), Weights(rest[0], None, *rest[1:])
        else:
            state, weights = tuple(rest[0]) if kind == "lstm_cell" else rest[:1], Weights(*rest[1:])
        outputs = self._run(kind, x, state, weights)
        return outputs[0] if outputs and kind != "lstm_cell" else outputs

    def _stack(self, kind: Kind, xs: Tensor, hx: Any, parameters: Sequence[Tensor], *flags: Any) -> Any:
        """One step of an `nn.LSTM`, `nn.GRU` or `nn.RNN`, as a cell a layer. Longer sequences are left to cuDNN."""
        has_biases, layers, dropout, training, bidirectional, batch_first = flags
        if not isinstance(has_biases, bool):  # The overload for packed sequences.
            return None
        per_layer, time, states = 4 if has_biases else 2, int(batch_first), hx if kind == "lstm_cell" else [hx]
        one_step = xs.dim() == 3 and xs.shape[time] == 1 and all(len(part) == layers for part in states)
        if not one_step or bidirectional or (dropout and training) or len(parameters) != layers * per_layer:
            return None
        x, new = xs.select(time, 0), []
        for i in range(layers):
            weights = Weights(*parameters[i * per_layer : (i + 1) * per_layer])
            outputs = self._run(kind, x, tuple(part[i] for part in states), weights)
            if outputs is None:
                return None
            x = outputs[0]
            new.append(outputs)
        return x.unsqueeze(time), *map(torch.stack, zip(*new, strict=True))

    def _run(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None:
        device = self._device
        if torch.is_grad_enabled() or torch.is_autocast_enabled(device.type):
            return None
        if self._card:
            mine = x.is_cuda and device.index in (None, x.device.index)
            outputs = self._run_on_gpu(self._card, kind, x, state, weights) if mine else None
        else:
            outputs = self._layers.run(kind, x, state, weights) if self._layers and x.is_cpu else None
        if outputs:
            self.used.add(kind)
            self._fruitless = 0
        return outputs

    def _run_on_gpu(self, card: Card, kind: Kind, x: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
        try:
            if self._layers is None:
                from stepline.workers.kernels.gpu import GpuLayers  # Imports Triton, which may be absent.

                self._layers = GpuLayers(card, self._overlap, self._tf32, self._neighbours)
            with torch.cuda.device(x.device):
                return self._layers.run(kind, x, *rest)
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
