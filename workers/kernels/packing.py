"""The layout in which the GPU kernel reads a layer's weights.

The two matrices become one, of `columns` outputs by `depth` inputs, the state's inputs first. Both sides are padded
with zeros, so that any width is read in aligned tiles. Outputs go in runs of 8 units per gate: tensor cores then leave
all four gates of a unit in one thread. The matrix is stored in panels of `PANEL` inputs, so a tile is one stretch of
memory.

float32 weights are stored as two float16 terms, high then low, after each input is scaled to fill float16's range.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepline.workers.kernels.layer import GATES, Kind, Weights

PANEL = 128
RUN = 8
HEADROOM = 2.0**14


@dataclass(frozen=True)
class Packed:
    matrix: Tensor  # [terms * depth / PANEL * columns, PANEL]
    bias: Tensor  # float32 [columns]
    input_scale: Tensor | None  # float32 [depth], for float32 weights
    terms: int
    columns: int
    state_depth: int
    depth: int


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def packed_bytes(kind: Kind, weights: Weights) -> int:
    columns = weights.w_ih.shape[0] // GATES[kind] * (4 if GATES[kind] > 1 else 1)
    depth = sum(round_up(w.shape[1], PANEL) for w in weights[:2] if w is not None)
    return round_up(columns, 4 * RUN) * depth * weights.w_ih.element_size()


def pack(kind: Kind, weights: Weights, tf32: bool) -> Packed | None:
    """None if a weight is not finite: it has no scale, and padding would turn it into NaN."""
    halves = [(weights.w_hh, weights.b_hh, True), (weights.w_ih, weights.b_ih, False)]
    blocks = [pad(_by_unit(kind, w, of_state), (0, -w.shape[1] % PANEL)) for w, _, of_state in halves if w is not None]
    matrix = torch.cat(blocks, 1)
    columns, depth = matrix.shape
    state_depth = depth - blocks[-1].shape[1]
    del blocks
    bias = matrix.new_zeros(columns, dtype=torch.float32)
    for _, b, of_state in halves:
        if b is not None:
            bias += _by_unit(kind, b[:, None], of_state)[:, 0]

    largest = torch.linalg.vector_norm(matrix, torch.inf, dim=0)
    terms, scale = [matrix], None
    if matrix.dtype == torch.float32:
        scale = largest.log2().ceil().clamp(-126, 127).exp2()
        matrix.div_(scale).mul_(HEADROOM)
        scale *= largest > 0  # An input that no weight reads must not set its row's scale.
        high = matrix.half()
        terms = [high] if tf32 else [high, matrix.sub_(high).half()]
    panels = torch.cat([term.view(columns, -1, PANEL).transpose(0, 1) for term in terms]).reshape(-1, PANEL)
    # Reading this on the host also waits for the copy, which any stream may use from now on.
    if not largest.isfinite().all():
        return None
    return Packed(panels.contiguous(), bias, scale, len(terms), columns, state_depth, depth)


def _by_unit(kind: Kind, rows: Tensor, of_state: bool) -> Tensor:
    """[gates * width, k] by gate -> [columns, k] by run of units, then gate."""
    if GATES[kind] == 1:
        return pad(rows, (0, 0, 0, -len(rows) % (4 * RUN)))
    gates = rows.unflatten(0, (GATES[kind], -1))
    if kind == "gru_cell":
        # The reset gate scales only the state's share of the candidate, so the two shares stay apart.
        reset, update, candidate = gates
        shares = [candidate, torch.zeros_like(candidate)]
        gates = torch.stack([reset, update, *(shares[::-1] if of_state else shares)])
    gates = pad(gates, (0, 0, 0, -gates.shape[1] % RUN))
    return gates.unflatten(1, (-1, RUN)).transpose(0, 1).flatten(0, 2)
