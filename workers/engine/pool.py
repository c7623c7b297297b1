"""Every query's state between chunks, a row each."""

import torch
from torch import Tensor

from stepline.workers.models.nests import State

FRESH, IDLE, TRASH, RESERVED = range(4)
"""Rows that belong to no query: what a new one starts from, what padding reads, and what padding writes."""


class Pool:
    """Leaves of one shape and dtype share a tensor, so that a whole stack of cells moves in one kernel."""

    def __init__(self, fresh: State, idle: State, rows: int) -> None:
        groups: dict[tuple[torch.dtype, torch.Size], list[str]] = {}
        for path, leaf in fresh.items():
            groups.setdefault((leaf.dtype, leaf.shape[1:]), []).append(path)
        self._groups = []
        for (_, shape), paths in groups.items():
            table = fresh[paths[0]].new_zeros(len(paths), RESERVED + rows, *shape)
            for row, state in ((FRESH, fresh), (IDLE, idle)):
                table[:, row] = torch.stack([state[path][0] for path in paths])
            self._groups.append((paths, table))
        self.free = list(reversed(range(RESERVED, RESERVED + rows)))

    def gather(self, rows: Tensor) -> State:
        state: State = {}
        for paths, table in self._groups:
            state.update(zip(paths, table.index_select(1, rows).unbind(), strict=True))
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
            table.index_copy_(1, rows, stack)
