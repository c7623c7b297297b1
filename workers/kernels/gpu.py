"""Launching the Triton kernels."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stepline.workers.kernels import packing, triton_cells
from stepline.workers.kernels.cache import packed_copy
from stepline.workers.kernels.layer import GATES, Kind, Weights
from stepline.workers.kernels.packing import Packed, pack, packed_bytes
from stepline.workers.kernels.tiles import choose_tile

KNOBS = dict(pdl=True, early=True, late=0, own=0, mid=0, ahead=0, policy=0x1000)


class GpuLayers:
    def __init__(self, processors: int, hopper: bool, tf32: bool) -> None:
        self.processors, self.hopper, self.tf32 = processors, hopper, tf32
        self.in_flight: tuple[Tensor, ...] = ()
        self.after, self.last = {}, None

    def interrupt(self) -> None:
        self.in_flight = ()

    def run(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None:
        if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return None
        batch, width = len(x), len(weights.w_ih) // GATES[kind]
        terms = 2 if x.dtype == torch.float32 and not self.tf32 else 1
        tile = choose_tile(kind, batch, len(weights.w_ih), x.shape[1] + width * bool(state), terms, self.processors)
        if tile is None:
            return None
        packed = packed_copy(
            weights, (kind, terms, packing.PANEL), packed_bytes(kind, weights), lambda: pack(kind, weights, self.tf32)
        )
        if packed is None:
            return None
        h = state[0] if state else None
        carried = state[-1].contiguous() if GATES[kind] > 1 else None
        row_scale = None
        if packed.input_scale is not None or not all(map(_aligned, (x, *state[:1]))):
            x, row_scale = self._stage(x, h, packed)
            h = None
        settled = (
            h is not None
            and bool(self.in_flight)
            and all(h.untyped_storage() is not t.untyped_storage() for t in self.in_flight)
        )
        outs = tuple(x.new_empty(batch, width, dtype=weights.w_ih.dtype) for _ in state or [x])
        align = 8 if width % 8 == 0 else 1
        operands = [x, h, packed.matrix]
        if tile.tma:
            blocks = [tile.rows, tile.rows, tile.columns]
            operands = [
                None if t is None else TensorDescriptor.from_tensor(t, [n, tile.depth])
                for t, n in zip(operands, blocks)
            ]
        flat = packed.matrix.view(-1)
        self.after[id(self.last)] = flat
        self.last = packed
        early, early_n = flat, int(flat.nbytes // 4096 * KNOBS["own"])
        mid = flat[packed.state_depth * packed.columns :]
        mid_n = int(mid.nbytes // 4096 * KNOBS["mid"])
        if kind == "linear" and KNOBS["ahead"]:
            mid = self.after.get(id(packed), flat)
            mid_n = int(mid.nbytes // 4096 * KNOBS["ahead"])
        triton_cells.layer[triton.cdiv(batch, tile.rows), triton.cdiv(packed.columns, tile.columns)](
            *operands, packed.bias, row_scale, carried, outs[0], outs[1] if len(outs) > 1 else None,
            batch, x.stride(0) // 8, 0 if h is None else h.stride(0) // 8, x.shape[1] // terms // 8, width // align, packed.columns,
            0 if h is None else packed.state_depth, int(settled and KNOBS["early"]), KNOBS["late"], early, early_n, mid, mid_n, KNOBS["policy"],
            kind, terms, align, tile.rows, tile.columns, tile.depth, self.hopper, tile.tma, packing.PANEL, tile.promote, tile.swap,
            num_warps=tile.warps, num_stages=tile.stages, launch_pdl=self.hopper and KNOBS["pdl"],
        )  # fmt: skip
        self.in_flight = outs
        return outs

    def _stage(self, x: Tensor, h: Tensor | None, packed: Packed) -> tuple[Tensor, Tensor | None]:
        x, h = x.contiguous(), None if h is None else h.contiguous()
        staged = packed.matrix.new_empty(len(x), packed.terms * packed.depth)
        row_scale = None if packed.input_scale is None else x.new_empty(len(x))
        triton_cells.stage[(len(x),)](
            x, h, packed.input_scale, staged, row_scale, x.stride(0), 0 if h is None else h.stride(0), x.shape[1],
            0 if h is None else h.shape[1], packed.state_depth, packed.depth, packed.terms, 2048, self.hopper,
            num_warps=8, launch_pdl=self.hopper and KNOBS["pdl"],
        )  # fmt: skip
        return staged, row_scale


def _aligned(rows: Tensor) -> bool:
    return (
        rows.stride(1) == 1
        and rows.stride(0) > 0
        and not (rows.data_ptr() % 16 or rows.stride(0) % 8 or rows.shape[1] % 8)
    )
