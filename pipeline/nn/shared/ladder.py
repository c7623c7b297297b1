"""Graphs of one kind of call at a ladder of batch sizes."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from stepline.nn import gpu
from stepline.nn.audit import Audit
from stepline.nn.shared.kind import Kind
from stepline.workers.graphs import CaptureError


class Ladder:
    """A batch runs on the next size up. The spare rows keep earlier inputs, which are valid and harm no other row."""

    def __init__(self, kind: Kind, tensors: Sequence[Tensor], lanes: Sequence[gpu.Streams], most_rows: int) -> None:
        row = [x[:1].clone() for x in tensors]
        audit = Audit([kind.model], row)
        audit.run(kind, row)
        if audit.obstacle or audit.written:
            raise CaptureError(audit.obstacle or "it writes to its buffers")
        self.watch = audit.watch
        row_bytes = len(lanes) * (audit.bytes + sum(x.nbytes for x in row))
        self.sizes = _sizes(min(most_rows, lanes[0].budget // max(row_bytes, 1)))
        if not self.sizes:
            raise CaptureError("a graph would hold too much memory")
        self.bytes = row_bytes * self.sizes[-1]

        self._inputs = []
        for streams in lanes:
            streams.prepare(1)
            with streams.forked(range(1)), streams.on(0):
                self._inputs.append([x.new_empty(self.sizes[-1], *x.shape[1:]).copy_(x) for x in row])
                for size in self.sizes if streams is lanes[0] else self.sizes[:1]:
                    kind([x[:size] for x in self._inputs[-1]])
            streams.wait()
        lanes[0].tidy()
        self._rungs = [self._capture(kind, *lane) for lane in zip(lanes, self._inputs, strict=True)]

    def _capture(self, kind: Kind, streams: gpu.Streams, inputs: list[Tensor]) -> dict[int, Any]:
        pool, rungs = streams.new_pool(), {}
        for size in reversed(self.sizes):  # The smaller ones then fit in the largest one's memory.
            graph, result = streams.capture(partial(kind, [x[:size] for x in inputs]), pure=True, pool=pool)
            rungs[size] = (graph, *tree_flatten(result))
        return rungs

    def run(self, lane: int, columns: Sequence[Sequence[Tensor]], rows: int) -> tuple[list[Any], Any]:
        """The leaves and the nest of the result, with spare rows. The lane's next run overwrites them."""
        graph, leaves, nest = self._rungs[lane][self.sizes[bisect_left(self.sizes, rows)]]
        for column, target in zip(columns, self._inputs[lane], strict=True):
            torch.cat(column, out=target[:rows])  # type: ignore[arg-type]
        graph.replay()
        return leaves, nest


def _sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: less than a third of a batch is spare."""
    steps = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return sorted(size for size in steps | {most} if 0 < size <= most)
