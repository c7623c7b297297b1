"""Triton kernels that fuse a convolution with its activation and max pool, and a transpose to channels-last.

In training the convolution is still torch's, so the same values win the pool as in the loop, and one pass over its
output replaces three. Backward uses what the pool implies: only the winners have a gradient. In inference the
convolution can run inside the pool's kernel, so that its output never reaches memory. A channels-last input stays so
throughout, which spares cuDNN its transposes.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stepline.workers.torch_internals import has_storage

_PROGRAMS, _THREADS, _TAPS = 1024, 128, 32  # These size the kernel of the weight's gradient.
_ROWS = 128  # A tile of the direct convolution has this many rows.
_SAMPLES = 8  # `precision_of` compares this many samples.
_TILE = 64  # The transpose moves squares of this side.


def conv_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    window: tuple[int, int],
    activation: str | None,
    direct: str | None = None,
) -> Tensor:
    """`max_pool(activation(conv(x, weight, bias, padding=padding)), window)`, in one or two dimensions.

    Without gradients, `direct` may name a precision in which to run the convolution inside the pool's kernel.
    """
    if x.ndim == 3:
        return conv_pool(x.unsqueeze(2), weight.unsqueeze(2), bias, padding, window, activation, direct).squeeze(2)
    bias = weight.new_zeros(len(weight)) if bias is None else bias.to(weight.dtype)
    if direct:
        pooled = direct_conv_pool(_padded(x, padding), weight, bias, window, activation == "relu", direct)
        activation = None if activation == "relu" else activation
    else:
        pooled = _ConvPool.apply(x, weight, bias, padding, window, activation)
    return getattr(torch, activation)(pooled) if activation else pooled


class _ConvPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: Any, window: Any, activation: Any) -> Any:
        full = F.conv2d(x, weight, None, 1, padding).contiguous(memory_format=layout_of(x))  # [n, out, height, width]
        pooled, winners = pool(full, bias.contiguous(), window, activation)
        ctx.save_for_backward(x, weight, winners)
        ctx.shape, ctx.padding, ctx.area = full.shape, padding, window[0] * window[1]
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, winners = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        # cuDNN multiplies by the losers' zeros too, but so fast that it wins at small windows over many channels.
        sparse = for_weight and (ctx.area >= 8 or x.shape[1] < 16) and _is_ordinary(gradient)
        sparse &= (layout := layout_of(x)) is torch.contiguous_format
        x_gradient = weight_gradient = None
        if for_x or (for_weight and not sparse):
            full = _spread(gradient, winners, ctx.shape, layout)
            wanted = (for_x, for_weight and not sparse, False)
            x_gradient, weight_gradient, _ = torch.ops.aten.convolution_backward(
                full, x, weight, None, (1, 1), ctx.padding, (1, 1), False, (0, 0), 1, wanted
            )
        if sparse:
            weight_gradient = winners_gradient(_padded(x, ctx.padding), gradient.contiguous(), winners, weight.shape)
        return x_gradient, weight_gradient, gradient.sum((0, 2, 3)) if for_bias else None, None, None, None


def _spread(gradient: Tensor, winners: Tensor, shape: torch.Size, layout: torch.memory_format) -> Tensor:
    """The gradient of the convolution's output: each window's at its winner, and zeros elsewhere."""
    count, channels, places = *shape[:2], shape[2:].numel()
    if layout is torch.channels_last:
        zeros = gradient.new_zeros(count, places, channels).transpose(1, 2)
    else:
        zeros = gradient.new_zeros(count, channels, places)
    return zeros.scatter_(2, winners.flatten(2).long(), gradient.flatten(2)).view(shape)


def _padded(x: Tensor, padding: tuple[int, int]) -> Tensor:
    rows, columns = padding
    return (F.pad(x, (columns, columns, rows, rows)) if rows or columns else x).contiguous(memory_format=layout_of(x))


def _is_ordinary(gradient: Tensor) -> bool:
    """Whether a kernel may read it: it is neither to be differentiated again, nor one of a vectorised batch."""
    return not torch.is_grad_enabled() and has_storage(gradient)


def pool(full: Tensor, bias: Tensor, window: tuple[int, int], activation: str | None) -> tuple[Tensor, Tensor]:
    """Each window's largest `full + bias`, and that value's place in its plane."""
    count, channels, height, width = full.shape
    pooled = full.new_empty(count, channels, height // window[0], width // window[1])
    winners = torch.empty_like(pooled, dtype=torch.int32)
    # In 16 bits a flat activation rounds many values alike, and the loop's pool takes the first of them.
    rank = activation if full.itemsize == 2 else None
    _pool[(triton.cdiv(pooled.numel(), 256),)](
        full, bias, pooled, winners, pooled.numel(), channels, height, width, *window,
        CHANNELS_LAST=not full.is_contiguous(), TANH=rank == "tanh", SIGMOID=rank == "sigmoid", BLOCK=256,
    )  # fmt: skip
    return pooled, winners


def winners_gradient(x: Tensor, gradient: Tensor, winners: Tensor, shape: torch.Size) -> Tensor:
    """The weight's gradient: each winner's patch of `x` times its gradient, summed."""
    outputs, taps, places = shape[0], shape[1:].numel(), gradient[0, 0].numel()
    items = len(x) * places
    # A thread takes one output and one item. Its neighbours take whichever lie closest in `x`.
    output_block = min(max(64 // triton.next_power_of_2(places), 2), triton.next_power_of_2(outputs))
    item_block = _THREADS // output_block
    blocks = (triton.cdiv(outputs, output_block), triton.cdiv(taps, _TAPS))
    share = item_block * triton.cdiv(items, item_block * triton.cdiv(_PROGRAMS, blocks[0] * blocks[1]))
    sums = x.new_empty(triton.cdiv(items, share), outputs, taps, dtype=torch.float32)
    _winners_gradient[(*blocks, len(sums))](
        x, gradient, winners, sums, items, share, places, outputs, *x.shape[1:], *shape[2:],
        OUTPUTS=output_block, ITEMS=item_block, TAPS=_TAPS,
    )  # fmt: skip
    return sums.sum(0).view(shape).to(x.dtype)


@triton.jit(do_not_specialize=["total", "channels", "height", "width", "rows", "columns"])
def _pool(  # type: ignore[no-untyped-def]
    full, bias, pooled, winners, total, channels, height, width, rows, columns,
    CHANNELS_LAST: tl.constexpr, TANH: tl.constexpr, SIGMOID: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < total
    across, down = width // columns, height // rows
    if CHANNELS_LAST:  # Neighbouring threads take neighbouring channels of one window.
        window = index // channels
        index = (window // (down * across) * channels + index % channels) * down * across + window % (down * across)
    line = index // across
    plane = line // down
    corner = (line - plane * down) * rows * width + (index - line * across) * columns
    shift = tl.load(bias + plane % channels, inside).to(tl.float32)
    dtype = full.dtype.element_ty
    if CHANNELS_LAST:
        start, stride = full + plane // channels * channels * height * width + plane % channels, channels
    else:
        start, stride = full + plane * height * width, 1

    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_rank, winner = best, corner
    for row in range(rows):
        for column in range(columns):
            place = corner + row * width + column
            value = tl.load(start + place * stride, inside).to(tl.float32)
            value = (value + shift).to(dtype).to(tl.float32)
            rank = value
            if TANH:
                rank = (2 * tl.sigmoid(2 * value) - 1).to(dtype).to(tl.float32)
            if SIGMOID:
                rank = tl.sigmoid(value).to(dtype).to(tl.float32)
            wins = (rank > best_rank) | (value != value)  # NaN wins, as in torch.
            best = tl.where(wins, value, best)
            best_rank = tl.where(wins, rank, best_rank)
            winner = tl.where(wins, place, winner)
    tl.store(pooled + index, best.to(dtype), inside)
    tl.store(winners + index, winner, inside)


@triton.jit(do_not_specialize=["items", "share", "places", "outputs", "channels", "height", "width"])
def _winners_gradient(  # type: ignore[no-untyped-def]
    x, gradient, winners, sums, items, share, places, outputs, channels, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ITEMS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    # An item is one window of one sample; a tap is one weight of one output channel. Tiles are [output, item, tap].
    taps = channels * ROWS * COLUMNS
    output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None, None]
    tap = (tl.program_id(1) * TAPS + tl.arange(0, TAPS))[None, None, :]
    read = tl.minimum(tap, taps - 1)
    reach = (read // (ROWS * COLUMNS) * height + read // COLUMNS % ROWS) * width + read % COLUMNS

    total = tl.zeros([OUTPUTS, ITEMS, TAPS], tl.float32)
    for start in range(0, share, ITEMS):
        item = (tl.program_id(2) * share + start + tl.arange(0, ITEMS))[None, :, None]
        sample = item // places
        inside = (item < items) & (output < outputs)
        at = (sample * outputs + output) * places + item - sample * places
        winner = tl.load(winners + at, inside, other=0)
        # Rows of x are `COLUMNS - 1` longer than those of the convolution's output.
        corner = sample * channels * height * width + winner + winner // (width - COLUMNS + 1) * (COLUMNS - 1)
        patch = tl.load(x + corner + reach, inside, other=0)
        total += patch.to(tl.float32) * tl.load(gradient + at, inside, other=0).to(tl.float32)
    target = sums + (tl.program_id(2) * outputs + output) * taps + tap
    tl.store(target, tl.sum(total, 1, keep_dims=True), (output < outputs) & (tap < taps))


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
    """`max_pool2d(conv2d(x, weight, bias), window)`, and a ReLU if asked, in one kernel.

    It is for inference. Its sums round differently from cuDNN's, so now and then another value would win a pool, and
    take the gradient elsewhere.
    """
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


def layout_of(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.stride(1) == 1 and not x.is_contiguous() else torch.contiguous_format


class ToChannelsLast(torch.autograd.Function):
    """Makes `[n, channels, ...]` channels-last at the speed of a plain copy, which torch is far from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if x.movedim(1, -1).is_contiguous():
            return x.detach()
        count, channels, places = *x.shape[:2], x.shape[2:].numel()
        result = x.new_empty(count, *x.shape[2:], channels)
        tiles = count * triton.cdiv(channels, _TILE) * triton.cdiv(places, _TILE)
        _transpose[(tiles,)](x.contiguous(), result, channels, places, TILE=_TILE)
        return result.movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@triton.jit(do_not_specialize=["rows", "columns"])
def _transpose(source, target, rows, columns, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile, down, across = tl.program_id(0), tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    matrix = tile // (down * across) * rows * columns
    row = (tile // across % down * TILE + tl.arange(0, TILE))[:, None]
    column = (tile % across * TILE + tl.arange(0, TILE))[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(source + matrix + row * columns + column, inside)
    tl.store(target + matrix + column * rows + row, values, inside)
