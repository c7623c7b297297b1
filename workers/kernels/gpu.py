"""Cells and linear layers on a GPU: packs the weights, picks a tile and launches the Triton kernels."""

from math import ceil

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stepline.workers.kernels import eviction, product, split
from stepline.workers.kernels.cache import packed_copy
from stepline.workers.kernels.layer import GATES, Kind, Weights, fits
from stepline.workers.kernels.overlap import Overlap
from stepline.workers.kernels.packing import COLUMN_MULTIPLE, Packed, pack, product_columns, product_depth
from stepline.workers.kernels.tiles import Card, beats_plain, choose_tile

# The eviction hint takes a second compilation. Smaller layers, and batches that wait on arithmetic, gain nothing.
_HINT_MIN_BYTES, _HINT_MAX_BATCH = 2**21, 256


class GpuLayers:
    def __init__(self, card: Card, overlap: Overlap | None, tf32: bool, neighbours: int) -> None:
        self._card, self._overlap, self._tf32, self._neighbours = card, overlap, tf32, neighbours
        self._weight_bytes: dict[int, int] = {}

    def run(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None:
        """The layer's outputs, or None where the plain operation is the better one."""
        packed = self._pack(kind, x, weights) if fits(kind, x, state, weights) else None
        if packed is None:
            return None
        self._weight_bytes[packed.matrix.data_ptr()] = packed.matrix.nbytes
        # Asked before the outputs exist, since any new tensor counts as a sign of unseen work.
        settled = bool(state and self._overlap and self._overlap.is_settled(state))
        outputs = tuple(x.new_empty(len(x), len(weights.w_ih) // GATES[kind]) for _ in range(max(1, len(state))))
        self._launch(kind, x, state, packed, outputs, settled=settled)
        return outputs

    def run_steps(
        self, kind: Kind, xs: Tensor, state: tuple[Tensor, ...], weights: Weights
    ) -> tuple[Tensor, ...] | None:
        """As `run`, for a cell's steps laid end to end in `xs` and in the outputs.

        The input's share of all steps is one large product. That leaves each step half the weights, in the cache.
        """
        n = len(state[0])
        packed = self._pack(kind, xs, weights) if fits(kind, xs[:n], state, weights) else None
        if packed is None:
            return None
        of_state, of_input = packed.halves()
        shares = xs.new_empty(len(xs), len(packed.matrix))
        self._launch("linear", xs, (), of_input, (shares,))
        outputs = tuple(xs.new_empty(len(xs), part.shape[1]) for part in state)
        for share, *new in zip(shares.split(n), *(output.split(n) for output in outputs), strict=True):
            self._launch(kind, state[0], state, of_state, tuple(new), share)
            state = tuple(new)
        return outputs

    def _pack(self, kind: Kind, x: Tensor, weights: Weights) -> Packed | None:
        if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return None
        terms = 2 if x.dtype == torch.float32 and not self._tf32 else 1
        columns, depth = product_columns(kind, len(weights.w_ih) // GATES[kind]), product_depth(weights)
        longest_row = max(x.stride(0), columns + COLUMN_MULTIPLE, terms * depth)
        if len(x) * longest_row >= 2**31:  # The kernels count in 32 bits.
            return None
        if not beats_plain(kind == "linear", len(x), columns, depth, terms):
            return None
        if kind == "linear" and terms == 1 and not _readable_in_place(x):
            return None
        size = (columns + COLUMN_MULTIPLE) * depth * 2 * terms
        return packed_copy(weights, (kind, terms), size, lambda: pack(kind, weights, terms))

    def _launch(
        self,
        kind: Kind,
        x: Tensor,
        state: tuple[Tensor, ...],
        packed: Packed,
        outputs: tuple[Tensor, ...],
        shares: Tensor | None = None,
        settled: bool = False,
    ) -> None:
        card, overlap, (batch, width) = self._card, self._overlap, outputs[0].shape
        columns, whole = product_columns(kind, width), packed.depth == packed.whole_depth
        in_place = all(map(_readable_in_place, (x, *state)))
        if not all(part.is_contiguous() for part in state):
            state, settled = tuple(part.contiguous() for part in state), False
        h, row_scale = state[0] if packed.state_depth else None, None
        if not in_place:
            (x, row_scale), h, settled = self._join(x, h, packed, width), None, False

        # Whole layers take turns in the cache. The neighbours' weights are unknown, so they count as equal to ours.
        in_use = sum(self._weight_bytes.values()) if whole else 2 * packed.terms * columns * packed.depth
        kept = eviction.parts_kept(in_use * (1 + self._neighbours), card.cache_bytes)
        is_head = kind == "linear" and whole
        tile = choose_tile(is_head, batch, columns, packed.depth, packed.terms, card, self._neighbours)
        operands = [
            TensorDescriptor.from_tensor(tensor, [rows, tile.depth]) if card.hopper and tensor is not None else tensor
            for tensor, rows in ((packed.matrix, tile.columns), (x, tile.rows), (h, tile.rows))
        ]
        arguments = (
            *operands, packed.bias, shares, row_scale,
            state[-1] if GATES[kind] > 1 else None, outputs[0], outputs[1] if kind == "lstm_cell" else None,
            batch, width, x.shape[1], x.stride(0), packed.state_depth, packed.depth, packed.whole_depth,
            len(packed.matrix), int(settled), kept,
            kind, packed.terms, 1 if width % 8 else 8, tile.rows, tile.columns, tile.depth,
            card.hopper, overlap is not None,
        )  # fmt: skip
        grid = ceil(batch / tile.rows), ceil(columns / tile.columns)
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": overlap is not None}
        hinted = None
        worth_a_hint = packed.matrix.nbytes >= _HINT_MIN_BYTES and batch <= _HINT_MAX_BATCH
        if overlap and worth_a_hint and kept < eviction.PARTS.value:
            hinted = eviction.with_weight_policy(product.layer.warmup(*arguments, grid=grid, **options).asm["ptx"])
        product.layer[grid](*arguments, **options, **({"ir_override": hinted} if hinted else {}))
        if overlap:
            overlap.note_launch(outputs)

    def _join(self, x: Tensor, h: Tensor | None, packed: Packed, width: int) -> tuple[Tensor, Tensor | None]:
        x = x if x.stride(1) == 1 else x.contiguous()
        joined = packed.matrix.new_empty(len(x), packed.terms * packed.depth)
        row_scale = None if packed.input_scale is None else x.new_empty(len(x))
        overlaps = self._overlap is not None
        split.join_and_split[len(x),](
            x, h, packed.input_scale, joined, row_scale,
            x.shape[1], width, x.stride(0), packed.state_depth, packed.depth, packed.terms, overlaps,
            num_warps=8, launch_pdl=overlaps,
        )  # fmt: skip
        return joined, row_scale


def _readable_in_place(rows: Tensor) -> bool:
    """Whether these are 16-bit rows that start and end on 16-byte boundaries."""
    width, (stride, step) = rows.shape[1], rows.stride()
    aligned = rows.data_ptr() % 16 == stride % 8 == width % 8 == 0
    return rows.element_size() == 2 and step == 1 and stride >= width and aligned
