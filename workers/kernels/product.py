"""The Triton kernel for a whole layer: one product over `[h, x]`, then the gates.

Sizes are run-time values, so one compilation serves every batch and width that use its tile.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stepline.workers.kernels import packing
from stepline.workers.kernels.eviction import declare_weight_policy

RUN = tl.constexpr(packing.RUN)
DEPTH_MULTIPLE = tl.constexpr(packing.DEPTH_MULTIPLE)


# fmt: off
@triton.jit(
    do_not_specialize=["batch", "width", "inputs", "x_stride", "state_depth", "depth", "w_depth", "settled", "kept"]
)
def layer(
    W: tl.tensor, X: tl.tensor, H: tl.tensor, Bias: tl.tensor, Shares: tl.tensor, RowScale: tl.tensor,
    Carried: tl.tensor, Out: tl.tensor, OutCell: tl.tensor,
    batch: tl.int32, width: tl.int32, inputs: tl.int32, x_stride: tl.int32, state_depth: tl.int32, depth: tl.int32,
    w_depth: tl.int32, shares_stride: tl.int32, settled: tl.int32, kept: tl.int32,
    KIND: tl.constexpr, TERMS: tl.constexpr, WIDTH_MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    # fmt: on
    """`W`, `X` and `H` are descriptors with `TMA`, else pointers. `H` is None where `X` holds all the inputs.

    `Carried` is an LSTM's c or a GRU's h. `Shares`, if given, is the rest of the product, with the bias in it.

    With `OVERLAP` this starts while the previous kernel still runs, and may read only weights, and the state if that is
    `settled`, until it has waited.
    """
    GATED: tl.constexpr = Carried is not None
    UNITS: tl.constexpr = COLUMNS // 4 if GATED else COLUMNS
    # The tensor cores' fast instruction needs 64 rows, which a thin batch gets from the weights.
    TRANSPOSED: tl.constexpr = ROWS < 64
    # These change no value. They tell the compiler what is aligned.
    width = width // WIDTH_MULTIPLE * WIDTH_MULTIPLE
    inputs, x_stride = inputs // 8 * 8, x_stride // 8 * 8
    state_depth, depth = state_depth // DEPTH_MULTIPLE * DEPTH_MULTIPLE, depth // DEPTH_MULTIPLE * DEPTH_MULTIPLE
    w_depth = w_depth // DEPTH_MULTIPLE * DEPTH_MULTIPLE

    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    rows, units = row + tl.arange(0, ROWS), tl.program_id(1) * UNITS + tl.arange(0, UNITS)
    at, live = rows[:, None] * width + units[None, :], (rows[:, None] < batch) & (units[None, :] < width)
    columns = column + tl.arange(0, COLUMNS)
    if Shares is None:
        bias = tl.load(Bias + columns)
    if OVERLAP:
        declare_weight_policy(kept)
        if settled == 0:
            gdc_wait()
        if H is None:
            gdc_launch_dependents()
    if Shares is not None:
        shares = tl.load(Shares + rows[:, None] * shares_stride + columns[None, :], rows[:, None] < batch, 0.0)
    if GATED:
        carried = tl.load(Carried + at, live, 0.0)
    if RowScale is not None:
        row_scale = tl.load(RowScale + rows, rows < batch, 0.0)

    total = tl.zeros((COLUMNS, ROWS) if TRANSPOSED else (ROWS, COLUMNS), tl.float32)
    for k in range(0, depth, DEPTH):
        w = _load(W, column, k, None, None, TERMS * w_depth, COLUMNS, DEPTH, TMA)
        source, start, end, stride = X, k, inputs, x_stride
        if H is not None:
            start = _wait_at_zero(k - state_depth) if OVERLAP else k - state_depth
            if k < state_depth:
                source, start, end, stride = H, k, width, width
        a = _load(source, row, start, batch, end, stride, ROWS, DEPTH, TMA)
        if TERMS == 1:
            total = _dot(a, w, total, TRANSPOSED)
        else:
            w_low = _load(W, column, w_depth + k, None, None, TERMS * w_depth, COLUMNS, DEPTH, TMA)
            a_low = _load(X, row, depth + k, batch, inputs, x_stride, ROWS, DEPTH, TMA)
            # Tensor cores round towards zero as they add. Summing tiles outside them keeps the error from growing.
            total += _dot(a, w, _dot(a, w_low, _dot(a_low, w, None, TRANSPOSED), TRANSPOSED), TRANSPOSED)
    if OVERLAP:
        gdc_wait()  # The outputs' memory may have been the previous kernel's input.

    if TRANSPOSED:
        total = total.T
    if RowScale is not None:
        total *= row_scale[:, None]
    total += bias[None, :] if Shares is None else shares
    ROUGH: tl.constexpr = Out.dtype.element_ty == tl.bfloat16
    if GATED:
        gates = tl.reshape(total, (ROWS, UNITS // RUN, 2, 2, RUN)).permute(0, 1, 4, 2, 3).reshape(ROWS, UNITS, 2, 2)
        even, odd = tl.split(gates)
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
    if KIND == "lstm_cell":
        cell = _sigmoid(second, ROUGH) * carried.to(tl.float32) + _sigmoid(first, ROUGH) * _tanh(third, ROUGH)
        tl.store(OutCell + at, cell, live)
        total = _sigmoid(fourth, ROUGH) * _tanh(cell, ROUGH)
    elif KIND == "gru_cell":
        # An infinite x meets zero weights in the state's share. A real NaN is in the other gates too.
        fourth = tl.where(fourth == fourth, fourth, 0.0)
        candidate = _tanh(third + _sigmoid(first, ROUGH) * fourth, ROUGH)
        total = candidate + _sigmoid(second, ROUGH) * (carried.to(tl.float32) - candidate)
    elif KIND == "rnn_tanh_cell":
        total = _tanh(total, ROUGH)
    elif KIND == "rnn_relu_cell":
        total = tl.where(total < 0, 0.0, total)  # `maximum` would hide a NaN.
    tl.store(Out + at, total, live)


# fmt: off
@triton.jit
def _load(
    source: tl.tensor, row: tl.tensor, k: tl.tensor, row_end: tl.tensor, k_end: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """A tile, with zeros past the ends. A descriptor knows its own ends and stride."""
    if TMA:
        tile = source.load([row, k])
    else:
        rows, ks = row + tl.arange(0, ROWS)[:, None], k + tl.arange(0, DEPTH)[None, :]
        at = source + rows * stride + ks
        tile = tl.load(at) if row_end is None else tl.load(at, (rows < row_end) & (ks < k_end), 0.0)
    return tile


@triton.jit
def _dot(a: tl.tensor, w: tl.tensor, total: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.dot(w, a.T, total) if TRANSPOSED else tl.dot(a, w.T, total)


@triton.jit
def _wait_at_zero(k: tl.tensor) -> tl.tensor:
    """Return `k`. If it is zero, first wait for the previous kernel, then let the next one start.

    Triton issues loads several iterations ahead, but only in loops without side effects. So this claims to be pure,
    and the loads of x take their position from it, which keeps them behind the wait.
    """
    asm: tl.constexpr = """{
        .reg .pred zero;
        setp.eq.s32 zero, $1, 0;
        @zero griddepcontrol.wait;
        @zero griddepcontrol.launch_dependents;
        mov.b32 $0, $1;
    }"""
    return tl.inline_asm_elementwise(asm, "=r,r", [k], tl.int32, is_pure=True, pack=1) // 8 * 8


@triton.jit
def _tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:  # One instruction, right to 11 bits: more than bfloat16 keeps.
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:  # Near zero the closed form cancels, so the series takes over.
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        y = tl.where(square < 1 / 16, series, 2 * tl.sigmoid(2 * x) - 1)
    return y


@triton.jit
def _sigmoid(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    return 0.5 * _tanh(0.5 * x, ROUGH) + 0.5 if ROUGH else tl.sigmoid(x)
