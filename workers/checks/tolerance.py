"""Telling rounding from a real difference between two results. Every limit on rounding is set here."""

from collections.abc import Sequence

import torch
from torch import Tensor

SMALLEST_SCALE = 1e-3
"""Values that are all smaller than this are measured against it, as they may be nothing but rounding."""
LARGE_ROW = 2**16
"""Rows of this many values are compared where they lie. For smaller ones, a GPU would only have kernels to load."""

# Kernels differ with the batch size, and their rounding with them. A step may amplify that this much.
_ULPS = {torch.float64: 1e6, torch.float32: 2e3, torch.float16: 16, torch.bfloat16: 8}
# Limits on the error of a whole output and of a whole gradient. cuDNN computes float32 gradients in TF32 by default.
_NORM_LIMITS = {torch.float64: (1e-10, 1e-9), torch.float32: (3e-5, 2e-3), torch.float16: (2e-3, 5e-3)}
_COARSEST_NORM_LIMITS = (1e-2, 2e-2)


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference in a single value that rounding in `dtype` explains."""
    return torch.finfo(dtype).eps * _ULPS.get(dtype, 2e3)


def logits_tolerance(logits: Tensor) -> float:
    """A relative difference that is well above what rounding does to a deep model's logits, TF32's included."""
    return 0.25 if logits.itemsize == 2 else 0.02 if logits.is_cuda else 0.002


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype:
    """The least precise of these float types, where float32 counts as float16 while TF32 keeps only as many bits."""
    floats = [dtype for dtype in dtypes if dtype and dtype.is_floating_point] or [torch.float32]
    uses_tf32 = torch.float32 in floats and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max([*floats, *[torch.float16] * uses_tf32], key=tolerance)


def row_scales(rows: Tensor) -> Tensor:
    """The largest finite magnitude in each row of `[n, ...]`, as `float64[n, 1]`."""
    values = _widened(rows)
    return values.abs().where(values.isfinite(), 0).amax(1, keepdim=True)


def value_distances(first: Tensor, second: Tensor, scales: Tensor) -> Tensor:
    """The differences of two `[n, ...]` tensors relative to each row's scale, as `float64[n, values in a row]`.

    Integers are equal or a distance of 1 apart. NaN equals NaN, and differs from any number by 1.
    """
    if not (first.is_floating_point() or first.is_complex()):
        return (first != second).reshape(len(first), -1).double()
    a, b = _widened(first), _widened(second)
    return torch.where(a.isfinite() & b.isfinite(), (a - b).abs() / scales, ~((a == b) | (a.isnan() & b.isnan())))


def row_distances(first: Sequence[Tensor], second: Sequence[Tensor], floor: float = SMALLEST_SCALE) -> Tensor:
    """Each row's largest relative difference over pairs of `[n, ...]` tensors, as `float64[n]` on the CPU.

    Tensors of different shapes are a distance of 1 apart.
    """
    worst = torch.zeros(len(first[0]), dtype=torch.float64, device="cpu")
    for a, b in zip(first, second, strict=True):
        if a.shape != b.shape:
            worst = worst.clamp(min=1)
        elif a.numel():
            device = a.device if a.device == b.device and a[0].numel() >= LARGE_ROW else torch.device("cpu")
            a, b = a.to(device), b.to(device)
            if not torch.equal(a, b):
                scales = row_scales(a).maximum(row_scales(b)).clamp(min=floor)
                worst = worst.maximum(value_distances(a, b, scales).amax(1).cpu())
    return worst


@torch.no_grad()
def agree_in_norm(found: list[Tensor], expected: list[Tensor], autocast: torch.dtype | None, gradients: bool) -> bool:
    """Whether two computations of the same tensors differ only by rounding, with each tensor taken as a whole.

    That allows a far lower limit than single values do. Under `autocast`, even float32 results have its rounding.
    """
    if [(tensor.shape, tensor.dtype) for tensor in found] != [(tensor.shape, tensor.dtype) for tensor in expected]:
        return False
    # A gradient that should be zero, such as that of a bias before batch norm, is nothing but rounding.
    floor = 0.01 * max(map(_norm, expected), default=0) if gradients else 0

    def agree(a: Tensor, b: Tensor) -> bool:
        if not a.is_floating_point():
            return a.equal(b)
        limit = _NORM_LIMITS.get(autocast or a.dtype, _COARSEST_NORM_LIMITS)[gradients]
        return a.isfinite().equal(b.isfinite()) and _norm(a - b) <= limit * max(_norm(b), floor)

    return all(map(agree, found, expected))


def _norm(tensor: Tensor) -> float:
    return tensor.abs().double().nan_to_num(0, 0, 0).norm().item() if tensor.is_floating_point() else 0


def _widened(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1).to(torch.complex128 if rows.is_complex() else torch.float64)
