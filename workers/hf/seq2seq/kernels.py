"""The operations of `ops.py` as Triton kernels. They read no value on the host, so a CUDA graph can hold them."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from stepline.workers.hf.seq2seq.linear_gelu import linear_gelu as linear_gelu
from stepline.workers.hf.seq2seq.ops import GROUP, Places

_SMALLEST_DOT = 16
# A block of keys has at most this many bytes, and so has one of values. Two of each are in shared memory at once.
_BLOCK_BYTES = 2**14
_VOCABULARY_BLOCK = 4096


class Attention:
    def __init__(self, pool: Tensor, places: Places, scale: float, bias: Tensor | None) -> None:
        self._pool, self._scale, self._bias = pool, scale, bias
        self._places, self._tables = places, [each.contiguous() for each in places[:4]]

    def over_own(self, layer: int, qkv: Tensor) -> Tensor:
        return self._attend(layer, qkv, is_own=True)

    def over_source(self, layer: int, q: Tensor) -> Tensor:
        return self._attend(layer, q, is_own=False)

    def _attend(self, layer: int, q: Tensor, is_own: bool) -> Tensor:
        (n, beams, capacity), (heads, size, width) = self._places.lanes.shape, self._pool.shape[2:]
        out, bias = q.new_empty(n * beams, heads * width), self._bias if is_own else None
        padded, lanes = (max(_SMALLEST_DOT, triton.next_power_of_2(each)) for each in (width, beams))
        # Small blocks let more programs run at once, which counts where each has little to read.
        keys, warps = (64, 4) if self._places.is_long and not is_own else (16, 1)
        if q.element_size() * padded > 128:  # Wider heads need more registers.
            warps = max(warps, 4 if q.element_size() > 2 else 2)
        keys = max(_SMALLEST_DOT, min(keys, _BLOCK_BYTES // (q.element_size() * padded)))
        _attend[(n * heads,)](
            q.contiguous(), out, self._pool[layer], *self._tables, out if bias is None else bias,
            size, capacity, self._scale, heads, width, beams, is_own, bias is not None, padded, lanes, keys,
            num_warps=warps, num_stages=3,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["size", "capacity"])
def _attend(
    qkv, out, pool, starts, sources, positions, paths, bias, size, capacity, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BEAMS: tl.constexpr, IS_OWN: tl.constexpr, HAS_BIAS: tl.constexpr,
    PADDED: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One head of one query. Its beams are the columns of each product, so they share their reads of the pool."""
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), (tl.program_id(0) % HEADS).to(tl.int64)
    beams, dims = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    is_beam = (beams < BEAMS)[:, None] & (dims < WIDTH)
    position, source = tl.load(positions + row).to(tl.int32), tl.load(sources + row).to(tl.int32)
    first, to_values = head * size + tl.load(starts + row), size.to(tl.int64) * (HEADS * WIDTH)
    given = qkv + (((row * BEAMS + beams) * (1 + 2 * IS_OWN) * HEADS + head) * WIDTH)[:, None] + dims
    query = tl.load(given, is_beam, 0.0)

    if IS_OWN:
        # The softmax starts from each beam's new key, so that nothing stored here is read back.
        first, count = first + source, position * BEAMS
        key, value = tl.load(given + HEADS * WIDTH, is_beam, 0.0), tl.load(given + 2 * HEADS * WIDTH, is_beam, 0.0)
        new = pool + ((first + count + beams) * WIDTH)[:, None] + dims
        is_stored = (beams < tl.where(position >= 0, BEAMS, 0))[:, None] & (dims < WIDTH)
        tl.store(new, key, is_stored)
        tl.store(new + to_values, value, is_stored)
        best = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
        if HAS_BIAS:
            best += tl.load(bias + head * capacity).to(tl.float32)
        total, mixed = tl.full([LANES], 1.0, tl.float32), tl.trans(value.to(tl.float32))
    else:
        count = tl.where(position >= 0, source, 0)
        best, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([PADDED, LANES], tl.float32)

    columns = tl.trans(query)
    for start in range(0, count, KEYS):
        at = start + tl.arange(0, KEYS)
        is_seen = (at < count)[:, None]
        spots = pool + ((first + at) * WIDTH)[:, None] + dims
        keys = tl.load(spots, is_seen & (dims < WIDTH), 0.0)
        values = tl.load(spots + to_values, is_seen & (dims < WIDTH), 0.0)
        scores = tl.dot(keys, columns, input_precision="ieee") * scale
        if HAS_BIAS:
            scores += tl.load(bias + head * capacity + position - at // BEAMS, at < count, 0.0).to(tl.float32)[:, None]
        if IS_OWN and BEAMS > 1:
            steps = paths + ((row * BEAMS + beams) * capacity)[None, :] + (at // BEAMS)[:, None]
            lanes = tl.load(steps, is_seen & (beams < BEAMS)[None, :], 0).to(tl.int32)
            scores = tl.where(lanes == (at % BEAMS)[:, None], scores, float("-inf"))
        scores = tl.where(is_seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 0))
        weights, fade = tl.exp(scores - new_best[None, :]), tl.exp(best - new_best)
        mixed = tl.dot(tl.trans(values), weights.to(values.dtype), mixed * fade[None, :], input_precision="ieee")
        best, total = new_best, total * fade + tl.sum(weights, 0)

    result = tl.trans(mixed / tl.maximum(total, 1e-30)[None, :])
    tl.store(out + (((row * BEAMS + beams) * HEADS + head) * WIDTH)[:, None] + dims, result, is_beam)


class PackedAttention:
    def __init__(self, positions: Tensor, lengths: Tensor, heads: int, scale: float, bias: Tensor | None) -> None:
        self._tables, self._heads, self._scale, self._bias = (positions, lengths), heads, scale, bias

    def over_own(self, layer: int, qkv: Tensor) -> Tensor:
        out, width = qkv.new_empty(len(qkv), qkv.shape[1] // 3), qkv.shape[1] // (3 * self._heads)
        padded, reach = (
            max(_SMALLEST_DOT, triton.next_power_of_2(width)),
            0 if self._bias is None else self._bias.shape[1] // 2,
        )
        rows, keys, warps, stages = _tile(qkv.element_size() * padded)
        _attend_packed[triton.cdiv(len(qkv), rows), self._heads](
            qkv.contiguous(), out, *self._tables, self._bias, len(qkv), self._scale,
            self._heads, width, reach, padded, rows, keys, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return out


def _tile(row_bytes: int) -> tuple[int, int, int, int]:
    """The rows, keys, warps and stages of a program, for heads of this size."""
    return 64 if row_bytes <= 256 else 16, max(_SMALLEST_DOT, _BLOCK_BYTES // 2 // max(128, row_bytes)), 4, 2


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions", "lengths"])
def _attend_packed(
    qkv, out, positions, lengths, bias, count, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, REACH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """Each input is cut into tiles of `ROWS`. This is one head of the tiles that start in the program's `ROWS` rows.

    So the grid does not depend on the lengths, and no product mixes two inputs, of which one might hold a NaN.
    """
    begin, head, dims = tl.program_id(0) * ROWS, tl.program_id(1), tl.arange(0, PADDED)[None, :]
    position, length = tl.load(positions + begin).to(tl.int32), tl.load(lengths + begin).to(tl.int32)
    row, end = begin + tl.minimum(tl.cdiv(position, ROWS) * ROWS, length) - position, tl.minimum(begin + ROWS, count)
    length = tl.load(lengths + row, row < end, 0).to(tl.int32)
    while length > 0:
        position = tl.load(positions + row).to(tl.int32)
        steps, first = position + tl.arange(0, ROWS)[:, None], (row - position).to(tl.int64)
        given, is_real = qkv + (first * 3 * HEADS + head) * WIDTH, (steps < length) & (dims < WIDTH)
        query = tl.load(given + steps * (3 * HEADS * WIDTH) + dims, is_real, 0.0)
        best, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, PADDED], tl.float32)
        for start in range(0, length, KEYS):
            at = start + tl.arange(0, KEYS)
            spots, is_key = given + at[:, None] * (3 * HEADS * WIDTH) + dims, (at < length)[:, None] & (dims < WIDTH)
            keys, values = tl.load(spots + HEADS * WIDTH, is_key, 0.0), tl.load(spots + 2 * HEADS * WIDTH, is_key, 0.0)
            scores = tl.dot(query, tl.trans(keys), input_precision="tf32x3") * scale
            if bias is not None:
                distance = tl.minimum(tl.maximum(at[None, :] - steps, -REACH), REACH)
                scores += tl.load(bias + head * (2 * REACH + 1) + REACH + distance).to(tl.float32)
            scores = tl.where(at[None, :] < length, scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="tf32x3")
            best, total = new_best, total * fade + tl.sum(weights, 1)
        tl.store(out + ((first + steps) * HEADS + head) * WIDTH + dims, mixed / total[:, None], is_real)
        row += tl.minimum(ROWS, length - position)
        length = tl.load(lengths + row, row < end, 0).to(tl.int32)


def add_norm(x: Tensor, delta: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """`norm` is an `nn.LayerNorm`, or T5's, which neither centres nor shifts."""
    centres, width = isinstance(norm, nn.LayerNorm), x.shape[1]
    summed = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, delta.dtype))
    normed = norm.weight.new_empty(x.shape)
    shift, epsilon = (norm.bias, norm.eps) if centres else (norm.weight, norm.variance_epsilon)
    _add_norm[(len(x),)](
        x.contiguous(), delta.contiguous(), summed, normed, norm.weight, shift, epsilon,
        width, centres, triton.next_power_of_2(width),
    )  # fmt: skip
    return summed, normed


@triton.jit
def _add_norm(
    x, delta, summed, normed, weight, shift, epsilon, WIDTH: tl.constexpr, CENTRES: tl.constexpr, PADDED: tl.constexpr
):
    dims = tl.arange(0, PADDED)
    spots, is_real = tl.program_id(0).to(tl.int64) * WIDTH + dims, dims < WIDTH
    exact = tl.load(x + spots, is_real, 0.0).to(tl.float32) + tl.load(delta + spots, is_real, 0.0).to(tl.float32)
    rounded = exact.to(summed.dtype.element_ty)
    tl.store(summed + spots, rounded, is_real)
    y = rounded.to(tl.float32)
    if CENTRES:
        y = tl.where(is_real, y - tl.sum(y, 0) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 0) / WIDTH + epsilon) * tl.load(weight + dims, is_real, 0.0).to(tl.float32)
    if CENTRES:
        y += tl.load(shift + dims, is_real, 0.0).to(tl.float32)
    tl.store(normed + spots, y, is_real)


def logsumexp(logits: Tensor) -> Tensor:
    """In one pass over the logits, where torch takes four."""
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _logsumexp[(len(logits),)](logits.contiguous(), out, logits.shape[1], _VOCABULARY_BLOCK, num_warps=8)
    return out


@triton.jit
def _logsumexp(logits, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    best, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * WIDTH + at, at < WIDTH, float("-inf")).to(tl.float32)
        fade = tl.exp(-tl.abs(x - best))
        best, total = tl.maximum(best, x), tl.where(x > best, total * fade + 1, total + fade)
    overall = tl.max(best, 0)
    tl.store(out + row, overall + tl.log(tl.sum(total * tl.exp(best - overall), 0)))


def peaks(logits: Tensor) -> Tensor:
    """torch reduces rows this short at a fifth of the memory's speed."""
    out, rows = logits.new_empty(len(logits), logits.shape[1] // GROUP), 2 * _VOCABULARY_BLOCK // GROUP
    _peaks[(triton.cdiv(out.numel(), rows),)](logits.contiguous(), out, out.numel(), GROUP, rows)
    return out


@triton.jit(do_not_specialize=["count"])
def _peaks(logits, out, count, GROUP: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x = tl.load(logits + rows[:, None] * GROUP + tl.arange(0, GROUP), (rows < count)[:, None])
    tl.store(out + rows, tl.max(x, 1), rows < count)
