"""Telling rounding from a real difference between two results."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Kernels differ with the batch size, and their rounding with them. A step may amplify that this much.
_ULPS = {torch.float64: 1e6, torch.float32: 2e3, torch.float16: 16, torch.bfloat16: 8}

LARGE_ROW = 2**16
"""Rows of this many values are compared where they lie. For smaller ones, a GPU would only have kernels to load."""


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding in `dtype` explains."""
    return torch.finfo(dtype).eps * _ULPS.get(dtype, 2e3)


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype:
    """The least precise of these float types, where float32 counts as float16 while TF32 keeps only as many bits."""
    floats = [dtype for dtype in dtypes if dtype and dtype.is_floating_point] or [torch.float32]
    uses_tf32 = torch.float32 in floats and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max([*floats, *[torch.float16] * uses_tf32], key=tolerance)


def row_distances(first: Sequence[Tensor], second: Sequence[Tensor], floor: float = 1e-3) -> Tensor:
    """Each row's largest relative difference over pairs of `[n, ...]` tensors, as `float64[n]` on the CPU.

    Integers are equal or a distance of 1 apart. NaN equals NaN, and differs from any number by 1.
    A row whose values are all below `floor` is measured against that, as it may be nothing but rounding.
    """
    worst = torch.zeros(len(first[0]), dtype=torch.float64, device="cpu")
    for a, b in zip(first, second, strict=True):
        if not a.numel():
            continue
        device = a.device if a.device == b.device and a[0].numel() >= LARGE_ROW else torch.device("cpu")
        a, b = (tensor.to(device).reshape(len(tensor), -1) for tensor in (a, b))
        if torch.equal(a, b):
            continue
        same = (a == b) | (a.isnan() & b.isnan())
        distance = (~same).any(1).double()
        if a.is_floating_point() or a.is_complex():
            finite = a.isfinite() & b.isfinite()
            gap, size = (values.abs().double().where(finite, 0).amax(1) for values in (a - b, a.abs().maximum(b.abs())))
            distance = (gap / size.clamp(min=floor)).maximum((~same & ~finite).any(1).double())
        worst = worst.maximum(distance.cpu())
    return worst
