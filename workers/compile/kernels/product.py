"""The Triton kernel for a whole layer: one product over `[h, x]`, and then the gates.

Sizes are run-time values, so one compilation serves every batch and width that use its tile.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stepline.workers.compile.kernels import packing
from stepline.workers.compile.kernels.eviction import declare_weight_policy

RUN = tl.constexpr(packing.RUN)
DEPTH_MULTIPLE = tl.constexpr(packing.DEPTH_MULTIPLE)
# The block in which outputs are computed again in plain float32.
PLAIN_ROWS, PLAIN_COLUMNS, PLAIN_DEPTH = tl.constexpr(16), tl.constexpr(64), tl.constexpr(16)


# fmt: off
@triton.jit(
    do_not_specialize=[
        "batch", "width", "inputs", "x_stride", "state_depth", "depth", "w_depth", "settled", "kept",
        "plain_inputs", "plain_x_stride",
    ],
    do_not_specialize_on_alignment=["PlainX", "PlainWx", "PlainH", "PlainWh"],
)
def layer(
    W: tl.tensor, X: tl.tensor, H: tl.tensor, Bias: tl.tensor, InputPart: tl.tensor,
    Carried: tl.tensor, Out: tl.tensor, OutCell: tl.tensor,
    batch: tl.int32, width: tl.int32, inputs: tl.int32, x_stride: tl.int32, state_depth: tl.int32, depth: tl.int32,
    w_depth: tl.int32, part_stride: tl.int32, settled: tl.int32, kept: tl.int32,
    KIND: tl.constexpr, TERMS: tl.constexpr, WIDTH_MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, OVERLAP: tl.constexpr,
    OutputScales: tl.tensor = None, RowScales: tl.tensor = None, Thresholds: tl.tensor = None,
    PlainX: tl.tensor = None, plain_inputs: int | None = None, plain_x_stride: int | None = None,
    PlainWx: tl.tensor = None, WxRows: tl.tensor = None,
    PlainH: tl.tensor = None, PlainWh: tl.tensor = None, WhRows: tl.tensor = None,
    Residual: tl.tensor = None, Sum: tl.tensor = None,
) -> None:
    # fmt: on
    """Compute one tile of a layer's outputs.

    `W`, `X` and `H` are descriptors with `TMA`, and otherwise pointers. `H` is None where `X` holds all the inputs.
    `Carried` is an LSTM's c or a GRU's h. `InputPart`, if given, is the rest of the product, with the bias in it.
    `Sum`, if given, gets the output plus `Residual`.

    The arguments from `OutputScales` to `WhRows` are for float32, and `split.py` explains them. The plain ones are the
    layer's own inputs and weights, which are read only where an output is under its row's threshold.

    With `OVERLAP` this starts while the previous kernel still runs. Until it has waited for that kernel it may read
    only the weights, and the state if that is `settled`.
    """
    GATED: tl.constexpr = Carried is not None
    SPLIT: tl.constexpr = RowScales is not None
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
    if InputPart is None:
        bias = tl.load(Bias + columns)
    if SPLIT:
        output_scales = tl.load(OutputScales + columns)
    if OVERLAP:
        declare_weight_policy(kept)
        if settled == 0:
            gdc_wait()
        if H is None:
            gdc_launch_dependents()
    if InputPart is not None:
        bias = _load_bias(Bias, InputPart, rows, rows < batch, columns, part_stride)
    carried = tl.load(Carried + at, live, 0.0) if GATED else None
    if SPLIT:
        row_scales = tl.load(RowScales + rows, rows < batch, 0.0)
        thresholds = tl.load(Thresholds + rows, rows < batch, 0.0)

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

    if Sum is not None:
        residual = tl.load(Residual + at, live)
    if TRANSPOSED:
        total = total.T
    if SPLIT:
        output_scales = output_scales.to(tl.float32)
        total = total * output_scales * row_scales[:, None]
        inexact, any_inexact = tl.zeros((ROWS,), tl.int1), _any(thresholds > 0)
        if any_inexact:  # So far this only means that a row may be.
            limits = thresholds[:, None] * output_scales * row_scales[:, None]
            # A row with an infinity has NaN products here, which must not count as large.
            large = (tl.abs(total) > limits) | (tl.abs(total + bias) > limits) | (limits == 0)
            inexact = _any(~large, 1)
            any_inexact = _any(inexact)
    output = _store_outputs(total + bias, carried, Out, OutCell, at, live, KIND)
    if Sum is not None:
        tl.store(Sum + at, output + residual.to(tl.float32), live)

    # This comes last, and in small blocks, so that it takes no registers from the code above.
    if SPLIT and any_inexact:
        tl.debug_barrier()  # Other threads have just written the outputs that are replaced here.
        for first_row in range(row, row + ROWS, PLAIN_ROWS):
            block_rows = first_row + tl.arange(0, PLAIN_ROWS)
            chosen = _any((block_rows[:, None] == rows[None, :]) & inexact[None, :], 1)
            if _any(chosen):
                _store_plain_outputs(
                    PlainX, PlainWx, WxRows, PlainH, PlainWh, WhRows, Bias, InputPart, Carried, Out, OutCell,
                    block_rows, chosen, column, width, plain_inputs, plain_x_stride, part_stride, KIND, COLUMNS,
                )  # fmt: skip


# fmt: off
@triton.jit
def _store_plain_outputs(
    X: tl.tensor, Wx: tl.tensor, WxRows: tl.tensor, H: tl.tensor, Wh: tl.tensor, WhRows: tl.tensor,
    Bias: tl.tensor, InputPart: tl.tensor, Carried: tl.tensor, Out: tl.tensor, OutCell: tl.tensor,
    rows: tl.tensor, chosen: tl.tensor, column: tl.tensor,
    width: tl.tensor, inputs: tl.tensor, x_stride: tl.tensor, part_stride: tl.tensor,
    KIND: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    # fmt: on
    """Compute a tile's outputs for the `chosen` of `rows` in plain float32, from the layer's own inputs and weights."""
    BLOCK: tl.constexpr = min(COLUMNS, PLAIN_COLUMNS)
    PER_UNIT: tl.constexpr = 1 if Carried is None else 4
    for first in range(column, column + COLUMNS, BLOCK):
        columns, units = first + tl.arange(0, BLOCK), first // PER_UNIT + tl.arange(0, BLOCK // PER_UNIT)
        total = tl.zeros((PLAIN_ROWS, BLOCK), tl.float32)
        total = _add_plain_product(total, X + rows * x_stride, chosen, Wx, tl.load(WxRows + columns), inputs)
        if H is not None:
            total = _add_plain_product(total, H + rows * width, chosen, Wh, tl.load(WhRows + columns), width)
        total += _load_bias(Bias, InputPart, rows, chosen, columns, part_stride)
        at, live = rows[:, None] * width + units[None, :], chosen[:, None] & (units[None, :] < width)
        carried = None if Carried is None else tl.load(Carried + at, live, 0.0)
        _store_outputs(total, carried, Out, OutCell, at, live, KIND)


@triton.jit
def _add_plain_product(
    total: tl.tensor, Rows: tl.tensor, chosen: tl.tensor, W: tl.tensor, w_rows: tl.tensor, inputs: tl.tensor
) -> tl.tensor:
    """Add the product of the `chosen` of `Rows` and the rows `w_rows` of `W`, where -1 stands for a row of zeros."""
    for k in tl.range(0, inputs, PLAIN_DEPTH, num_stages=3):
        ks = k + tl.arange(0, PLAIN_DEPTH)
        a = tl.load(Rows[:, None] + ks[None, :], chosen[:, None] & (ks[None, :] < inputs), 0.0)
        w = tl.load(W + w_rows[None, :] * inputs + ks[:, None], (w_rows[None, :] >= 0) & (ks[:, None] < inputs), 0.0)
        total = tl.dot(a, w, total, input_precision="ieee")
    return total


# fmt: off
@triton.jit
def _store_outputs(
    total: tl.tensor, carried: tl.tensor, Out: tl.tensor, OutCell: tl.tensor, at: tl.tensor, live: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Apply the gates or the activation to a tile of the product, and store and return the result."""
    ROWS: tl.constexpr = at.shape[0]
    UNITS: tl.constexpr = at.shape[1]
    ROUGH: tl.constexpr = Out.dtype.element_ty == tl.bfloat16
    if carried is not None:
        gates = tl.reshape(total, (ROWS, UNITS // RUN, 2, 2, RUN)).permute(0, 1, 4, 2, 3).reshape(ROWS, UNITS, 2, 2)
        even, odd = tl.split(gates)
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
    if KIND == "lstm_cell":
        cell = _sigmoid(second, ROUGH) * carried.to(tl.float32) + _sigmoid(first, ROUGH) * _tanh(third, ROUGH)
        tl.store(OutCell + at, cell, live)
        total = _sigmoid(fourth, ROUGH) * _tanh(cell, ROUGH)
    elif KIND == "gru_cell":
        # An infinite x meets zero weights in the state's part. A real NaN is in the other gates too.
        fourth = tl.where(fourth == fourth, fourth, 0.0)
        candidate = _tanh(third + _sigmoid(first, ROUGH) * fourth, ROUGH)
        total = candidate + _sigmoid(second, ROUGH) * (carried.to(tl.float32) - candidate)
    elif KIND == "rnn_tanh_cell":
        total = _tanh(total, ROUGH)
    elif KIND == "rnn_relu_cell":
        total = tl.where(total < 0, 0.0, total)  # `maximum` would hide a NaN.
    tl.store(Out + at, total, live)
    return total


# fmt: off
@triton.jit
def _load(
    source: tl.tensor, row: tl.tensor, k: tl.tensor, row_end: tl.tensor, k_end: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Load a tile, with zeros past the ends. A descriptor knows its own ends and stride."""
    if TMA:
        tile = source.load([row, k])
    else:
        rows, ks = row + tl.arange(0, ROWS)[:, None], k + tl.arange(0, DEPTH)[None, :]
        at = source + rows * stride + ks
        tile = tl.load(at) if row_end is None else tl.load(at, (rows < row_end) & (ks < k_end), 0.0)
    return tile


@triton.jit
def _load_bias(
    Bias: tl.tensor, InputPart: tl.tensor, rows: tl.tensor, live: tl.tensor, columns: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """Load what is added to the product: the `live` rows of `InputPart` if that is given, or else the bias."""
    if InputPart is None:
        bias = tl.load(Bias + columns)
    else:
        bias = tl.load(InputPart + rows[:, None] * stride + columns[None, :], live[:, None], 0.0)
    return bias


@triton.jit
def _dot(a: tl.tensor, w: tl.tensor, total: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.dot(w, a.T, total) if TRANSPOSED else tl.dot(a, w.T, total)


@triton.jit
def _any(flags: tl.tensor, axis: tl.constexpr = 0) -> tl.tensor:
    return tl.max(flags.to(tl.int32), axis) > 0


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
