"""Channels-last tensors: telling them, and making them at the speed of a plain copy, which torch is far from."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 64


def layout_of(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.stride(1) == 1 and not x.is_contiguous() else torch.contiguous_format


class ToChannelsLast(torch.autograd.Function):
    """For `[n, channels, ...]` with any number of further dimensions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if x.movedim(1, -1).is_contiguous():
            return x.detach()
        count, channels, places = *x.shape[:2], x.shape[2:].numel()
        turned = x.new_empty(count, *x.shape[2:], channels)
        tiles = count * triton.cdiv(channels, _TILE) * triton.cdiv(places, _TILE)
        _transpose[(tiles,)](x.contiguous(), turned, channels, places, TILE=_TILE)
        return turned.movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@triton.jit(do_not_specialize=["rows", "columns"])
def _transpose(source, target, rows, columns, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    tile, down, across = tl.program_id(0), tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    matrix = tile // (down * across) * rows * columns
    row = (tile // across % down * TILE + tl.arange(0, TILE))[:, None]
    column = (tile % across * TILE + tl.arange(0, TILE))[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(source + matrix + row * columns + column, inside)
    tl.store(target + matrix + column * rows + row, values, inside)
