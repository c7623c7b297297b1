"""The layout in which the GPU kernel reads a layer's weights.

The two matrices become one, with a row for each column of the product, and the state's inputs first. Zeros pad both
sides, so any width is read in whole, aligned tiles. Outputs go in runs of 8 units for each gate, because the tensor
cores then leave all four gates of a unit in one thread. float32 weights are stored as float16 terms: see `split.py`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepline.workers.compile.kernels.layer import GATES, Kind, Weights
from stepline.workers.compile.kernels.split import Scaling, split_weights

RUN = 8
# Every tile divides these.
COLUMN_MULTIPLE, DEPTH_MULTIPLE = 256, 128


class Original(NamedTuple):
    """One of the layer's own float32 matrices, from which the kernel computes the outputs that a split would spoil."""

    weight: Tensor
    rows: Tensor
    """int32 `[padded columns]`: the row of `weight` that each column of the product uses, or -1 for none."""


@dataclass(frozen=True)
class Packed:
    """A layer's weights, as the kernel reads them."""

    matrix: Tensor  # [padded columns, terms * depth]
    bias: Tensor  # float32 [padded columns]
    terms: int
    state_depth: int
    depth: int
    # Only float32 weights have these.
    scaling: Scaling | None = None
    original_ih: Original | None = None
    original_hh: Original | None = None

    @property
    def whole_depth(self) -> int:
        """The distance from one term to the next in `matrix`. In one of the `halves` it exceeds `depth`."""
        return self.matrix.stride(0) // self.terms

    def halves(self) -> "tuple[Packed, Packed]":
        """The state's part of the product and the input's, each as a layer that has only an input."""

        def half(start: int, depth: int, original: Original | None) -> Packed:
            scaling = self.scaling and self.scaling.from_input(start)
            return Packed(self.matrix[:, start:], self.bias, self.terms, 0, depth, scaling, original)

        input_depth = self.depth - self.state_depth
        return half(0, self.state_depth, self.original_hh), half(self.state_depth, input_depth, self.original_ih)


def product_columns(kind: Kind, width: int) -> int:
    return width if GATES[kind] == 1 else 4 * (width + -width % RUN)


def product_depth(weights: Weights) -> int:
    return sum(w.shape[1] + -w.shape[1] % DEPTH_MULTIPLE for w in weights[:2] if w is not None)


def pack(kind: Kind, weights: Weights, terms: int) -> Packed | None:
    """The packed weights. None if they cannot be split, or if one is not finite: the padding would make it a NaN."""
    halves = [(weights.w_hh, weights.b_hh, True), (weights.w_ih, weights.b_ih, False)]
    blocks = [_arrange(kind, w, of_state) for w, _, of_state in halves if w is not None]
    depths = [block.shape[1] for block in blocks]
    matrix = torch.cat(blocks, 1)
    del blocks
    bias = matrix.new_zeros(len(matrix), dtype=torch.float32)
    for _, b, of_state in halves:
        if b is not None:
            bias += _arrange(kind, b[:, None], of_state)[:, 0]

    packed = Packed(matrix, bias, terms, sum(depths[:-1]), sum(depths))
    if matrix.dtype == torch.float32:
        split = split_weights(matrix, terms, depths if kind == "gru_cell" else [packed.depth])
        if split is None:
            return None
        hh, ih = (None if w is None else _original(kind, w, of_state) for w, _, of_state in halves)
        packed = replace(packed, matrix=split[0], scaling=split[1], original_ih=ih, original_hh=hh)
    # Reading this on the host also waits for all the work above, so any stream may use the result from now on.
    return packed if torch.linalg.vector_norm(matrix, torch.inf).isfinite() else None


def _original(kind: Kind, weight: Tensor, of_state: bool) -> Original:
    numbers = torch.arange(1, len(weight) + 1, dtype=torch.int32, device="cpu")
    rows = _arrange(kind, numbers[:, None], of_state)[:, 0] - 1
    return Original(weight.detach().contiguous(), rows.to(weight.device))


def _arrange(kind: Kind, rows: Tensor, of_state: bool) -> Tensor:
    """Reorder `[gates * width, inputs]` from one gate after another to one run of units after another, and pad it."""
    if GATES[kind] > 1:
        gates = rows.unflatten(0, (GATES[kind], -1))
        if kind == "gru_cell":
            # The reset gate scales only the state's part of the candidate, so the two parts get a column each.
            reset, update, candidate = gates
            parts = [candidate, torch.zeros_like(candidate)]
            gates = torch.stack([reset, update, *(parts[::-1] if of_state else parts)])
        runs = pad(gates, (0, 0, 0, -gates.shape[1] % RUN)).unflatten(1, (-1, RUN))
        rows = runs.transpose(0, 1).flatten(0, 2)
    return pad(rows, (0, -rows.shape[1] % DEPTH_MULTIPLE, 0, -len(rows) % COLUMN_MULTIPLE)).contiguous()
