"""The state of convolutions, state-space layers and linear attention, which transformers keeps in its cache object."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from stepline.workers.values import State

_KINDS = ("conv_states", "recurrent_states")


class StateOnlyCache(transformers.DynamicCache):
    """It hands keys and values straight back, as the paged cache has them, and claims to hold `length` steps."""

    length = 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self.layers)


class RecurrentState:
    """Moves a batch's state into a cache object for each step, and out again.

    transformers decides once for a whole batch whether there is a past. Here there always is: a new query's is zero.
    """

    def __init__(self, used: StateOnlyCache) -> None:
        """`used` has been through a step, and so has all its tensors."""
        self._used = used
        self._places = {
            f"{kind}.{layer}.{number}": (layer, kind, number)
            for layer, each in enumerate(used.layers)
            for kind in _KINDS
            for number, tensor in getattr(each, kind, {}).items()
            if tensor is not None
        }

    def __bool__(self) -> bool:
        return bool(self._places)

    def zeros(self, n: int) -> State:
        return {path: like.new_zeros(n, *like.shape[1:]) for path, like in self.read(self._used).items()}

    def cache(self, state: State) -> StateOnlyCache:
        """Layers write to it in place, so it holds copies."""
        cache = copy.copy(self._used)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in cache.layers:
            own = vars(layer)
            own.update({name: dict(value) for name, value in own.items() if isinstance(value, dict)})
            counters = {name: value for name, value in own.items() if isinstance(value, Tensor)}
            own.update({name: torch.zeros((), dtype=each.dtype, device=each.device) for name, each in counters.items()})
        for path, (index, kind, number) in self._places.items():
            getattr(cache.layers[index], kind)[number] = state[path].clone()
        return cache

    def read(self, cache: Any) -> State:
        return {
            path: getattr(cache.layers[layer], kind)[number] for path, (layer, kind, number) in self._places.items()
        }
