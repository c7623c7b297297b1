"""The Triton kernels. Sizes are run-time values, so one compilation serves every batch and width."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stepline.workers.kernels import packing

RUN = tl.constexpr(packing.RUN)
HEADROOM = tl.constexpr(packing.HEADROOM)


@triton.jit
def _tanh(x, FAST: tl.constexpr):
    if FAST:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near zero the closed form cancels, so a series takes over.
        s = x * x
        series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
        y = tl.where(s < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)
    return y


@triton.jit
def _sigmoid(x, FAST: tl.constexpr):
    return 0.5 * _tanh(0.5 * x, FAST) + 0.5 if FAST else tl.sigmoid(x)


@triton.jit
def _prefetch(P, pieces, policy):
    programs = tl.num_programs(0) * tl.num_programs(1)
    me = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for first in range(0, pieces, programs * 128):
        piece = first + tl.arange(0, 128) * programs + me
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], 4096, $3; mov.u32 $0, 0; }",
            "=r,l,r,l",
            [P + piece * 2048, (piece < pieces).to(tl.int32), policy.to(tl.int64) << 48],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _tiles(
    A,
    W,
    row,
    col,
    k,
    wk,
    batch,
    stride,
    inputs,
    columns,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    PANEL: tl.constexpr,
):
    if TMA:
        a = A.load([row, k])
        w = W.load([wk // PANEL * columns + col, wk % PANEL])
    else:
        rows, cols, ks = row + tl.arange(0, BM), col + tl.arange(0, BN), tl.arange(0, BK)
        k = tl.multiple_of(k, BK)
        a = tl.load(
            A + k + (rows[:, None] * stride + ks[None, :]), (rows[:, None] < batch) & (ks[None, :] < inputs - k), 0.0
        )
        w = tl.load(
            W + tl.multiple_of(wk // PANEL * columns * PANEL + wk % PANEL, BK) + (cols[:, None] * PANEL + ks[None, :]),
            cols[:, None] < columns,
            0.0,
        )
    return a, w


@triton.jit
def _product(
    acc,
    A,
    W,
    row,
    col,
    start,
    batch,
    stride,
    inputs,
    columns,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TERMS: tl.constexpr,
    TMA: tl.constexpr,
    PANEL: tl.constexpr,
    PROMOTE: tl.constexpr,
    SWAP: tl.constexpr,
):
    small = tl.zeros_like(acc)
    for k in range(0, inputs, BK):
        a, w = _tiles(A, W, row, col, k, start + k, batch, stride, inputs, columns, BM, BN, BK, TMA, PANEL)
        if SWAP:
            a, w = w, a
        if TERMS == 1:
            acc = tl.dot(a, w.T, acc)
        else:
            a_low, w_low = _tiles(
                A, W, row, col, inputs + k, inputs + k, batch, stride, 2 * inputs, columns, BM, BN, BK, TMA, PANEL
            )
            if SWAP:
                a_low, w_low = w_low, a_low
            if PROMOTE:
                acc += tl.dot(a, w.T, tl.dot(a, w_low.T, tl.dot(a_low, w.T)))
            else:
                small = tl.dot(a, w_low.T, tl.dot(a_low, w.T, small))
                acc = tl.dot(a, w.T, acc)
    if TERMS == 2 and not PROMOTE:
        acc += small
    return acc


@triton.jit(
    do_not_specialize=[
        "batch",
        "x_stride",
        "h_stride",
        "inputs",
        "width",
        "columns",
        "state_depth",
        "settled",
        "late",
        "early_pieces",
        "mid_pieces",
        "policy",
    ]
)
def layer(
    X,
    H,
    W,
    Bias,
    RowScale,
    Carried,
    Out,
    OutCell,
    batch,
    x_stride,
    h_stride,
    inputs,
    width,
    columns,
    state_depth,
    settled,
    late,
    Early,
    early_pieces,
    Mid,
    mid_pieces,
    policy,
    KIND: tl.constexpr,
    TERMS: tl.constexpr,
    ALIGN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    HOPPER: tl.constexpr,
    TMA: tl.constexpr,
    PANEL: tl.constexpr,
    PROMOTE: tl.constexpr,
    SWAP: tl.constexpr,
):
    row, col = tl.program_id(0) * BM, tl.program_id(1) * BN
    width *= ALIGN
    GATED: tl.constexpr = KIND == "lstm_cell" or KIND == "gru_cell"
    UNITS: tl.constexpr = BN // 4 if GATED else BN
    FAST: tl.constexpr = Out.dtype.element_ty == tl.bfloat16
    rows, cols = row + tl.arange(0, BM), col + tl.arange(0, BN)
    units = tl.program_id(1) * UNITS + tl.arange(0, UNITS)
    at = rows[:, None] * width + units[None, :]
    live = (rows[:, None] < batch) & (units[None, :] < width)
    bias = tl.load(Bias + cols, cols < columns, 0.0)

    acc = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    if HOPPER:
        _prefetch(Early, early_pieces, policy)
    if H is not None:
        if HOPPER:
            if settled == 0:
                gdc_wait()
        acc = _product(
            acc, H, W, row, col, 0, batch, h_stride * 8, width, columns, BM, BN, BK, TERMS, TMA, PANEL, PROMOTE, SWAP
        )
    if HOPPER:
        _prefetch(Mid, mid_pieces, policy)
        gdc_wait()
        if late == 0:
            gdc_launch_dependents()
    if GATED:
        carried = tl.load(Carried + at, live, 0.0)
    if RowScale is not None:
        scale = tl.load(RowScale + rows, rows < batch, 0.0)
    acc = _product(
        acc,
        X,
        W,
        row,
        col,
        state_depth,
        batch,
        x_stride * 8,
        inputs * 8,
        columns,
        BM,
        BN,
        BK,
        TERMS,
        TMA,
        PANEL,
        PROMOTE,
        SWAP,
    )
    if HOPPER:
        gdc_launch_dependents()
    if SWAP:
        acc = acc.T
    if RowScale is not None:
        acc *= scale[:, None]
    acc += bias[None, :]

    if GATED:
        gates = tl.reshape(acc, (BM, UNITS // RUN, 2, 2, RUN)).permute(0, 1, 4, 2, 3).reshape(BM, UNITS, 2, 2)
        even, odd = tl.split(gates)
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        if KIND == "lstm_cell":
            cell = _sigmoid(second, FAST) * carried.to(tl.float32) + _sigmoid(first, FAST) * _tanh(third, FAST)
            tl.store(OutCell + at, cell, live)
            out = _sigmoid(fourth, FAST) * _tanh(cell, FAST)
        else:
            candidate = _tanh(third + _sigmoid(first, FAST) * fourth, FAST)
            out = candidate + _sigmoid(second, FAST) * (carried.to(tl.float32) - candidate)
    elif KIND == "rnn_tanh_cell":
        out = _tanh(acc, FAST)
    elif KIND == "rnn_relu_cell":
        out = tl.where(acc < 0, 0.0, acc)
    else:
        out = acc
    tl.store(Out + at, out, live)


@triton.jit
def _joined(X, H, Scale, ks, inputs, width, state_depth, depth):
    values = tl.load(X + (ks - state_depth), (ks >= state_depth) & (ks - state_depth < inputs), 0.0)
    if H is not None:
        values = tl.where(ks < width, tl.load(H + ks, ks < width, 0.0), values)
    if Scale is not None:
        values *= tl.load(Scale + ks, ks < depth, 0.0)
    return values


@triton.jit(do_not_specialize=["x_stride", "h_stride", "inputs", "width"], do_not_specialize_on_alignment=["X", "H"])
def stage(
    X,
    H,
    Scale,
    Staged,
    RowScale,
    x_stride,
    h_stride,
    inputs,
    width,
    state_depth,
    depth,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
):
    if HOPPER:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64)
    X += row * x_stride
    if H is not None:
        H += row * h_stride
    Staged += row * TERMS * depth
    if Scale is not None:
        sizes = tl.zeros((BLOCK,), tl.float32)
        for k in range(0, depth, BLOCK):
            values = _joined(X, H, Scale, k + tl.arange(0, BLOCK), inputs, width, state_depth, depth)
            sizes = tl.maximum(sizes, tl.abs(values))
        # The exponent's bits alone: a power of two, by which scaling is exact.
        size = (tl.maximum(tl.max(sizes), 2.0**-90).to(tl.int32, bitcast=True) & 0x7F800000).to(
            tl.float32, bitcast=True
        )
        tl.store(RowScale + row, size / (HEADROOM * HEADROOM))
    for k in range(0, depth, BLOCK):
        ks = k + tl.arange(0, BLOCK)
        values = _joined(X, H, Scale, ks, inputs, width, state_depth, depth)
        if Scale is not None:
            # An infinite input keeps its sign here, and the row's infinite scale restores it.
            values = tl.where(
                tl.abs(values) == float("inf"), tl.where(values < 0, -1.0, 1.0), values * (HEADROOM / size)
            )
        high = values.to(Staged.dtype.element_ty)
        tl.store(Staged + ks, high, ks < depth)
        if TERMS == 2:
            tl.store(Staged + depth + ks, values - high.to(tl.float32), ks < depth)
