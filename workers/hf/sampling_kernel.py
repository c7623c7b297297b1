"""A Triton kernel that draws a token under temperature, top-k and top-p. It only reads the logits, and sorts nothing.

Each cut is a search for the lowest logit that it keeps, two bits to a pass over the row.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

# The leading bits of a float32 that tell the values of each type apart, rounded up to an even number.
_BITS = {torch.bfloat16: 16, torch.float16: 20}
_LARGEST_BLOCK, _VALUES_PER_WARP = 8192, 512


def draw(logits: Tensor, temperatures: Tensor, top_ks: Tensor | None, top_ps: Tensor | None, draws: Tensor) -> Tensor:
    """All but the logits are `float32[n]`. `draws` are uniform in (0, 1)."""
    n, vocabulary = logits.shape
    logits, tokens = logits if logits.stride(1) == 1 else logits.contiguous(), draws.new_empty(n, dtype=torch.int64)
    block = min(_LARGEST_BLOCK, triton.next_power_of_2(vocabulary))
    _draw[(n,)](
        logits, logits.stride(0), temperatures, top_ks, top_ps, draws.contiguous(), tokens,
        vocabulary, _BITS.get(logits.dtype, 32), block, num_warps=max(1, block // _VALUES_PER_WARP),
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "draws"])
def _draw(
    logits, stride, temperatures, top_ks, top_ps, draws, tokens,
    SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    highest = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        highest = tl.maximum(highest, _load(logits, start, SIZE, BLOCK))
    best, scale = tl.max(highest), 1.0 / tl.load(temperatures + row)

    lowest = tl.full([], -(2**31), tl.int32)
    if top_ks is not None:
        lowest = _search(logits, best, scale, tl.load(top_ks + row), True, SIZE, BITS, BLOCK)
    if top_ps is not None:
        share = tl.load(top_ps + row)
        if share < 1.0:
            budget = share * _total(logits, best, scale, lowest, SIZE, BLOCK)
            lowest = tl.maximum(lowest, _search(logits, best, scale, budget, False, SIZE, BITS, BLOCK))

    # Take the last block, and then its last token, that has a weight and starts short of the target. However the sums
    # round, that is a token which was kept.
    left = tl.load(draws + row) * _total(logits, best, scale, lowest, SIZE, BLOCK)
    first, target = tl.zeros([], tl.int32), left
    for start in range(0, SIZE, BLOCK):
        weight = tl.sum(_weights(_load(logits, start, SIZE, BLOCK), best, scale, lowest))
        is_candidate = (weight > 0) & (left > 0)
        first, target = tl.where(is_candidate, start, first), tl.where(is_candidate, left, target)
        left -= weight
    weights = _weights(_load(logits, first, SIZE, BLOCK), best, scale, lowest)
    is_candidate_token = (weights > 0) & (tl.cumsum(weights, 0) - weights < target)
    tl.store(tokens + row, (first + tl.max(tl.where(is_candidate_token, tl.arange(0, BLOCK), 0))).to(tl.int64))


@triton.jit
def _search(
    logits, best, scale, budget, COUNTS: tl.constexpr, SIZE: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
):
    """The highest key at and above which the weights, or the count of logits, reach `budget`."""
    lowest, step = tl.full([], -(2**31), tl.int64), tl.full([], 2**30, tl.int64)
    for _ in range(BITS // 2):
        low, middle, high = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, SIZE, BLOCK):
            x = _load(logits, start, SIZE, BLOCK)
            keys = _keys(x)
            if COUNTS:  # noqa: SIM108
                weights = tl.full([BLOCK], 1.0, tl.float32)
            else:
                weights = tl.exp((x - best) * scale)
            low += tl.where(keys >= (lowest + step).to(tl.int32), weights, 0.0)
            middle += tl.where(keys >= (lowest + 2 * step).to(tl.int32), weights, 0.0)
            high += tl.where(keys >= (lowest + 3 * step).to(tl.int32), weights, 0.0)
        digit = (tl.sum(low) >= budget).to(tl.int64) + (tl.sum(middle) >= budget).to(tl.int64)
        lowest += step * (digit + (tl.sum(high) >= budget).to(tl.int64))
        step = step >> 2
    return lowest.to(tl.int32)


@triton.jit
def _total(logits, best, scale, lowest, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        sums += _weights(_load(logits, start, SIZE, BLOCK), best, scale, lowest)
    return tl.sum(sums)


@triton.jit
def _load(logits, start, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    at = start + tl.arange(0, BLOCK)
    return tl.load(logits + at, at < SIZE, float("-inf")).to(tl.float32)


@triton.jit
def _weights(x, best, scale, lowest):
    return tl.where(_keys(x) >= lowest, tl.exp((x - best) * scale), 0.0)


@triton.jit
def _keys(x):
    """Integers in the order of the floats. Both zeros give 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
