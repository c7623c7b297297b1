"""Triton kernels that store new keys and values in a paged cache, and attend over it: for steps, and for prompts."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepline.workers.models.kv import AttentionLayer

UNIT_BYTES = 128
"""Places in the cache count in these, which tells the compiler that they are aligned."""
SHARING_ROWS = 32
_SMALLEST_DOT = 16
# A block of keys has this many bytes, and so has one of values. Two of each are in shared memory at once.
_BLOCK_BYTES = 2**14


def attend(
    layer: AttentionLayer,
    qkv: list[Tensor],
    positions: Tensor,
    pool: Tensor,
    offset: int,
    table: Tensor,
    requests: Tensor,
    page: int,
    sinks: Tensor | None = None,
    shared: Tensor | None = None,
) -> Tensor:
    """`qkv` and `positions` hold the steps of `requests` end to end. A row's real steps come first, then any of -1.

    `table[request, page number % columns]` is where a page lies from `pool`, and `offset` where this layer's
    `[2, key heads, page, width]` lies in a page. For one step, `shared` may say how many positions each `SHARING_ROWS`
    rows have in the same pages. Those are then read once for them all.
    """
    q, k, v = (each if each.stride(2) == 1 else each.contiguous() for each in qkv)
    out, group, steps = q.new_empty(q.shape), layer.heads // layer.key_heads, len(q) // len(requests)
    (padded, lanes, keys), pool = _blocks(q, steps * group), pool.view(torch.uint8).view(q.dtype)
    shape = layer.key_heads, group, layer.width, page, UNIT_BYTES // q.element_size(), float(layer.softcap or 0), padded
    begun = stats = None
    if shared is not None:
        begun, stats = (q.new_empty(len(q), layer.heads, size, dtype=torch.float32) for size in (padded, 2))
        wide = _blocks(q, SHARING_ROWS * group)[1]
        _attend_shared[triton.cdiv(len(q), SHARING_ROWS), layer.key_heads, triton.cdiv(SHARING_ROWS * group, wide)](
            q, begun, stats, pool, table, requests, shared, sinks, *q.stride()[:2], len(q),
            table.shape[1], offset, layer.scale, *shape, wide, keys, SHARING_ROWS, num_warps=4, num_stages=2,
        )  # fmt: skip
    _attend[len(requests) * layer.key_heads, triton.cdiv(steps * group, lanes)](
        q, k, v, out, pool, table, requests, positions.contiguous(), sinks, shared, begun, stats,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], steps,
        table.shape[1], offset, layer.scale, layer.window or 2**30,
        *shape, lanes, keys, _SMALLEST_DOT, SHARING_ROWS, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


def attend_packed(
    layer: AttentionLayer,
    qkv: list[Tensor],
    tiles: Tensor,
    pool: Tensor,
    offset: int,
    table: Tensor,
    page: int,
    sinks: Tensor | None,
) -> Tensor:
    """As `attend`, for prompts that lie end to end. All is stored first, so one may read pages that another fills.

    A row of `tiles` describes steps within one page: the first one's index, their count, their request, and the first
    one's position. A step in no tile gives zeros.
    """
    q, k, v = (each if each.stride(2) == 1 else each.contiguous() for each in qkv)
    out, group, pool = q.new_zeros(q.shape), layer.heads // layer.key_heads, pool.view(torch.uint8).view(q.dtype)
    (padded, lanes, keys), unit = _blocks(q, page * group), UNIT_BYTES // q.element_size()
    _store_packed[len(tiles), layer.key_heads](
        k, v, pool, table, tiles, *k.stride()[:2], *v.stride()[:2], table.shape[1], offset,
        layer.key_heads, layer.width, page, unit, padded,
    )  # fmt: skip
    _attend_packed[len(tiles), layer.key_heads, triton.cdiv(page * group, lanes)](
        q, out, pool, table, tiles, sinks, *q.stride()[:2], table.shape[1], offset, layer.scale, layer.window or 2**30,
        layer.key_heads, group, layer.width, page, unit, float(layer.softcap or 0),
        padded, lanes, keys, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


def _blocks(q: Tensor, wanted_lanes: int) -> tuple[int, int, int]:
    """A program's width, its lanes, and the keys that it reads at once."""
    padded = max(_SMALLEST_DOT, triton.next_power_of_2(q.shape[2]))
    is_small = q.element_size() * padded <= 256
    lanes = min(64 if is_small else 32, max(_SMALLEST_DOT, triton.next_power_of_2(wanted_lanes)))
    if q.element_size() == 2:
        return padded, lanes, min(128, _BLOCK_BYTES // (q.element_size() * padded))
    return padded, lanes, _SMALLEST_DOT * (1 + is_small)


@triton.jit(
    do_not_specialize=["steps", "columns", "offset", "window"], do_not_specialize_on_alignment=["requests", "positions"]
)
def _attend(
    q, k, v, out, pool, table, requests, positions, sinks, shared, begun, stats,
    q_row, q_head, k_row, k_head, v_row, v_head, steps, columns, offset, scale, window,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, UNIT: tl.constexpr,
    SOFTCAP: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, NEW: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """One key head of one row. Each lane is one step's query head, and the lanes share their reads of the cache."""
    # Programs start in the order of the rows, so a batch ends soonest if its longest rows come first.
    row, head = (tl.program_id(0) // KEY_HEADS).to(tl.int64), tl.program_id(0) % KEY_HEADS
    lanes, dims = tl.program_id(1) * LANES + tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    batch = tl.num_programs(0) // KEY_HEADS
    tokens, heads, is_lane = lanes // GROUP * batch + row, head * GROUP + lanes % GROUP, lanes < steps * GROUP
    sees = tl.load(positions + tokens, is_lane, -1).to(tl.int32)[None, :]
    query = tl.load(q + (tokens * q_row + heads * q_head)[:, None] + dims, is_lane[:, None] & (dims < WIDTH), 0.0)
    query = tl.trans(query)
    pages, to_values = table + tl.load(requests + row) * columns, KEY_HEADS * PAGE * WIDTH
    best, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
    mixed, first_new = tl.zeros([PADDED, LANES], tl.float32), tl.load(positions + row).to(tl.int32)
    first = tl.maximum(first_new - window + 1, 0)
    if shared is not None:
        first, own = tl.load(shared + row // ROWS), tokens * KEY_HEADS * GROUP + heads
        best, total = tl.load(stats + 2 * own, is_lane, 0.0), tl.load(stats + 2 * own + 1, is_lane, 0.0)
        mixed = tl.load(begun + own[None, :] * PADDED + tl.arange(0, PADDED)[:, None], is_lane[None, :], 0.0)
    elif sinks is not None:
        best, total = tl.load(sinks + heads), total + 1.0

    best, total, mixed = _mix_stored(
        query, pool, pages, first, first_new, sees, columns, offset, head, scale, window, best, total, mixed,
        KEY_HEADS, WIDTH, PAGE, UNIT, SOFTCAP, PADDED, KEYS,
    )  # fmt: skip

    # The chunk's own steps come from the arguments, so no program reads what another stores.
    for start in range(0, steps, NEW):
        step = start + tl.arange(0, NEW)
        at = tl.load(positions + step * batch + row, step < steps, -1).to(tl.int32)
        is_real = (at >= 0)[:, None] & (dims < WIDTH)
        keys = tl.load(k + ((step * batch + row) * k_row + head * k_head)[:, None] + dims, is_real, 0.0)
        values = tl.load(v + ((step * batch + row) * v_row + head * v_head)[:, None] + dims, is_real, 0.0)
        # A weight of 0 would not hide a NaN value from the steps that must not see it. A mask does hide a NaN key.
        is_bad = tl.max(tl.where(tl.abs(values.to(tl.float32)) < float("inf"), 0, 1), 1)[:, None] > 0
        keys = tl.where(is_bad, float("nan"), keys.to(tl.float32)).to(keys.dtype)
        values = tl.where(is_bad, 0.0, values.to(tl.float32)).to(values.dtype)
        if tl.program_id(1) == 0:
            places = _spots(pages, at, at >= 0, columns, offset, head, WIDTH, PAGE, UNIT)[:, None] + dims
            tl.store(pool + places, keys, is_real)
            tl.store(pool + places + to_values, values, is_real)
        is_seen = (at[:, None] >= 0) & (at[:, None] <= sees) & (at[:, None] > sees - window)
        best, total, mixed = _mix(query, keys, values, is_seen, scale, best, total, mixed, SOFTCAP)

    mixed = tl.where(sees >= 0, mixed / tl.where(sees >= 0, total[None, :], 1.0), 0.0)
    mixed = tl.trans(mixed)
    tl.store(
        out + ((tokens * KEY_HEADS * GROUP + heads) * WIDTH)[:, None] + dims, mixed, is_lane[:, None] & (dims < WIDTH)
    )


@triton.jit(do_not_specialize=["batch", "columns", "offset"], do_not_specialize_on_alignment=["requests"])
def _attend_shared(
    q, begun, stats, pool, table, requests, shared, sinks, q_row, q_head, batch, columns, offset, scale,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, UNIT: tl.constexpr,
    SOFTCAP: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One key head of the pages that `ROWS` rows share. It leaves the running softmax for `_attend` to finish."""
    first_row, head = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1)
    lanes, dims = tl.program_id(2) * LANES + tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    rows, heads = first_row + lanes // GROUP, head * GROUP + lanes % GROUP
    is_lane = (lanes < ROWS * GROUP) & (rows < batch)
    query = tl.load(q + (rows * q_row + heads * q_head)[:, None] + dims, is_lane[:, None] & (dims < WIDTH), 0.0)
    best, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
    if sinks is not None:
        best, total = tl.load(sinks + heads), total + 1.0
    end = tl.load(shared + tl.program_id(0))
    best, total, mixed = _mix_stored(
        tl.trans(query), pool, table + tl.load(requests + first_row) * columns, end * 0, end,
        tl.zeros([1, LANES], tl.int32) + end, columns, offset, head, scale, end + 1,
        best, total, tl.zeros([PADDED, LANES], tl.float32), KEY_HEADS, WIDTH, PAGE, UNIT, SOFTCAP, PADDED, KEYS,
    )  # fmt: skip
    own = rows * KEY_HEADS * GROUP + heads
    tl.store(stats + 2 * own, best, is_lane)
    tl.store(stats + 2 * own + 1, total, is_lane)
    tl.store(begun + own[:, None] * PADDED + dims, tl.trans(mixed), is_lane[:, None])


@triton.jit(do_not_specialize=["columns", "offset"])
def _store_packed(
    k, v, pool, table, tiles, k_row, k_head, v_row, v_head, columns, offset,
    KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, UNIT: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    steps, dims = tl.arange(0, PAGE), tl.arange(0, PADDED)[None, :]
    tokens, is_step, at = tl.load(tile) + steps, steps < tl.load(tile + 1), tl.load(tile + 3).to(tl.int32) + steps
    pages, is_real = table + tl.load(tile + 2) * columns, is_step[:, None] & (dims < WIDTH)
    places = pool + _spots(pages, at, is_step, columns, offset, head, WIDTH, PAGE, UNIT)[:, None] + dims
    tl.store(places, tl.load(k + (tokens * k_row + head * k_head)[:, None] + dims, is_real), is_real)
    values = tl.load(v + (tokens * v_row + head * v_head)[:, None] + dims, is_real)
    tl.store(places + KEY_HEADS * PAGE * WIDTH, values, is_real)


@triton.jit(do_not_specialize=["columns", "offset", "window"])
def _attend_packed(
    q, out, pool, table, tiles, sinks, q_row, q_head, columns, offset, scale, window,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, UNIT: tl.constexpr,
    SOFTCAP: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One key head of one tile."""
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    count, first = tl.load(tile + 1).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    lanes, dims = tl.program_id(2) * LANES + tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    tokens, heads = tl.load(tile) + lanes // GROUP, head * GROUP + lanes % GROUP
    is_real = (lanes < count * GROUP)[:, None] & (dims < WIDTH)
    query = tl.trans(tl.load(q + (tokens * q_row + heads * q_head)[:, None] + dims, is_real, 0.0))
    best, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
    if sinks is not None:
        best, total = tl.load(sinks + heads), total + 1.0
    sees = first + tl.minimum(lanes // GROUP, count - 1)[None, :]
    best, total, mixed = _mix_stored(
        query, pool, table + tl.load(tile + 2) * columns, tl.maximum(first - window + 1, 0), first + count, sees,
        columns, offset, head, scale, window, best, total, tl.zeros([PADDED, LANES], tl.float32),
        KEY_HEADS, WIDTH, PAGE, UNIT, SOFTCAP, PADDED, KEYS,
    )  # fmt: skip
    tl.store(
        out + ((tokens * KEY_HEADS * GROUP + heads) * WIDTH)[:, None] + dims, tl.trans(mixed / total[None, :]), is_real
    )


@triton.jit
def _mix_stored(
    query, pool, pages, first, end, sees, columns, offset, head, scale, window, best, total, mixed,
    KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, UNIT: tl.constexpr, SOFTCAP: tl.constexpr,
    PADDED: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Attend to the cache from `first` to `end`. Each lane `sees` up to its position."""
    dims = tl.arange(0, PADDED)[None, :]
    for start in range(first, end, KEYS):
        at = start + tl.arange(0, KEYS)
        is_stored = at < end
        spots = _spots(pages, at, is_stored, columns, offset, head, WIDTH, PAGE, UNIT)[:, None] + dims
        keys = tl.load(pool + spots, is_stored[:, None] & (dims < WIDTH), 0.0)
        values = tl.load(pool + spots + KEY_HEADS * PAGE * WIDTH, is_stored[:, None] & (dims < WIDTH), 0.0)
        is_seen = is_stored[:, None] & (at[:, None] <= sees) & (at[:, None] > sees - window)
        best, total, mixed = _mix(query, keys, values, is_seen, scale, best, total, mixed, SOFTCAP)
    return best, total, mixed


@triton.jit
def _spots(pages, at, is_wanted, columns, offset, head, WIDTH: tl.constexpr, PAGE: tl.constexpr, UNIT: tl.constexpr):
    """Where the keys of these positions start in the pool. `columns` is a power of two."""
    page = tl.load(pages + (at // PAGE & (columns - 1)), is_wanted, 0)
    return (page + offset) * UNIT + (head * PAGE + at % PAGE) * WIDTH


@triton.jit
def _mix(query, keys, values, is_seen, scale, best, total, mixed, SOFTCAP: tl.constexpr):
    """One more block of keys in a running softmax. Keys are the products' rows: lanes are too few for 4 warps."""
    scores = tl.dot(keys, query, input_precision="ieee") * scale
    if SOFTCAP > 0:
        scores = (2.0 * tl.sigmoid(scores * (2.0 / SOFTCAP)) - 1.0) * SOFTCAP  # tanh
    scores = tl.where(is_seen, scores, float("-inf"))
    new_best = tl.maximum(best, tl.max(scores, 0))
    weights, fade = tl.exp(scores - new_best[None, :]), tl.exp(best - new_best)
    mixed = tl.dot(tl.trans(values), weights.to(values.dtype), mixed * fade[None, :], input_precision="ieee")
    return new_best, total * fade + tl.sum(weights, 0), mixed
