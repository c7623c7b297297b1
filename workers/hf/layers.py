"""A decoder's layers in plain torch. They define what the kernels compute, and run wherever those do not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Places(NamedTuple):
    """Where each token of a flat batch belongs. The tokens of one prompt lie together, in order."""

    rows: Tensor  # int64[T]
    positions: Tensor  # int64[T]
    prompts: bool  # whole prompts; otherwise one new token for each row


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # layer norm has one, and RMS norm has none
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if self.bias is None:
            residual.addmm_(x, self.weight.T)
        else:
            residual.add_(self(x))


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    width: int
    scale: float
    rotary: Tensor | None = None  # [positions, 2, width]: cosines and sines
    gains: Tensor | None = None  # [heads + key_heads, width]: the weights of an RMS norm on each query and key
    eps: float = 0.0


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    up: Linear  # where gated, the gate's outputs and then the others
    activation: Callable[[Tensor], Tensor]
    gated: bool
    down: Linear


def activate(layer: Layer, x: Tensor) -> Tensor:
    if not layer.gated:
        return layer.activation(x)
    gate, value = x.chunk(2, -1)
    return layer.activation(gate) * value


def store(attention: Attention, qkv: Tensor, places: Places, cache: Tensor) -> Tensor:
    """Norm and rotate queries and keys, and return the queries as [T, heads, width].

    Keys and values go into cache: [rows, 2, key_heads, capacity, width].
    """
    heads = qkv.unflatten(1, (-1, attention.width))
    qk, values = heads.split([attention.heads + attention.key_heads, attention.key_heads], 1)
    if attention.gains is not None:
        qk = F.rms_norm(qk, [attention.width], eps=attention.eps) * attention.gains
    if attention.rotary is not None:
        cos, sin = attention.rotary[places.positions].split(1, 1)
        low, high = qk.chunk(2, -1)
        qk = qk * cos + torch.cat([-high, low], -1) * sin
    queries, keys = qk.split([attention.heads, attention.key_heads], 1)
    cache[places.rows, :, :, places.positions] = torch.stack([keys, values], 1)
    return queries


def attend(attention: Attention, queries: Tensor, places: Places, cache: Tensor) -> Tensor:
    """Each token attends to its own row, up to its own position."""
    if queries.is_cuda and not places.prompts:
        return _attend_masked(attention, queries, places, cache)
    rows, positions = places.rows.tolist(), places.positions.tolist()
    starts = [index for index, position in enumerate(positions) if position == 0 or not places.prompts]
    outputs = []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        keys, values = cache[rows[start], :, None, :, : positions[end - 1] + 1]
        own = queries[None, start:end].transpose(1, 2)  # [1, heads, tokens, width]
        mixed = F.scaled_dot_product_attention(
            own, keys, values, is_causal=places.prompts, scale=attention.scale, enable_gqa=True
        )
        outputs.append(mixed[0].transpose(0, 1))
    return torch.cat(outputs)


def _attend_masked(attention: Attention, queries: Tensor, places: Places, cache: Tensor) -> Tensor:
    """One step, in the fixed shapes that a CUDA graph needs."""
    stale = torch.arange(cache.shape[3], device=cache.device) > places.positions[:, None]  # [n, capacity]
    # The mask alone would let a NaN of the row's last query through.
    keys, values = cache[places.rows].masked_fill_(stale[:, None, None, :, None], 0).unbind(1)
    groups = queries.unflatten(1, (attention.key_heads, -1))
    mixed = F.scaled_dot_product_attention(groups, keys, values, ~stale[:, None, None], scale=attention.scale)
    return mixed.flatten(1, 2)
