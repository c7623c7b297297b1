"""float32 products on the tensor cores, by splitting each weight and each input into float16 terms.

Two terms hold 23 bits of a value, and one has the 11 bits of TF32. But float16's range is narrow. So each output, each
input and each row of the batch is scaled by a power of two, which brings its largest value to between 2^14 and 2^15.
The terms of a scaled value v then keep all those bits, unless v is so small that they underflow. That adds an error of
at most u(v) = min(|v|, 2^-25). For the other values let u(v) = 0.

This error matters only to an output that has no large products, for example because it gives weight 0 to a huge input.
For a row of scaled inputs a, and an output j with scaled weights w_j, let S_j = sum_i |a_i w_ji|. Then

    the output's error from underflow <= U = 2^15 sum_i u(a_i) + max_i |a_i| max_j sum_i u(w_ji)
    S_j >= L = sum_i |a_i| min_j |w_ji|

and neither bound depends on j. `join_and_split` gives each row the threshold T = max(0, U / TOLERANCE - L), so the
error is at most TOLERANCE (S_j + T). For ordinary weights and inputs T is 0. Otherwise an output is still right if its
size exceeds T, with or without its bias, since the error is then at most 2 TOLERANCE (S_j + |bias|). If it does not,
the product kernel computes that part of the row again in plain float32. These choices never depend on the other rows.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# By the number of terms. A value counts as underflowing where 2^-25 is more than this share of it.
TOLERANCE = {1: 2.0**-13, 2: 2.0**-23}

_FULL_SCALE = tl.constexpr(2.0**14)
_UNDERFLOW_ERROR = tl.constexpr(2.0**-25)  # Half of float16's smallest step.
_TINY = tl.constexpr(2.0**-126)  # The smallest normal float32.
_EXPONENT_BITS = tl.constexpr(0x7F800000)
# A product is multiplied by its output's scale and then by its row's. With this factor moved from the second to the
# first, and with the two limits below, the first multiplication neither underflows nor overflows.
_SHIFT = tl.constexpr(2.0**38)
_LARGEST_OUTPUT_SCALE = 2.0**42
_SMALLEST_ROW_SIZE = tl.constexpr(2.0**-74)


@dataclass(frozen=True)
class Scaling:
    """What the kernels need to scale a layer's inputs and outputs, and to bound their error."""

    output_scales: Tensor  # [columns], in bfloat16, which holds a power of two exactly and takes half the registers
    input_scales: Tensor  # [depth]
    smallest_weights: Tensor  # [depth]: min_j |w_ji|
    weight_underflow: float  # max_j sum_i u(w_ji)
    groups: int

    def from_input(self, start: int) -> Self:
        """The scaling for a product over one group of inputs, or over a part of one, that begins at `start`."""
        scales, smallest = self.input_scales[start:], self.smallest_weights[start:]
        return replace(self, input_scales=scales, smallest_weights=smallest, groups=1)


def split_weights(matrix: Tensor, terms: int, groups: list[int]) -> tuple[Tensor, Scaling] | None:
    """The float16 terms of `matrix` side by side, high then low, and their scales. None if scaling is not exact.

    `groups` gives the sizes of one or two groups of inputs, which get a threshold each. An output may then skip a whole
    group, as each part of a GRU's candidate does, without bringing that group's smallest weights down to 0.
    """
    output_scales, has_weights = _scales(matrix, dim=1)
    scaled = matrix / output_scales
    if not (output_scales.max() <= _LARGEST_OUTPUT_SCALE and torch.equal(scaled * output_scales, matrix)):
        return None
    input_scales, is_read = _scales(scaled, dim=0)
    scaled /= input_scales

    sizes, error = scaled.abs(), _UNDERFLOW_ERROR.value
    smallest = [group.masked_fill_(group.amax(1, True) == 0, 2.0**15).amin(0) for group in sizes.split(groups, 1)]
    underflow = sizes.masked_fill_(sizes >= error / TOLERANCE[terms], 0).clamp_(max=error).sum(1).max().item()
    del sizes
    output_scales = (output_scales * has_weights * _SHIFT.value).flatten().bfloat16()
    input_scales = (input_scales * is_read).flatten()  # An input that no weight reads must not set its row's scale.
    high = scaled.half()
    joined = high if terms == 1 else torch.cat([high, scaled.sub_(high).half()], 1)
    return joined, Scaling(output_scales, input_scales, torch.cat(smallest), underflow, len(groups))


def _scales(matrix: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The powers of two to divide by, and whether there is anything but zeros along `dim`."""
    largest = matrix.abs().amax(dim, keepdim=True)
    powers = (largest.clamp(min=_TINY.value).view(torch.int32) & _EXPONENT_BITS.value).view(torch.float32)
    return powers / _FULL_SCALE.value, largest > 0


# fmt: off
@triton.jit
def join_and_split(
    X: tl.tensor, H: tl.tensor, Joined: tl.tensor,
    inputs: tl.int32, width: tl.int32, x_stride: tl.int32, state_depth: tl.int32, depth: tl.int32,
    TERMS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
    InputScales: tl.tensor = None, SmallestWeights: tl.tensor = None, weight_underflow: float | None = None,
    RowScales: tl.tensor = None, Thresholds: tl.tensor = None,
    TOLERANCE: tl.constexpr = None, GROUPS: tl.constexpr = None,
) -> None:
    # fmt: on
    """Write one row of `[h, x]` to `Joined`, padded like the weights. `BLOCK` is at least `depth`.

    A 16-bit row, which comes here only if it is not aligned, is just copied. A float32 row needs the arguments from
    `InputScales` on. It is written as `TERMS` float16 terms, with its scale and its threshold.
    """
    row, ks = tl.program_id(0), tl.arange(0, BLOCK)
    if InputScales is not None:
        scales = tl.load(InputScales + ks, ks < depth, 0.0)
        smallest_weights = tl.load(SmallestWeights + ks, ks < depth, 0.0)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    given = tl.load(X + row * x_stride + (ks - state_depth), (ks >= state_depth) & (ks < state_depth + inputs), 0.0)
    if H is not None:
        given = tl.where(ks < width, tl.load(H + row * width + ks, ks < width, 0.0), given)
    Joined += row * TERMS * depth
    if InputScales is None:
        tl.store(Joined + ks, given, ks < depth)
    else:
        values = given * scales
        values = tl.where((values == 0) & (given != 0), _TINY, values)  # It must still count as an underflow.
        largest = tl.max(_by_group(tl.abs(values), ks < state_depth, GROUPS), 0)
        size = tl.maximum(largest if GROUPS == 1 else tl.max(largest), _SMALLEST_ROW_SIZE)
        size = (size.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
        tl.store(RowScales + row, size * (1 / _FULL_SCALE / _SHIFT))
        factor = _FULL_SCALE / size
        scaled = values * factor
        high = scaled.to(tl.float16)
        tl.store(Joined + ks, high, ks < depth)
        if TERMS == 2:
            tl.store(Joined + depth + ks, scaled - high.to(tl.float32), ks < depth)

        sizes = tl.abs(scaled)
        underflows = (sizes < _UNDERFLOW_ERROR / TOLERANCE) & (values != 0)
        # The lower limit covers what the two scalings lose below even float32's range.
        errors = tl.where(underflows, tl.minimum(tl.maximum(sizes, 2.0**-55), _UNDERFLOW_ERROR), 0.0)
        parts = errors * (2 * _FULL_SCALE / TOLERANCE) - sizes * smallest_weights
        threshold = tl.sum(_by_group(parts, ks < state_depth, GROUPS), 0)
        threshold += largest * factor * (weight_underflow / TOLERANCE)
        threshold = tl.where(threshold > 0, threshold, 0.0)  # This also drops a NaN, which reaches all outputs anyway.
        if GROUPS == 2:
            threshold = tl.sum(threshold)
        # A row with an infinity has no scale, so all of it is computed again.
        tl.store(Thresholds + row, tl.where(size == float("inf"), size, threshold))


@triton.jit
def _by_group(values: tl.tensor, in_first: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """With two groups, `[n]` -> `[n, 2]`: a column for each group, with zeros for the other's values."""
    if GROUPS == 2:
        values = tl.join(tl.where(in_first, values, 0.0), tl.where(in_first, 0.0, values))
    return values
