"""The `kv` argument of a step: a key-value cache, which is state that grows.

`KV` is the plain form, which defines the results. A stage passes `StepKV`, whose attention reads a paged cache.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepline.workers.errors import ModelError

PAGE = 32
"""The steps in one page of a stage's cache."""
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor], Tensor]
"""`(layer, q, k, v, positions)`. A position of -1 marks a row that takes no step."""
ReadTokens = Callable[[Tensor, Tensor, Attend], Tensor]
"""From tokens that lie end to end, their positions and their attention, to their hidden states."""


class PromptKV(NamedTuple):
    """The paged cache, as a batch of prompts sees it."""

    found: np.ndarray
    """The steps at the start of each prompt that the cache has, or that a prompt with fewer `found` is to put there."""
    packed: Callable[[np.ndarray, np.ndarray], Attend]
    """Attention for steps that lie end to end, given each one's row and position. A row's lie together, in order."""
    replay: Callable[[ReadTokens, Tensor, np.ndarray, np.ndarray], Tensor | None] = lambda *_: None
    """Reads such steps' tokens in a CUDA graph. Where there is none for them, it gives None."""


class AttentionLayer(NamedTuple):
    """What one call of `attend` in a step looks like. It must be the same in every step."""

    heads: int
    key_heads: int
    width: int
    dtype: torch.dtype
    scale: float
    window: int | None
    softcap: float | None = None
    """Scores pass through `softcap * tanh(score / softcap)`."""
    sinks: tuple[float, ...] | None = None
    """For each head, the score of a further key whose value is zero."""

    @classmethod
    def of(
        cls, rows: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> "AttentionLayer":
        fits = q.dim() == k.dim() == 3 and k.shape == v.shape and len(q) == len(k) == rows and q.shape[2] == k.shape[2]
        if not (fits and k.shape[1] and q.shape[1] % k.shape[1] == 0 and v.is_floating_point()):
            raise ModelError(
                f"kv.attend takes floats: q as [{rows}, heads, width], and k and v as that or with a divisor of its "
                f"heads. It got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
            )
        if not (window is None or (type(window) is int and window > 0)) or isinstance(scale, Tensor):
            raise ModelError(
                f"kv.attend takes a number as scale and a positive integer as window, not {scale!r} and {window!r}"
            )
        return cls(
            q.shape[1], k.shape[1], q.shape[2], v.dtype, q.shape[2] ** -0.5 if scale is None else float(scale), window
        )


def page_bytes(layers: Iterable[AttentionLayer]) -> int:
    return sum(2 * layer.key_heads * PAGE * layer.width * layer.dtype.itemsize for layer in layers)


class KV:
    """A key-value cache for `n` rows, in plain torch. Pass it to each step of your own loop, and then `advance()`."""

    def __init__(self, n: int, device: torch.device | str | None = None) -> None:
        self.position = torch.zeros(n, dtype=torch.int64, device=device)
        """The steps that each row has taken. Each step gets a copy of its own, which it may change."""
        self._past: list[tuple[Tensor, Tensor]] = []
        self._steps = self._layer = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, window: int | None = None) -> Tensor:
        """Store `k` and `v`, and attend over the row's past, this step included, or over its last `window` steps.

        All are `[n, heads, width]`, and `k` and `v` may have fewer heads. The result has the type of `v`. The first
        call in a step is the first layer, and so on.
        """
        layer = AttentionLayer.of(len(self.position), q, k, v, scale, window)
        past = k.to(v.dtype)[:, :, None], v[:, :, None]  # [n, heads, steps, width]
        if self._layer == len(self._past):
            self._past.append((past[0][:, :, :0], past[1][:, :, :0]))
        keys, values = (
            torch.cat(pair, 2)[:, :, -(window or 0) :] for pair in zip(self._past[self._layer], past, strict=True)
        )
        self._past[self._layer] = keys, values
        self._layer += 1
        query = q.to(v.dtype)[:, :, None]
        return functional.scaled_dot_product_attention(query, keys, values, scale=layer.scale, enable_gqa=True)[:, :, 0]

    def advance(self) -> None:
        """End a step."""
        self._steps, self._layer = self._steps + 1, 0
        self.position = torch.full_like(self.position, self._steps)


class StepKV:
    """The `kv` of one step of a batch."""

    def __init__(self, position: Tensor, active: Tensor | None, attend: Attend) -> None:
        self.position = position.clone()
        self.layers: list[AttentionLayer] = []
        self._positions, self._attend = position if active is None else position.where(active, -1), attend

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, window: int | None = None) -> Tensor:
        return self.attend_as(AttentionLayer.of(len(self.position), q, k, v, scale, window), q, k, v)

    def attend_as(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.layers.append(layer)
        return self._attend(len(self.layers) - 1, q.to(v.dtype), k.to(v.dtype), v, self._positions)

    def advance(self) -> None:
        raise ModelError("kv.advance() belongs in the loop around step, and here the pipeline is that loop; remove it")


def attend_without_past(layer: int, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """Attention over this step and a made-up one of zeros. The checks use it, since they run a row many times over."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return v * torch.sigmoid((q * k).mean(2, keepdim=True))
