"""Telling rounding from a real difference between two results."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Kernels differ with the batch size, and their rounding with them. A step may amplify that this much.
_ULPS = {torch.float64: 1e6, torch.float32: 2e3, torch.float16: 16, torch.bfloat16: 8}


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding in `dtype` explains."""
    return torch.finfo(dtype).eps * _ULPS.get(dtype, 2e3)


def row_distances(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Each row's largest relative difference over pairs of `[n, ...]` tensors, as `float64[n]` on the CPU.

    Integers are equal or a distance of 1 apart. NaN equals NaN, and differs from any number by 1.
    """
    worst = torch.zeros(len(first[0]), dtype=torch.float64, device="cpu")
    for a, b in zip(first, second, strict=True):
        if not a.numel():
            continue
        a, b = (tensor.cpu().reshape(len(tensor), -1) for tensor in (a, b))
        same = (a == b) | (a.isnan() & b.isnan())
        distance = (~same).any(1).double()
        if a.is_floating_point() or a.is_complex():
            finite = a.isfinite() & b.isfinite()
            gap, size = (values.abs().double().where(finite, 0).amax(1) for values in (a - b, a.abs().maximum(b.abs())))
            distance = (gap / size.clamp(min=1e-3)).maximum((~same & ~finite).any(1).double())
        worst = worst.maximum(distance)
    return worst
