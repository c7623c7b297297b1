"""Triton kernels for the work between a layer's matrix products. Each replaces its namesake in `layers`.

A small model's step is bound by its count of kernels: with these, a Llama layer has nine.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stepline.workers.hf import layers
from stepline.workers.hf.layers import Attention, Layer, Places

_SMALLEST_DOT = 16


def activate(layer: Layer, x: Tensor) -> Tensor:
    if not (layer.gated and layer.activation is F.silu):
        return layers.activate(layer, x)
    out = x.new_empty(len(x), x.shape[1] // 2)
    _gate[len(x), triton.cdiv(out.shape[1], 1024)](x, out, out.shape[1], BLOCK=1024)
    return out


@triton.jit
def _gate(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    first = tl.load(x + row * 2 * WIDTH + columns, inside).to(tl.float32)
    second = tl.load(x + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, first * tl.sigmoid(first) * second, inside)


def store(attention: Attention, qkv: Tensor, places: Places, cache: Tensor) -> Tensor:
    heads, key_heads, width = attention.heads, attention.key_heads, attention.width
    queries = qkv.new_empty(len(qkv), heads, width)
    _store[len(qkv), triton.cdiv(heads + 2 * key_heads, 16)](
        qkv, queries, cache, places.rows, places.positions, attention.rotary, attention.gains,
        attention.eps, cache.shape[3], heads, key_heads, width, triton.next_power_of_2(width), BLOCK=16,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["rows", "positions", "capacity"])
def _store(
    qkv, queries, cache, rows, positions, rotary, gains, eps, capacity,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows + token), tl.load(positions + token)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]  # queries, then keys, then values
    dims = tl.arange(0, PADDED)[None, :]
    partners = (dims + WIDTH // 2) % WIDTH
    inside = (heads < HEADS + 2 * KEY_HEADS) & (dims < WIDTH)
    turns = (heads < HEADS + KEY_HEADS) & (dims < WIDTH)

    source = qkv + (token * (HEADS + 2 * KEY_HEADS) + heads) * WIDTH
    x = tl.load(source + dims, inside, 0.0).to(tl.float32)
    if rotary is not None:
        own, partner = x, tl.load(source + partners, turns, 0.0).to(tl.float32)
        if gains is not None:
            scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
            own *= scale * tl.load(gains + heads * WIDTH + dims, turns, 0.0)
            partner *= scale * tl.load(gains + heads * WIDTH + partners, turns, 0.0)
        cos = tl.load(rotary + position * 2 * WIDTH + dims, dims < WIDTH)
        sin = tl.load(rotary + (position * 2 + 1) * WIDTH + dims, dims < WIDTH)
        x = tl.where(turns, own * cos + tl.where(dims < WIDTH // 2, -partner, partner) * sin, x)

    tl.store(queries + (token * HEADS + heads) * WIDTH + dims, x, inside & (heads < HEADS))
    lines = row * 2 * KEY_HEADS + heads - HEADS
    tl.store(cache + (lines * capacity + position) * WIDTH + dims, x, inside & (heads >= HEADS))


def _attend_tiles(attention: Attention, queries: Tensor, prompts: bool) -> dict[str, int]:
    padded = max(_SMALLEST_DOT, triton.next_power_of_2(attention.width))
    group = triton.next_power_of_2(attention.heads // attention.key_heads)
    is_half = queries.element_size() == 2
    lanes = max(group, 64 if prompts and is_half else _SMALLEST_DOT)
    keys = 64 if is_half and padded <= 128 else 32
    return {"PADDED": padded, "LANES": lanes, "KEYS": keys, "num_warps": 4, "num_stages": 3 if padded <= 64 else 2}


def attend(attention: Attention, queries: Tensor, places: Places, cache: Tensor) -> Tensor:
    tiles = _attend_tiles(attention, queries, places.prompts)
    group = attention.heads // attention.key_heads
    tokens = tiles["LANES"] // group if places.prompts else 1
    out = torch.empty_like(queries)
    _attend[triton.cdiv(len(queries), tokens), attention.key_heads](
        queries, out, cache, places.rows, places.positions, len(queries), cache.shape[3], attention.scale,
        attention.key_heads, group, attention.width, tokens, **tiles,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "positions", "count", "capacity"])
def _attend(
    queries, out, cache, rows, positions, count, capacity, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr,
    PADDED: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One key head for a few neighbouring tokens. Each lane is a token's query head; lanes share their reads."""
    first, key_head = tl.program_id(0).to(tl.int64) * TOKENS, tl.program_id(1)
    lanes, dims = tl.arange(0, LANES), tl.arange(0, PADDED)
    tokens = first + lanes // GROUP
    waiting = (lanes < TOKENS * GROUP) & (tokens < count)
    spots = ((tokens * KEY_HEADS + key_head) * GROUP + lanes % GROUP)[:, None] * WIDTH + dims[None, :]
    has_dim = (dims < WIDTH)[None, :]
    query = tl.load(queries + spots, waiting[:, None] & has_dim, 0.0)
    if TOKENS == 1:
        last = tl.load(positions + first)
        keys = cache + (tl.load(rows + first) * 2 * KEY_HEADS + key_head) * capacity * WIDTH
        mixed = _mix(query, keys, KEY_HEADS * capacity.to(tl.int64), last, last, scale, WIDTH, KEYS)
        tl.store(out + spots, mixed, waiting[:, None] & has_dim)
    else:
        # The tokens may belong to several prompts: serve one row of the cache at a time.
        lane_rows, lane_positions = tl.load(rows + tokens, waiting, -1), tl.load(positions + tokens, waiting, 0)
        row = tl.max(lane_rows)
        while row >= 0:
            served = lane_rows == row
            last = tl.max(tl.where(served, lane_positions, 0))
            keys = cache + (row * 2 * KEY_HEADS + key_head) * capacity * WIDTH
            mixed = _mix(
                query, keys, KEY_HEADS * capacity.to(tl.int64), lane_positions[:, None], last, scale, WIDTH, KEYS
            )
            tl.store(out + spots, mixed, served[:, None] & has_dim)
            row = tl.max(tl.where(lane_rows < row, lane_rows, -1))


@triton.jit
def _mix(query, keys, to_values, sees, last, scale, WIDTH: tl.constexpr, KEYS: tl.constexpr):
    """Softmax attention a block of keys at a time. Nothing past `last` is read; a lane `sees` up to its position."""
    dims = tl.arange(0, query.shape[1])[None, :]
    best = tl.full([query.shape[0]], float("-inf"), tl.float32)
    total = tl.zeros([query.shape[0]], tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    sees, last = sees.to(tl.int32), last.to(tl.int32)
    for start in range(0, last + 1, KEYS):
        block = start + tl.arange(0, KEYS)
        spots, written = keys + block[:, None] * WIDTH + dims, (block <= last)[:, None] & (dims < WIDTH)
        scores = tl.dot(query, tl.trans(tl.load(spots, written, 0.0)), input_precision="ieee") * scale
        scores = tl.where(block[None, :] <= sees, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        values = tl.load(spots + to_values * WIDTH, written, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        best, total = new_best, total * fade + tl.sum(weights, 1)
    return mixed / total[:, None]
