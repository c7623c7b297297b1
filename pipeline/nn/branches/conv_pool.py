"""A convolution, an activation and a max pool, with one pass over the convolution's output instead of three.

The convolution is still torch's, so the same values win the pool as in the loop. Backward uses what the pool implies:
only the winners have a gradient. A channels-last input stays so throughout, which spares cuDNN its transposes.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stepline.nn.branches.direct_conv import direct_conv_pool
from stepline.nn.branches.layout import layout_of

_PROGRAMS, _THREADS, _TAPS = 1024, 128, 32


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
    return not torch.is_grad_enabled() and torch._C._has_storage(gradient)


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
