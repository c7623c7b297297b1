"""A paged key-value cache's memory, and attention over it. A page holds `PAGE` steps of one query, in all layers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepline.workers.compile.fuse import runs_triton
from stepline.workers.cuda.device import Device
from stepline.workers.models.kv import PAGE, Attend, AttentionLayer, page_bytes

NO_PAGE = -(2**62)

_SLAB_BYTES = 2**28
_WIDEST_HEAD = 256
_MOST_ROWS = 2**16
# Reading shared pages once takes a further kernel in each layer, and graphs of its own. It must save this many pages.
_LEAST_SAVED_PAGES = 256
# Gathered keys and values are read at once, so they should still be in the CPU's cache.
_GATHERED_BYTES = 2**22


class TritonPages:
    """Pages on a GPU, in slabs that are allocated as they are needed. A page's id is its distance from the first slab.

    The kernel finds pages by that distance, so a CUDA graph stays valid when a slab is added.
    """

    def __init__(self, layers: Sequence[AttentionLayer], device: Device) -> None:
        from stepline.workers.compile.kernels import attention  # This imports Triton, which may be absent.

        self._kernel, self._layers, self._device = attention, layers, device
        self._offsets = list(accumulate((-(-page_bytes([each]) // attention.UNIT_BYTES) for each in layers), initial=0))
        self._slabs = [self._allocate(1)]
        self._table, self._sinks = torch.empty(0), _sinks(layers, device)
        self._shared = device.upload(np.zeros(_MOST_ROWS // attention.SHARING_ROWS, np.int32))

    def grow(self, most: int) -> list[int]:
        """The ids of at least one more page, and at most `most`."""
        units = self._offsets[-1]
        count = min(most, max(1, _SLAB_BYTES // (units * self._kernel.UNIT_BYTES)))
        self._slabs.append(slab := self._allocate(count * units))
        return list(range(first := self._id_of(slab), first + count * units, units))

    def set_table(self, table: np.ndarray) -> None:
        self._table = self._device.upload(table).clone()

    def update_table(self, places: np.ndarray, pages: np.ndarray, kept: int = 0) -> None:
        """The first `kept` pages are in use already."""
        if (np.diff(places) == 1).all():  # As for each new prompt. It takes a tenth of the time.
            self._device.copy(self._table, pages, places.item(0) * pages.itemsize)
            return
        both = self._device.upload(np.stack([places, pages]))
        self._table.view(-1).index_copy_(0, both[0], both[1])

    def parts(self, page: int) -> list[Tensor]:
        slab = next(each for each in self._slabs if 0 <= page - self._id_of(each) < len(each))
        return [slab[page - self._id_of(slab) :][: self._offsets[-1]]]

    def share(self, pages: np.ndarray) -> bool:
        """Prepare `attend` for a batch whose rows start with these pages, if enough are the same to be worth it.

        A row holds only pages that are full, and after those `NO_PAGE`.
        """
        starts = np.arange(0, len(pages), self._kernel.SHARING_ROWS)
        lowest, highest = (each.reduceat(pages, starts) for each in (np.minimum, np.maximum))
        counts = ((lowest == highest) & (lowest != NO_PAGE)).cumprod(1).sum(1)
        if (counts * (np.diff(starts, append=len(pages)) - 1)).sum() < _LEAST_SAVED_PAGES:
            return False
        self._device.copy(self._shared, np.pad(counts * PAGE, (0, len(self._shared) - len(counts))).astype(np.int32))
        return True

    def attend(
        self, layer: int, qkv: list[Tensor], positions: Tensor, requests: Tensor, is_shared: bool = False
    ) -> Tensor:
        shape, place = self._layers[layer], (self._slabs[0], self._offsets[layer], self._table)
        shared = self._shared if is_shared and not shape.window else None
        return self._kernel.attend(shape, qkv, positions, *place, requests, PAGE, self._sinks[layer], shared)

    def packed(self, requests: np.ndarray, positions: np.ndarray) -> Attend:
        """Attention for steps that lie end to end, given each one's request and position."""
        return self.tiled(self._device.upload(tiles_of(requests, positions)))

    def tiled(self, tiles: Tensor) -> Attend:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
            place = self._slabs[0], self._offsets[layer], self._table
            return self._kernel.attend_packed(self._layers[layer], [q, k, v], tiles, *place, PAGE, self._sinks[layer])

        return attend

    def _allocate(self, units: int) -> Tensor:
        return torch.empty(units, self._kernel.UNIT_BYTES, dtype=torch.uint8, device=self._device.torch_device)

    def _id_of(self, slab: Tensor) -> int:
        return (slab.data_ptr() - self._slabs[0].data_ptr()) // self._kernel.UNIT_BYTES


class PlainPages:
    """Pages in one tensor for each layer, read with torch's operations. A CPU commits memory when it is first used."""

    def __init__(self, layers: Sequence[AttentionLayer], device: Device, capacity: int) -> None:
        self._layers, self._device, self._grown = layers, device, 0
        self._pools = [
            torch.empty(capacity, 2, each.key_heads, PAGE, each.width, dtype=each.dtype, device=device.torch_device)
            for each in layers
        ]
        self._table, self._sinks = np.zeros((0, 0), np.int64), _sinks(layers, device)
        self._plan: tuple[Any, ...] = (None,)

    def grow(self, most: int) -> list[int]:
        self._grown += 1
        return [self._grown - 1]

    def set_table(self, table: np.ndarray) -> None:
        self._table = table

    def update_table(self, places: np.ndarray, pages: np.ndarray, kept: int = 0) -> None:
        self._table.flat[places] = pages
        for pool in self._pools:  # What an earlier query left may be NaN, which no mask hides.
            pool.index_fill_(0, self._device.upload(pages[kept:]), 0)

    def parts(self, page: int) -> list[Tensor]:
        return [pool[page] for pool in self._pools]

    def share(self, pages: np.ndarray) -> bool:
        return False

    def attend(
        self, layer: int, qkv: list[Tensor], positions: Tensor, requests: Tensor, is_shared: bool = False
    ) -> Tensor:
        shape, pool, n = self._layers[layer], self._pools[layer], len(requests)
        if self._plan[0] is not positions:  # The layers of one step share their plans.
            self._plan = positions, positions.cpu().numpy().reshape(-1, n).T, self._table[requests.cpu().numpy()], {}
        _, at, table, groups = self._plan
        if shape not in groups:
            groups[shape] = self._stores(at, table), list(self._groups(shape, at, table))
        (tokens, pages, places), reads = groups[shape]
        pool[pages, 0, :, places], pool[pages, 1, :, places] = qkv[1][tokens], qkv[2][tokens]

        queries = qkv[0].unflatten(0, (-1, n)).permute(1, 2, 0, 3)  # [n, heads, steps, width]
        out = queries.new_zeros(queries.shape[2], n, shape.heads, shape.width)
        for rows, blocks, is_seen in reads:
            gathered = pool.view(-1, PAGE * shape.width).index_select(0, blocks)
            keys, values = gathered.view(2, len(rows), shape.key_heads, -1, shape.width)
            mixed = _attention(shape, self._sinks[layer], queries[rows], keys, values, is_seen)
            out[:, rows] = mixed.permute(2, 0, 1, 3)
        return out.flatten(0, 1)

    def packed(self, requests: np.ndarray, positions: np.ndarray) -> Attend:
        upload, at = self._device.upload, self._device.upload(positions)
        pages, places = upload(self._table[requests, positions // PAGE]), at % PAGE
        runs = [
            (slice(start, end), upload(self._table[requests[start], : positions[end - 1] // PAGE + 1]))
            for start, end in pairwise(np.diff(requests, prepend=-1, append=-1).nonzero()[0].tolist())
        ]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
            shape, pool, out = self._layers[layer], self._pools[layer], q.new_empty(q.shape)
            pool[pages, 0, :, places], pool[pages, 1, :, places] = k, v
            for steps, own in runs:
                keys, values = pool[own].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None]  # [1, key heads, steps, width]
                ages = at[steps, None] - torch.arange(keys.shape[2], device=q.device)
                is_seen = ((ages >= 0) & (ages < (shape.window or 2**62)))[None, None]
                mixed = _attention(shape, self._sinks[layer], q[None, steps].transpose(1, 2), keys, values, is_seen)
                out[steps] = mixed[0].transpose(0, 1)
            return out

        return attend

    def _stores(self, at: np.ndarray, table: np.ndarray) -> list[Tensor]:
        rows, steps = (at >= 0).nonzero()
        real = at[rows, steps]
        return [
            *map(self._device.upload, (steps * len(at) + rows, table[rows, real // PAGE % table.shape[1]], real % PAGE))
        ]

    def _groups(self, shape: AttentionLayer, at: np.ndarray, table: np.ndarray) -> Any:
        """Rows of like length, with the blocks of the pool that they read, and what each of their steps sees."""
        window = shape.window or 2**62
        firsts = np.maximum(at[:, 0] - window + 1, 0) // PAGE
        counts = (at.max(1) // PAGE + 1 - firsts) * (at[:, 0] >= 0)
        order = (-counts).argsort(kind="stable")[: np.count_nonzero(counts)]
        while len(order):
            count = counts[order[0]]
            rows, order = np.split(order, [max(1, _GATHERED_BYTES // (count * page_bytes([shape])))])
            # A shorter row reads its last page again, behind the mask.
            numbers = firsts[rows, None] + np.minimum(np.arange(count), counts[rows, None] - 1)
            pages = table[rows[:, None], numbers % table.shape[1]]  # [rows, count]
            halves, heads = np.arange(2)[:, None, None, None], np.arange(shape.key_heads)[:, None]
            blocks = (2 * pages[:, None] + halves) * shape.key_heads + heads  # [2, rows, key heads, count]
            held = (firsts[rows, None] * PAGE + np.arange(count * PAGE))[:, None]
            sees = np.where(at[rows] >= 0, at[rows], at[rows, :1])[:, :, None]
            is_seen = (held <= sees) & (held > sees - window)  # [rows, steps, count * PAGE]
            yield tuple(map(self._device.upload, (rows, blocks.ravel(), is_seen[:, None])))


def tiles_of(requests: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Steps that lie end to end, cut where a request or a page ends, as `attend_packed` takes them."""
    firsts = ((np.diff(requests, prepend=-1) != 0) | (positions % PAGE == 0)).nonzero()[0]
    return np.stack([firsts, np.diff(firsts, append=len(requests)), requests[firsts], positions[firsts]], 1)


def pages_for(layers: Sequence[AttentionLayer], device: Device, capacity: int) -> TritonPages | PlainPages:
    fits_kernel = all(layer.dtype != torch.float64 and layer.width <= _WIDEST_HEAD for layer in layers)
    if fits_kernel and runs_triton(device.torch_device):
        return TritonPages(layers, device)
    return PlainPages(layers, device, capacity)


def _sinks(layers: Sequence[AttentionLayer], device: Device) -> list[Tensor | None]:
    return [None if each.sinks is None else device.upload(np.array(each.sinks, np.float32)) for each in layers]


def _attention(
    layer: AttentionLayer, sinks: Tensor | None, queries: Tensor, keys: Tensor, values: Tensor, is_seen: Tensor
) -> Tensor:
    """`[rows, heads, steps, width]` each, and a mask of `[rows, 1, steps, keys]`."""

    def mix(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if layer.softcap is None and sinks is None:
            return functional.scaled_dot_product_attention(q, k, v, mask, scale=layer.scale, enable_gqa=True)
        wide = torch.promote_types(q.dtype, torch.float32)
        q, k, v = q.to(wide).unflatten(1, (layer.key_heads, -1)), k.to(wide)[:, :, None], v.to(wide)[:, :, None]
        scores = q @ k.mT * layer.scale  # [rows, key heads, group, steps, keys]
        if layer.softcap:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        if mask is not None:
            scores.masked_fill_(~mask[:, :, None], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.view(layer.key_heads, -1, 1, 1))
        return ((scores - total).exp() @ v).flatten(1, 2).to(queries.dtype)

    out = mix(queries, keys, values, is_seen)
    if not out.sum().isfinite():
        # A NaN gets through the mask to the steps that must not see it, so give each step only its own keys.
        for row, step in (~out.isfinite().all(3).all(1)).nonzero().tolist():
            k, v = (each[row, None][:, :, is_seen[row, 0, step]] for each in (keys, values))
            out[row, :, step] = mix(queries[row, None, :, step, None], k, v, None)[0, :, 0]
    return out
