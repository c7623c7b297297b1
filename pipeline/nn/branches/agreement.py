"""Whether a candidate's results are the loop's, up to rounding."""

import torch
from torch import Tensor

from stepline.nn import gpu

# Relative errors that a candidate may show, in outputs and in gradients. cuDNN's fp32 gradients are TF32 by default.
_TOLERANCES = {torch.float64: (1e-10, 1e-9), torch.float32: (3e-5, 2e-3), torch.float16: (2e-3, 5e-3)}
_COARSEST = (1e-2, 2e-2)


def agree(found: list[Tensor], expected: list[Tensor], *, gradients: bool) -> bool:
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        return False
    with torch.no_grad():
        sizes = [_norm(tensor) for tensor in expected]
        # A gradient that should be zero, as that of a bias before batch norm, is nothing but rounding.
        floor = 0.01 * max(sizes, default=0) if gradients else 0
        return all(
            _norm(a - b) <= _tolerance(a)[gradients] * max(size, floor) if a.is_floating_point() else a.equal(b)
            for a, b, size in zip(found, expected, sizes, strict=True)
        )


def _tolerance(tensor: Tensor) -> tuple[float, float]:
    """Under autocast even fp32 results carry the rounding of the lower precision."""
    return _TOLERANCES.get(gpu.settings(tensor.device)[0] or tensor.dtype, _COARSEST)


def _norm(tensor: Tensor) -> float:
    return tensor.abs().double().nan_to_num(0, 0, 0).norm().item() if tensor.is_floating_point() else 0
