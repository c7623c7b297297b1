"""The Triton kernel that prepares inputs the product cannot read in place: float32, or rows that are not aligned."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stepline.workers.kernels import packing

FULL_SCALE = tl.constexpr(packing.FULL_SCALE)
BLOCK = tl.constexpr(2048)


# fmt: off
@triton.jit(do_not_specialize=["inputs", "width", "x_stride"], do_not_specialize_on_alignment=["X", "H"])
def join_and_split(
    X: tl.tensor, H: tl.tensor, InputScale: tl.tensor, Joined: tl.tensor, RowScale: tl.tensor,
    inputs: tl.int32, width: tl.int32, x_stride: tl.int32, state_depth: tl.int32, depth: tl.int32,
    TERMS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    # fmt: on
    """Write one row of `[h, x]`, padded like the weights.

    A float32 row becomes `TERMS` float16 terms. It gets a scale of its own, so its size costs no precision, in it or
    in any other row. `RowScale` receives what to multiply the product by.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0)
    X += row * x_stride
    if H is not None:
        H += row * width
    Joined += row * TERMS * depth
    if InputScale is not None:
        sizes = tl.full((BLOCK,), 2.0**-90, tl.float32)
        for k in range(0, depth, BLOCK):
            sizes = tl.maximum(sizes, tl.abs(_read(X, H, InputScale, k, inputs, width, state_depth, depth)))
        # The exponent's bits alone are a power of two, by which scaling is exact.
        size = (tl.max(sizes).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(RowScale + row, size / (FULL_SCALE * FULL_SCALE))
    for k in range(0, depth, BLOCK):
        values = _read(X, H, InputScale, k, inputs, width, state_depth, depth)
        if InputScale is not None:
            # Of an infinity only the sign goes on. The row's infinite scale restores the rest.
            sign = tl.where(values < 0, -1.0, 1.0)
            values = tl.where(tl.abs(values) == float("inf"), sign, values * (FULL_SCALE / size))
        ks = k + tl.arange(0, BLOCK)
        high = values.to(Joined.dtype.element_ty)
        tl.store(Joined + ks, high, ks < depth)
        if TERMS == 2:
            tl.store(Joined + depth + ks, values - high.to(tl.float32), ks < depth)


# fmt: off
@triton.jit
def _read(
    X: tl.tensor, H: tl.tensor, InputScale: tl.tensor, k: tl.tensor,
    inputs: tl.tensor, width: tl.tensor, state_depth: tl.tensor, depth: tl.tensor,
) -> tl.tensor:
    # fmt: on
    ks = k + tl.arange(0, BLOCK)
    values = tl.load(X + (ks - state_depth), (ks >= state_depth) & (ks < state_depth + inputs), 0.0)
    if H is not None:
        values = tl.where(ks < width, tl.load(H + ks, ks < width, 0.0), values)
    if InputScale is not None:
        values *= tl.load(InputScale + ks, ks < depth, 0.0)
    return values
