"""State of a fixed size: one row for each request."""

import numpy as np
import torch
from torch import Tensor

from stepline.workers.values import State

FRESH, IDLE, TRASH, SPARE, FIRST = range(5)
"""Rows before FIRST belong to no request. A new request reads FRESH, padding reads IDLE and writes TRASH, and a check
writes SPARE."""
_NO_ROW = -1


class StateStore:
    """Keeps every request's state between batches.

    Tensors of one shape and dtype share a table, so that a whole stack of cells moves in one kernel.
    """

    def __init__(self, fresh: State, idle: State, rows: int, max_requests: int) -> None:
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

    def reserve(self, requests: np.ndarray) -> np.ndarray:
        """Give a row to each request that lacks one, while they last. Returns the requests that now have one."""
        lacking = requests[self.rows[requests] == _NO_ROW]
        if not len(lacking):
            return requests
        served = lacking[: len(self._free)]
        self.rows[served] = [self._free.pop() for _ in range(len(served))]
        return requests if len(served) == len(lacking) else requests[self.rows[requests] != _NO_ROW]

    def release(self, requests: np.ndarray) -> None:
        rows = self.rows[requests]
        self._free += rows[rows != _NO_ROW].tolist()
        self.rows[requests] = _NO_ROW

    def gather(self, rows: Tensor) -> State:
        state: State = {}
        for paths, table in self._groups:
            state.update(zip(paths, _in_words(table)[0].index_select(1, rows).view(table.dtype).unbind(), strict=True))
        return state

    def scatter(self, rows: Tensor, state: State) -> None:
        # Stack all first: a state of the wrong shape must raise before any of it is stored.
        stacks = [
            (torch.stack([state[path] for path in paths]) if len(paths) > 1 else state[paths[0]][None])
            .to(table.dtype)
            .view(len(paths), len(rows), *table.shape[2:])
            for paths, table in self._groups
        ]
        for (_, table), stack in zip(self._groups, stacks, strict=True):
            target, source = _in_words(table, stack)
            target.index_copy_(1, rows, source)


def _in_words(*stacks: Tensor) -> tuple[Tensor, ...]:
    """Views of 8 bytes an element, if all allow it. Indexing costs by the element, not by the byte."""

    def allows(stack: Tensor) -> bool:
        sizes = stack.shape[-1], stack.storage_offset(), *stack.stride()[:-1]
        return stack.dim() > 2 and stack.stride(-1) == 1 and not any(size * stack.itemsize % 8 for size in sizes)

    return tuple(stack.view(torch.int64) for stack in stacks) if all(map(allows, stacks)) else stacks
