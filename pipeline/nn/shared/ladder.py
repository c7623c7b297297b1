"""Graphs of one kind of call at a ladder of batch sizes."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepline.nn import gpu
from stepline.nn.audit import Audit
from stepline.nn.results import Rebuild, flatten
from stepline.nn.shared.channels_last import ChannelsLast
from stepline.nn.shared.kind import Kind
from stepline.nn.shared.probe import alike
from stepline.workers.cuda.graphs import CaptureError

_MOST_LAYOUTS = 256
_TRIAL_ROWS = 4


class Ladder:
    """A batch runs on the next size up. The spare rows keep earlier inputs, which are valid and harm no other row."""

    def __init__(self, kind: Kind, tensors: Sequence[Tensor], streams: gpu.Streams, most_rows: int) -> None:
        row = [x[:1].clone() for x in tensors]
        audit = Audit([kind.model], row)
        audit.run(kind, row)
        if audit.obstacle or audit.written:
            raise CaptureError(audit.obstacle or "it writes to its buffers")
        self._watch, self._device = audit.watch, kind.device
        self._switches = gpu.settings(kind.device)[1:]
        row_bytes = audit.bytes + sum(x.nbytes for x in row)
        self.most_rows = min(most_rows, streams.budget // max(row_bytes, 1))
        self.bytes = row_bytes * self.most_rows
        if not self.most_rows:
            raise CaptureError("a graph would hold too much memory")

        streams.prepare(1)
        with streams.forked(range(1)), streams.on(0):
            inputs = [x.new_empty(self.most_rows, *x.shape[1:]).copy_(x) for x in row]
            model = _faster(kind, ChannelsLast(kind, audit.watch.tensors, streams), inputs, streams)
            # Largest first, so that the others fit in its memory.
            runs = {size: partial(model, [x[:size] for x in inputs]) for size in reversed(_sizes(self.most_rows))}
            for run in runs.values():
                run()
            streams.tidy()
            pool = streams.new_pool()
            rungs = {size: streams.capture(run, pure=True, pool=pool) for size, run in runs.items()}
        self._layout = lru_cache(_MOST_LAYOUTS)(partial(_layout, rungs, inputs))

    def run(self, columns: Sequence[Any], counts: tuple[int, ...]) -> tuple[list[Any], Rebuild]:
        """The result's leaves, each cut into the calls' rows. The next run overwrites them."""
        graph, targets, pieces, rebuild = self._layout(counts)
        for column, target in zip(columns, targets, strict=True):
            torch.cat(column, out=target)
        graph.replay()
        return pieces, rebuild

    def is_current(self) -> bool:
        """Whether the graphs still do what the model does. It is safe to run them either way."""
        return self._watch.holds() and gpu.settings(self._device)[1:] == self._switches


def cut(leaves: list[Tensor | None], counts: tuple[int, ...]) -> list[Any]:
    return [None if leaf is None else leaf[: sum(counts)].split_with_sizes(counts) for leaf in leaves]


def _faster(kind: Kind, other: ChannelsLast, inputs: list[Tensor], streams: gpu.Streams) -> Callable[..., Any]:
    """`other`, if it gives the model's results in less time, and otherwise the model."""
    trial = [x[:_TRIAL_ROWS] for x in inputs]
    try:
        found, expected = ([y for y in tree_leaves(model(trial)) if y is not None] for model in (other, kind))
    except RuntimeError:  # A `view` that needs the usual layout, say.
        return kind
    if gpu.wants_repeatability() or not (other.used and alike(kind, found, expected)):
        return kind
    graphs = {model: streams.capture(partial(model, trial), pure=True) for model in (kind, other)}
    return min(graphs, key=lambda model: streams.seconds(graphs[model][0].replay))


def _layout(rungs: dict[int, Any], inputs: list[Tensor], counts: tuple[int, ...]) -> tuple[Any, ...]:
    # Cached, because making or dropping a view gives up the GIL, and among many threads it is slow to come back.
    graph, result = rungs[min(size for size in rungs if size >= sum(counts))]
    leaves, rebuild = flatten(result)
    return graph, [x[: sum(counts)] for x in inputs], cut(leaves, counts), rebuild


def _sizes(most: int) -> list[int]:
    """1 to 6, 8, 10, 12, 16, 20 and so on: less than a quarter of a batch is spare."""
    steps = {base << shift for base in (1, 3, 5) for shift in range(most.bit_length())}
    return sorted(size for size in steps | {most} if size <= most)
