"""An encoder-decoder's operations in plain torch. `kernels.py` has the same for a GPU.

All keys and values lie in one pool, `[layers, 2, heads, places, width]`. A query has one range of places. The encoder's
keys come first, and its beams share them. Then each step has one place for each beam, which is called its lane. A beam
that continues another takes over that one's list of lanes, so keys and values never move.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 128
"""The logits are padded with minus infinity to a multiple of this, and by one at least."""


class Places(NamedTuple):
    """Where the queries of one step have their keys and values."""

    starts: Tensor
    sources: Tensor
    """The positions that the encoder gave."""
    positions: Tensor
    """The steps taken before this one. With -1 the query has ended, and nothing is read or stored for it."""
    lanes: Tensor
    """`uint8[n, beams, capacity]`: for each beam and earlier step, the lane that holds its keys."""
    is_long: bool = False
    """The encoder gives hundreds of positions for every query."""


class Attention:
    """Attention for all layers of one step. Each query reads its own range in place, so nothing is padded or copied."""

    def __init__(self, pool: Tensor, places: Places, scale: float, bias: Tensor | None) -> None:
        """`bias` is `[heads, capacity]`: what is added to the score of a key that lies so many steps back."""
        self._pool, self._scale, self._beams = pool, scale, places.lanes.shape[1]
        beams, tables = self._beams, pool.flatten(0, 1)[:, None]
        lanes = torch.arange(beams, device=pool.device)
        self._is_live = (places.positions >= 0).repeat_interleave(beams).nonzero()[:, 0]
        self._new = ((places.starts + places.sources + places.positions * beams)[:, None] + lanes).flatten()
        self._cross: dict[int, tuple[Any, None]] = {}
        self._own: dict[int, tuple[Any, Tensor | None]] = {}
        for row, (start, source, position) in enumerate(zip(*(each.tolist() for each in places[:3]), strict=True)):
            if position < 0:
                continue
            mask = None if bias is None else bias[None, :, None, : position + 1].flip(3).repeat_interleave(beams, 3)
            if beams > 1:
                path = torch.cat([places.lanes[row, :, :position], lanes[:, None]], 1)
                is_seen = (path[:, :, None] == lanes).flatten(1)
                mask = is_seen if mask is None else mask.where(is_seen, -torch.inf)
            self._cross[row] = tables.narrow(3, start, source).unbind(), None
            self._own[row] = tables.narrow(3, start + source, (position + 1) * beams).unbind(), mask

    def over_own(self, layer: int, qkv: Tensor) -> Tensor:
        """Store this step's keys and values, and attend over each beam's past. qkv: [n * beams, 3 * heads * width]."""
        _, _, heads, _, width = self._pool.shape
        parts = qkv.view(len(qkv), 3, heads, width)
        self._pool[layer].index_copy_(2, self._new[self._is_live], parts[self._is_live, 1:].permute(1, 2, 0, 3))
        return self._attend(layer, parts[:, 0], self._own)

    def over_source(self, layer: int, q: Tensor) -> Tensor:
        return self._attend(layer, q.view(len(q), self._pool.shape[2], -1), self._cross)

    def _attend(self, layer: int, q: Tensor, reads: dict[int, Any]) -> Tensor:
        queries = q.unflatten(0, (-1, 1, self._beams)).transpose(2, 3).unbind()  # each [1, heads, beams, width]
        outputs = [torch.zeros_like(queries[0])] * len(queries)
        for row, (tables, mask) in reads.items():
            keys, values = tables[2 * layer : 2 * layer + 2]
            outputs[row] = functional.scaled_dot_product_attention(queries[row], keys, values, mask, scale=self._scale)
        return torch.cat(outputs).transpose(1, 2).reshape(len(q), -1)


class PackedAttention:
    """The encoder's attention, over inputs that lie end to end. Neighbours of one length share a call."""

    def __init__(self, positions: Tensor, lengths: Tensor, heads: int, scale: float, bias: Tensor | None) -> None:
        """`bias` is `[heads, 2 * reach + 1]`: what is added to the score of a key from `reach` before to `reach` after.

        Keys that are further away count as that far.
        """
        self._heads, self._scale = heads, scale
        self._lengths, self._sizes = (each.tolist() for each in lengths.unique_consecutive(return_counts=True))
        self._bias = None
        if bias is not None:
            steps, reach = torch.arange(max(self._lengths), device=bias.device), bias.shape[1] // 2
            self._bias = bias[None, :, (steps - steps[:, None]).clamp(-reach, reach) + reach]

    def over_own(self, layer: int, qkv: Tensor) -> Tensor:
        outputs = []
        for length, part in zip(self._lengths, qkv.split(self._sizes), strict=True):
            mask = None if self._bias is None else self._bias[:, :, :length, :length]
            q, k, v = part.view(len(part) // length, length, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=self._scale)
            outputs.append(mixed.transpose(1, 2).reshape(len(part), -1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def add_norm(x: Tensor, delta: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The residual sum, and its norm."""
    x = x + delta
    return x, norm(x)


def logsumexp(logits: Tensor) -> Tensor:
    """It takes four passes, so on a CPU a few rows go at a time, and stay in the cache."""
    return torch.cat([rows.float().logsumexp(1) for rows in logits.split(4 if logits.is_cpu else len(logits))])


def peaks(logits: Tensor) -> Tensor:
    """The highest of each `GROUP` of logits. A search ranks these first, which is far quicker than ranking all."""
    return logits.unflatten(1, (-1, GROUP)).amax(2)
