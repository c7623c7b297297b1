"""Every request's state between batches: small tensors in rows of a table, large ones in place, and `kv` in pages."""

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import IN_PLACE_BYTES
from stepline.workers.cuda.device import Device
from stepline.workers.state.in_place import InPlaceState
from stepline.workers.state.paged import PagedCache
from stepline.workers.values import State

# Beside large tensors, those with smaller rows than this are still gathered.
_LARGE_TENSOR_BYTES = 2**13

FRESH, IDLE, TRASH, SPARE, FIRST = range(5)
"""Rows before FIRST belong to no request. A new request reads FRESH, padding reads IDLE and writes TRASH, and a check
writes SPARE."""
_NO_ROW = -1


class StateStore:
    """A batch gathers its small tensors by row. Those of one shape and dtype share a table, and move in one kernel."""

    def __init__(
        self,
        fresh: State,
        idle: State,
        device: Device,
        rows: int,
        slots: int,
        max_requests: int,
        cache: PagedCache | None,
    ) -> None:
        """`fresh` and `idle` are one row each. At most `rows` requests hold state at once."""
        self.cache, self.large = cache, None
        large = {path: leaf for path, leaf in fresh.items() if leaf.nbytes >= _LARGE_TENSOR_BYTES}
        if sum(leaf.nbytes for leaf in large.values()) >= IN_PLACE_BYTES:
            self.large = InPlaceState(
                large, {path: idle[path].to(leaf.dtype) for path, leaf in large.items()}, device, slots, max_requests
            )
            fresh = {path: leaf for path, leaf in fresh.items() if path not in large}
        groups: dict[tuple[torch.dtype, torch.Size], list[str]] = {}
        for path, leaf in fresh.items():
            groups.setdefault((leaf.dtype, leaf.shape[1:]), []).append(path)
        self._groups = []
        for (_, shape), paths in groups.items():
            table = fresh[paths[0]].new_zeros(len(paths), FIRST + rows, *shape)
            for row, state in ((FRESH, fresh), (IDLE, idle)):
                table[:, row] = torch.stack([state[path][0] for path in paths])
            self._groups.append((paths, table))
        self.rows = np.full(max_requests, _NO_ROW)
        """Each request's row."""
        self._free = list(reversed(range(FIRST, FIRST + rows)))

    @property
    def holds(self) -> np.ndarray:
        """Whether each request has a row."""
        return self.rows != _NO_ROW

    @property
    def is_scarce(self) -> bool:
        """Whether `admit` may hold a request back."""
        return bool(self.cache or self.large)

    def admit(self, ready: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Those of the ready requests, oldest first, for which there is room up to the steps `ends`."""
        if self.cache:
            ready = ready[self.cache.admit(ready, ends)]
        return ready[self.large.admit(ready)] if self.large else ready

    def reserve(self, requests: np.ndarray) -> np.ndarray:
        """Give a row to each request that lacks one, while they last. Returns those that have one, in batch order."""
        if len(lacking := requests[self.rows[requests] == _NO_ROW]):
            served = lacking[: len(self._free)]
            self.rows[served] = [self._free.pop() for _ in range(len(served))]
            requests = requests[self.rows[requests] != _NO_ROW]
        return self.large.arrange(requests) if self.large and len(requests) else requests

    def release(self, requests: np.ndarray) -> None:
        rows = self.rows[requests]
        self._free += rows[rows != _NO_ROW].tolist()
        self.rows[requests] = _NO_ROW
        if self.cache:
            self.cache.release(requests)
        if self.large:
            self.large.release(requests)

    def reset(self, slots: int) -> None:
        """Be ready for a trial batch of this many idle rows. Only before any request has come."""
        if self.large:
            self.large.reset(slots)

    def gather(self, rows: Tensor, copy: bool = False) -> State:
        """The state of the batch that was reserved last. Without `copy`, changing a large tensor changes the store."""
        state: State = self.large.read(len(rows), copy) if self.large else {}
        for paths, table in self._groups:
            state.update(zip(paths, _in_words(table)[0].index_select(1, rows).view(table.dtype).unbind(), strict=True))
        return state

    def scatter(self, rows: Tensor, state: State, places: Tensor | None = None) -> None:
        """`places` says where in the batch the rows stand, if they are not all of it."""
        # Stack all first: a state of the wrong shape must raise before any of it is stored.
        stacks = [
            (torch.stack([state[path] for path in paths]) if len(paths) > 1 else state[paths[0]][None])
            .to(table.dtype)
            .view(len(paths), len(rows), *table.shape[2:])
            for paths, table in self._groups
        ]
        if self.large:
            self.large.write(state, places)
        for (_, table), stack in zip(self._groups, stacks, strict=True):
            target, source = _in_words(table, stack)
            target.index_copy_(1, rows, source)


def _in_words(*stacks: Tensor) -> tuple[Tensor, ...]:
    """Views of 8 bytes an element, if all allow it. Indexing costs by the element, not by the byte."""

    def allows(stack: Tensor) -> bool:
        sizes = stack.shape[-1], stack.storage_offset(), *stack.stride()[:-1]
        return stack.dim() > 2 and stack.stride(-1) == 1 and not any(size * stack.itemsize % 8 for size in sizes)

    return tuple(stack.view(torch.int64) for stack in stacks) if all(map(allows, stacks)) else stacks
