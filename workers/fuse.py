"""Swapping fused kernels into a model that knows nothing of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.workers.kernels.layer import Kind, Weights, fits

_KINDS: dict[Any, Kind] = {
    torch.lstm_cell: "lstm_cell",
    torch.gru_cell: "gru_cell",
    torch.rnn_tanh_cell: "rnn_tanh_cell",
    torch.rnn_relu_cell: "rnn_relu_cell",
    torch.nn.functional.linear: "linear",
}


class Fuser(TorchFunctionMode):
    def __init__(self, device: torch.device, *, tf32: bool = False, neighbours: int = 0) -> None:
        super().__init__()
        self.device, self.tf32, self.neighbours = device, tf32, neighbours
        self.used: set[str] = set()
        self._layers: Any = None

    def __enter__(self) -> "Fuser":
        if self._layers:
            self._layers.interrupt()
        return super().__enter__()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = _KINDS.get(func)
        if kind and not kwargs and self.device.type == "cuda" and args[0].is_cuda and not torch.is_grad_enabled():
            if kind == "linear":
                state, weights = (), Weights(args[1], None, *args[2:])
            else:
                state, weights = (args[1],) if isinstance(args[1], Tensor) else tuple(args[1]), Weights(*args[2:])
            if fits(kind, args[0], state, weights):
                if self._layers is None:
                    from stepline.workers.kernels.gpu import GpuLayers

                    card = torch.cuda.get_device_properties(self.device)
                    self._layers = GpuLayers(
                        card.multi_processor_count // (1 + self.neighbours), card.major >= 9, self.tf32
                    )
                if outs := self._layers.run(kind, args[0], state, weights):
                    self.used.add(kind)
                    return outs if kind == "lstm_cell" else outs[0]
        if self._layers and func is not Tensor.dim:
            self._layers.interrupt()
        return func(*args, **(kwargs or {}))
