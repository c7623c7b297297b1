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
