"""Random draws that do not depend on the batch, and that a CUDA graph can replay."""

import math

import torch
from torch import Tensor

_BLOCK = 256
_MANTISSA = 23
# SplitMix64's constants, as the signed integers that torch has.
_GAMMA, _MIX_A, _MIX_B = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _shift(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & ((1 << (64 - bits)) - 1)


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift(z, 30)) * _MIX_A
    z = (z ^ _shift(z, 27)) * _MIX_B
    return z ^ _shift(z, 31)


def stage_keys(query_keys: Tensor, stage: int) -> Tensor:
    """Give each stage its own stream of draws for a query."""
    return _mix(_mix(query_keys) + stage)


class Rng:
    """The draws of one step. Number i of a row is a hash of the row's key, its position and i."""

    def __init__(self, keys: Tensor, positions: Tensor) -> None:
        self._keys, self._positions = keys, positions
        self._drawn = 0
        self._ahead: Tensor | None = None

    def uniform(self, *shape: int) -> Tensor:
        """`[n, *shape]` in [0, 1)."""
        return self._take(shape).to(torch.get_default_dtype())

    def normal(self, *shape: int) -> Tensor:
        """`[n, *shape]`, standard normal."""
        return (math.sqrt(2) * torch.erfinv(2 * self._take(shape) - 1)).to(torch.get_default_dtype())

    def categorical(self, logits: Tensor) -> Tensor:
        """An index into the last dimension of `logits`, drawn from their softmax."""
        cumulative = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
        threshold = self._take((*logits.shape[1:-1], 1)) * cumulative[..., -1:]
        # Counting stays in range even where the logits are NaN, which a search would not.
        return (cumulative < threshold).sum(-1)

    def _take(self, shape: tuple[int, ...]) -> Tensor:
        """float32 strictly inside (0, 1). Hashed a block ahead, so that many small draws share a few kernels."""
        count = math.prod(shape)
        if self._ahead is None or self._ahead.shape[1] < count:
            numbers = torch.arange(self._drawn + 1, self._drawn + 1 + max(count, _BLOCK), device=self._keys.device)
            bits = _mix(_mix(self._keys + self._positions * _GAMMA)[:, None] + numbers * _GAMMA)
            self._ahead = (_shift(bits, 64 - _MANTISSA).float() + 0.5) / 2**_MANTISSA
        taken, self._ahead = self._ahead[:, :count], self._ahead[:, count:]
        self._drawn += count
        return taken.reshape(len(taken), *shape)
