"""Convolutions in the layout that tensor cores want, inside a graph, with the model left as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from stepline.nn import gpu


class ChannelsLast(TorchFunctionMode):
    """Left alone, cuDNN transposes the input, the weight and the output of each convolution, one after the other.

    Here activations stay transposed throughout. Weights are transposed anew at each replay, so that updates show,
    but on a second stream that runs ahead of the layers.
    """

    def __init__(self, model: Callable[[Sequence[Tensor]], Any], weights: Sequence[Tensor], streams: gpu.Streams):
        super().__init__()
        self._model, self._streams = model, streams
        self._weights = {id(weight) for weight in weights}
        self._transposed: list[Tensor] = []
        self.used = False

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        try:
            with self._streams.forked(range(1, 2)), self:
                result = self._model(inputs)
        finally:
            self._transposed = []  # Held until now, or the second stream would reuse memory that the first reads.
        return tree_map_only(Tensor, Tensor.contiguous, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1 and id(args[1]) in self._weights and args[0].ndim == 4:
            with self._streams.on(1):
                self._transposed.append(args[1].contiguous(memory_format=torch.channels_last))
            self._streams.follow(1)
            args = (args[0].contiguous(memory_format=torch.channels_last), self._transposed[-1], *args[2:])
            self.used = True
        return func(*args, **(kwargs or {}))
