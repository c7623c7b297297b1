"""A convolution and its max pool in one kernel, for inference: the convolution's output never reaches memory.

Training does not use it. Its sums round differently from cuDNN's, so now and then another value would win a pool,
and take the gradient elsewhere.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stepline.nn.branches.layout import layout_of

_ROWS = 128
_SAMPLES = 8


def precision_of(x: Tensor, weight: Tensor, padding: tuple[int, int]) -> str | None:
    """The arithmetic that gives what torch's convolution gives at these shapes, if the kernel has it."""
    if x.dtype != torch.float32:
        return "ieee"
    found = F.conv2d(x, weight, None, 1, padding)[:_SAMPLES]
    for name, prepare in (("tf32x3", torch.clone), ("tf32", _to_tf32)):
        expected = F.conv2d(prepare(x[:_SAMPLES]).double(), prepare(weight).double(), None, 1, padding)
        if (found - expected).norm() <= 2e-5 * expected.norm():
            return name
    return None


def direct_conv_pool(
    x: Tensor, weight: Tensor, bias: Tensor, window: tuple[int, int], relu: bool, precision: str
) -> Tensor:
    """`max_pool2d(conv2d(x, weight, bias), window)`, and a ReLU if asked."""
    down, across = ((x.shape[axis] - weight.shape[axis] + 1) // window[axis - 2] for axis in (2, 3))
    pooled = x.new_empty(len(x), len(weight), down, across)
    items = len(x) * down * across
    area, layout = min(triton.next_power_of_2(window[0] * window[1]), _ROWS), layout_of(x)
    outputs = min(max(triton.next_power_of_2(len(weight)), 16), 128)
    taps, stages = (16, 1) if precision == "tf32x3" else (32, 3)  # Three products leave no registers for a pipeline.
    weight = _to_tf32(weight) if precision == "tf32" else weight
    _direct[(triton.cdiv(items * area, _ROWS), triton.cdiv(len(weight), outputs))](
        x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout), bias.contiguous(), pooled,
        items, len(weight), *x.shape[2:], down, across, *window, *weight.shape[1:],
        CHANNELS_LAST=layout is torch.channels_last, ITEMS=_ROWS // area, AREA=area,
        PASSES=triton.cdiv(window[0] * window[1], area), OUTPUTS=outputs, TAPS=taps, RELU=relu, PRECISION=precision,
        num_warps=8 if outputs == 128 else 4, num_stages=stages,
    )  # fmt: skip
    return pooled


def _to_tf32(tensor: Tensor) -> Tensor:
    rounded = torch.empty_like(tensor := tensor.contiguous())
    _round[(triton.cdiv(tensor.numel(), 1024),)](tensor, rounded, tensor.numel(), BLOCK=1024)
    return rounded


@triton.jit(do_not_specialize=["total"])
def _round(source, target, total, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, _rounded(tl.load(source + index, index < total)), index < total)


@triton.jit
def _rounded(value):  # type: ignore[no-untyped-def]
    # Tensor cores cut the low bits off, where cuDNN rounds them.
    bits = (value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(value == value, bits.to(tl.float32, bitcast=True), value)


@triton.jit
def _larger(first, second):  # type: ignore[no-untyped-def]
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["items", "outputs", "height", "width", "down", "across", "tall", "wide"])
def _direct(  # type: ignore[no-untyped-def]
    x, weight, bias, pooled, items, outputs, height, width, down, across, tall, wide,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    ITEMS: tl.constexpr, AREA: tl.constexpr, PASSES: tl.constexpr, OUTPUTS: tl.constexpr, TAPS: tl.constexpr,
    RELU: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    # An item is one window of one sample. A row of the product is one place in an item; spare rows repeat the last.
    taps: tl.constexpr = CHANNELS * ROWS * COLUMNS
    places = down * across
    row = tl.arange(0, ITEMS * AREA)
    item = tl.minimum(tl.program_id(0) * ITEMS + row // AREA, items - 1)
    sample = item // places * height * width * CHANNELS
    corner = item % places // across * tall * width + item % across * wide
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)

    best = tl.full([ITEMS, OUTPUTS], float("-inf"), tl.float32)
    for first_place in range(0, PASSES * AREA, AREA):
        place = tl.minimum(first_place + row % AREA, tall * wide - 1)
        start = sample + (corner + place // wide * width + place % wide) * (CHANNELS if CHANNELS_LAST else 1)
        total = tl.zeros([ITEMS * AREA, OUTPUTS], tl.float32)
        for first_tap in range(0, taps, TAPS):
            tap = first_tap + tl.arange(0, TAPS)
            if CHANNELS_LAST:  # Each row of a patch is one run of memory, which loads in wide pieces.
                reach = tap // (COLUMNS * CHANNELS) * width * CHANNELS + tap % (COLUMNS * CHANNELS)
            else:
                reach = (tap // (ROWS * COLUMNS) * height + tap // COLUMNS % ROWS) * width + tap % COLUMNS
            patches = tl.load(x + (start[:, None] + reach[None, :]), tap[None, :] < taps, other=0)
            inside = (tap[:, None] < taps) & (output[None, :] < outputs)
            weights = tl.load(weight + (output[None, :] * taps + tap[:, None]), inside, other=0)
            if PRECISION == "tf32":
                patches = _rounded(patches)
            total = tl.dot(patches, weights, total, input_precision=PRECISION)
        best = _larger(best, tl.reduce(tl.reshape(total, [ITEMS, AREA, OUTPUTS]), 1, _larger))

    dtype = x.dtype.element_ty
    best = best.to(dtype).to(tl.float32) + tl.load(bias + output, output < outputs).to(tl.float32)[None, :]
    if RELU:
        best = _larger(best, 0.0)
    item = (tl.program_id(0) * ITEMS + tl.arange(0, ITEMS))[:, None]
    target = pooled + (item // places * outputs + output[None, :]) * places + item % places
    tl.store(target, best.to(dtype), (item < items) & (output[None, :] < outputs))
