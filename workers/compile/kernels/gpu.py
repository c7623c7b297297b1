"""Cells and linear layers on a GPU. This packs the weights, picks a tile and launches the Triton kernels."""

from contextlib import suppress
from math import ceil
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from stepline.workers.compile.kernels import eviction, product, split
from stepline.workers.compile.kernels.layer import GATES, Kind, Weights, fits, packed_copy
from stepline.workers.compile.kernels.overlap import Overlap
from stepline.workers.compile.kernels.packing import COLUMN_MULTIPLE, Packed, pack, product_columns, product_depth
from stepline.workers.compile.kernels.tiles import Card, beats_plain, max_registers, tiles_to_try

# The eviction hint takes a second compilation. Smaller layers, and batches that wait on arithmetic, gain nothing.
_HINT_MIN_BYTES, _HINT_MAX_BATCH = 2**21, 256
# All rows up to this length share one compilation of `join_and_split`.
_SMALLEST_JOIN_BLOCK = 2048


class GpuLayers:
    """Runs cells and linear layers as Triton kernels. Each method returns None to leave a call to torch."""

    def __init__(self, card: Card, overlap: Overlap | None, tf32: bool, neighbours: int) -> None:
        self._card, self._overlap, self._tf32, self._neighbours = card, overlap, tf32, neighbours
        self._weight_bytes: dict[int, int] = {}

    def run(
        self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights, residual: Tensor | None = None
    ) -> tuple[Tensor, ...] | None:
        """The outputs of one call of a layer, and then the first of them plus `residual`, if that is given."""
        if residual is not None and not (x.element_size() == 2 and residual.is_contiguous()):
            return None
        packed = self._pack(kind, x, weights) if fits(kind, x, state, weights) else None
        if packed is None:
            return None
        self._weight_bytes[packed.matrix.data_ptr()] = packed.matrix.nbytes
        count = max(1, len(state)) + (residual is not None)
        outputs = tuple(x.new_empty(len(x), len(weights.w_ih) // GATES[kind]) for _ in range(count))
        return outputs if self._launch(kind, x, state, packed, outputs, residual=residual) else None

    def run_steps(
        self, kind: Kind, xs: Tensor, state: tuple[Tensor, ...], weights: Weights
    ) -> tuple[Tensor, ...] | None:
        """As `run`, for a cell's steps laid end to end in `xs` and in the outputs.

        The input's part of all steps is one large product. Each step then reads only the state's weights, which stay
        in the cache.
        """
        n = len(state[0])
        packed = self._pack(kind, xs, weights) if fits(kind, xs[:n], state, weights) else None
        if packed is None:
            return None
        of_state, of_input = packed.halves()
        input_parts = xs.new_empty(len(xs), len(packed.matrix))
        if not self._launch("linear", xs, (), of_input, (input_parts,)):
            return None
        outputs = tuple(xs.new_empty(len(xs), part.shape[1]) for part in state)
        for input_part, *new in zip(input_parts.split(n), *(output.split(n) for output in outputs), strict=True):
            if not self._launch(kind, state[0], state, of_state, tuple(new), input_part):
                return None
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
        input_part: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> bool:
        """Launch the kernels that fill `outputs`. Returns False if not even the smallest tile fits this card."""
        card, overlap, (batch, width) = self._card, self._overlap, outputs[0].shape
        columns, whole = product_columns(kind, width), packed.depth == packed.whole_depth
        in_place = all(map(_readable_in_place, (x, *state)))
        state = tuple(part.contiguous() for part in state)
        h = state[0] if packed.state_depth else None
        float32_arguments: dict[str, Any] = {}
        if not in_place:
            (x, float32_arguments), h = self._join(x, h, packed, width), None
        settled = h is not None and overlap is not None and overlap.is_settled(state)

        # Whole layers take turns in the cache. The neighbours' weights are unknown, so they count as equal to ours.
        in_use = sum(self._weight_bytes.values()) if whole else 2 * packed.terms * columns * packed.depth
        kept = eviction.parts_kept(in_use * (1 + self._neighbours), card.cache_bytes)
        worth_a_hint = packed.matrix.nbytes >= _HINT_MIN_BYTES and batch <= _HINT_MAX_BATCH
        hint = overlap is not None and worth_a_hint and kept < eviction.PARTS.value
        is_head = kind == "linear" and whole
        for tile in tiles_to_try(is_head, batch, columns, packed.depth, packed.terms, card, self._neighbours):
            operands = [
                TensorDescriptor.from_tensor(t, [rows, tile.depth]) if card.hopper and t is not None else t
                for t, rows in ((packed.matrix, tile.columns), (x, tile.rows), (h, tile.rows))
            ]
            arguments = (
                *operands, packed.bias, input_part,
                state[-1] if GATES[kind] > 1 else None, outputs[0], outputs[1] if kind == "lstm_cell" else None,
                batch, width, x.shape[1], x.stride(0), packed.state_depth, packed.depth, packed.whole_depth,
                len(packed.matrix), int(settled), kept,
                kind, packed.terms, 1 if width % 8 else 8, tile.rows, tile.columns, tile.depth,
                card.hopper, overlap is not None,
            )  # fmt: skip
            grid = ceil(batch / tile.rows), ceil(columns / tile.columns)
            options = float32_arguments | {
                "num_warps": tile.warps, "num_stages": tile.stages,
                "maxnreg": max_registers(tile, packed.terms, card), "launch_pdl": overlap is not None,
            }  # fmt: skip
            if residual is not None:
                options |= {"Residual": residual, "Sum": outputs[-1]}
            if hint:
                ptx = product.layer.warmup(*arguments, grid=grid, **options).asm["ptx"]
                if hinted := eviction.with_weight_policy(ptx):
                    options["ir_override"] = hinted
            # Triton raises this before it launches anything, and keeps the compilation, so asking again is quick.
            with suppress(OutOfResources):
                product.layer[grid](*arguments, **options)
                if overlap:
                    overlap.note_launch(outputs)
                return True
        return False

    def _join(self, x: Tensor, h: Tensor | None, packed: Packed, width: int) -> tuple[Tensor, dict[str, Any]]:
        """Join `[h, x]` into rows that the product can read. For float32, also return the product's extra arguments."""
        x = x if x.stride(1) == 1 else x.contiguous()
        joined = packed.matrix.new_empty(len(x), packed.terms * packed.depth)
        for_split: dict[str, Any] = {}
        for_product: dict[str, Any] = {}
        if scaling := packed.scaling:
            of_rows = {"RowScales": x.new_empty(len(x)), "Thresholds": x.new_empty(len(x))}
            for_split = of_rows | {
                "InputScales": scaling.input_scales, "SmallestWeights": scaling.smallest_weights,
                "weight_underflow": scaling.weight_underflow,
                "TOLERANCE": split.TOLERANCE[packed.terms], "GROUPS": scaling.groups,
            }  # fmt: skip
            for_product = of_rows | {
                "OutputScales": scaling.output_scales,
                "PlainX": x, "PlainH": h, "plain_inputs": x.shape[1], "plain_x_stride": x.stride(0),
            }  # fmt: skip
        if packed.original_ih:
            for_product["PlainWx"], for_product["WxRows"] = packed.original_ih
        if packed.original_hh:
            for_product["PlainWh"], for_product["WhRows"] = packed.original_hh
        block, overlaps = max(_SMALLEST_JOIN_BLOCK, triton.next_power_of_2(packed.depth)), self._overlap is not None
        split.join_and_split[len(x),](
            x, h, joined, x.shape[1], width, x.stride(0), packed.state_depth, packed.depth,
            packed.terms, block, overlaps, **for_split, num_warps=min(32, block // 256), launch_pdl=overlaps,
        )  # fmt: skip
        return joined, for_product


def _readable_in_place(rows: Tensor) -> bool:
    """Whether these are 16-bit rows that start and end on 16-byte boundaries."""
    width, (stride, step) = rows.shape[1], rows.stride()
    aligned = rows.data_ptr() % 16 == stride % 8 == width % 8 == 0
    return rows.element_size() == 2 and step == 1 and stride >= width and aligned
