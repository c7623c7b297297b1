"""A matrix product and its GELU in one kernel, which spares a pass over a layer's widest tensor."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stepline.workers.compile.fuse import describe_card
from stepline.workers.hf.seq2seq import ops

# Three tiles of each factor, and one of the result, fill a Hopper GPU's shared memory.
_ROWS, _COLUMNS, _DEPTH = 128, 256, 64


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The kernel where it is the faster: on Hopper, in 16 bits, with a tile for every processor. Otherwise torch."""
    card, tiles = describe_card(x.device), len(x) // _ROWS * (len(weight) // _COLUMNS)
    is_aligned = not any(size % 8 for size in weight.shape)
    if card and card.major == 9 and x.element_size() == 2 and is_aligned and tiles >= card.processors:
        return in_one_kernel(x, weight, bias, card.processors)
    return ops.linear_gelu(x, weight, bias)


def in_one_kernel(x: Tensor, weight: Tensor, bias: Tensor, programs: int) -> Tensor:
    out, describe = x.new_empty(len(x), len(weight)), TensorDescriptor.from_tensor
    _linear_gelu[(programs,)](
        describe(x.contiguous(), [_ROWS, _DEPTH]), describe(weight.contiguous(), [_COLUMNS, _DEPTH]), bias,
        describe(out, [_ROWS, _COLUMNS]), len(x), *weight.shape, programs, _ROWS, _COLUMNS, _DEPTH,
        num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _linear_gelu(
    x, weight, bias, out, count, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each program takes many tiles, and loads the next while it finishes one. Descriptors clip at the edges."""
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS) * across, PROGRAMS, flatten=True):
        row, column = tile // across * ROWS, tile % across * COLUMNS
        y = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            y = tl.dot(x.load([row, start]), weight.load([column, start]).T, y)
        columns = column + tl.arange(0, COLUMNS)
        y += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)[None, :]
        out.store([row, column], _gelu(y).to(bias.dtype.element_ty))


@triton.jit
def _gelu(x):
    """x times the sigmoid of a polynomial, which is within 2.6e-5 of the exact GELU. With `erf` nothing is gained.

    cuBLAS offers only the tanh form. That is off by 4.7e-4, and more than doubles float16's error in Whisper's encoder.
    """
    square = tl.minimum(x * x, 49.0)
    return x * tl.fdiv(1.0, 1 + tl.exp2(x * ((0.0010142630 * square - 0.10677572) * square - 2.3011213)))
