"""The layout in which the GPU kernel reads a layer's weights.

The two matrices become one, with a row per output column of the product and the state's inputs first. Zeros pad both
sides, so any width is read in whole, aligned tiles. Outputs go in runs of 8 units per gate: the tensor cores then
leave all four gates of a unit in one thread.

float32 weights are stored as two float16 terms, high then low, which hold 22 bits between them. Each input's weights
are first scaled by a power of two to fill float16's narrow range; `split.py` applies that scale to the input instead.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepline.workers.kernels.layer import GATES, Kind, Weights

RUN = 8
FULL_SCALE = 2.0**14
# Every tile divides these.
COLUMN_MULTIPLE, DEPTH_MULTIPLE = 256, 128


@dataclass(frozen=True)
class Packed:
    matrix: Tensor  # [padded columns, terms * depth]
    bias: Tensor  # float32 [padded columns]
    input_scale: Tensor | None  # float32 [depth], for float32 weights
    terms: int
    state_depth: int
    depth: int

    @property
    def whole_depth(self) -> int:
        """From one term to the next. It exceeds `depth` in a half."""
        return self.matrix.stride(0) // self.terms

    def halves(self) -> "tuple[Packed, Packed]":
        """The state's share and the input's, each as a layer that has only an input."""

        def half(start: int, depth: int) -> Packed:
            scale = None if self.input_scale is None else self.input_scale[start:]
            return replace(self, matrix=self.matrix[:, start:], input_scale=scale, state_depth=0, depth=depth)

        return half(0, self.state_depth), half(self.state_depth, self.depth - self.state_depth)


def product_columns(kind: Kind, width: int) -> int:
    return width if GATES[kind] == 1 else 4 * (width + -width % RUN)


def product_depth(weights: Weights) -> int:
    return sum(w.shape[1] + -w.shape[1] % DEPTH_MULTIPLE for w in weights[:2] if w is not None)


def pack(kind: Kind, weights: Weights, terms: int) -> Packed | None:
    """None if a weight is not finite: it has no scale, and the padding would turn it into NaN."""
    halves = [(weights.w_hh, weights.b_hh, True), (weights.w_ih, weights.b_ih, False)]
    blocks = [_arrange(kind, w, of_state) for w, _, of_state in halves if w is not None]
    state_depth = sum(block.shape[1] for block in blocks[:-1])
    matrix = torch.cat(blocks, 1)
    del blocks
    columns, depth = matrix.shape
    bias = matrix.new_zeros(columns, dtype=torch.float32)
    for _, b, of_state in halves:
        if b is not None:
            bias += _arrange(kind, b[:, None], of_state)[:, 0]

    largest, scale = torch.linalg.vector_norm(matrix, torch.inf, dim=0), None
    if matrix.dtype == torch.float32:
        scale = largest.log2().ceil().clamp(-126, 127).exp2()
        matrix.div_(scale).mul_(FULL_SCALE)
        scale *= largest > 0  # An input that no weight reads must not set its row's scale.
        high = matrix.half()
        matrix = high if terms == 1 else torch.cat([high, matrix.sub_(high).half()], 1)
    # Reading this on the host also waits for the copy, so any stream may use it from now on.
    return Packed(matrix, bias, scale, terms, state_depth, depth) if largest.isfinite().all() else None


def _arrange(kind: Kind, rows: Tensor, of_state: bool) -> Tensor:
    """[gates * width, inputs], gate by gate -> padded, and by run of units."""
    if GATES[kind] > 1:
        gates = rows.unflatten(0, (GATES[kind], -1))
        if kind == "gru_cell":
            # The reset gate scales only the state's share of the candidate, so the two shares get a column each.
            reset, update, candidate = gates
            shares = [candidate, torch.zeros_like(candidate)]
            gates = torch.stack([reset, update, *(shares[::-1] if of_state else shares)])
        runs = pad(gates, (0, 0, 0, -gates.shape[1] % RUN)).unflatten(1, (-1, RUN))
        rows = runs.transpose(0, 1).flatten(0, 2)
    return pad(rows, (0, -rows.shape[1] % DEPTH_MULTIPLE, 0, -len(rows) % COLUMN_MULTIPLE)).contiguous()
