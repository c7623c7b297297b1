"""Running a chunk: by replaying a CUDA graph where the step can be captured, else eagerly."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepline.workers.costs import Costs
from stepline.workers.device import Device, sendable
from stepline.workers.engine.unroll import INPUTS, Output
from stepline.workers.graphs import capture

_CAPTURE_AHEAD_SECONDS = 3.0
_FULL_ENOUGH = 0.85
# A shorter graph is made only once the lack of it has cost as long as a capture takes.
_CAPTURE_SECONDS = 0.015

Work = Callable[[Tensor, bool], Output]


class EagerRunner:
    def __init__(self, work: Work, device: Device, costs: Costs | None) -> None:
        self._work, self._device, self._costs = work, device, costs

    def steps_for(self, counts: np.ndarray) -> int:
        """How many steps to take with rows that have `counts` steps of input, none more than a chunk."""
        return _best_steps(counts, int(counts.max()), self._costs)

    def run(self, plan: np.ndarray, masked: bool) -> Output:
        return self._work(self._device.upload(plan), masked)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    plan: Tensor
    output: Output


class GraphRunner:
    """Keeps a graph for each width, length and masking in use. An output is valid until the next run."""

    def __init__(
        self,
        work: Work,
        warm_up: Work,
        stream: torch.cuda.Stream,
        idle_plan: np.ndarray,
        slots: int,
        costs: Costs | None = None,
    ) -> None:
        """`idle_plan` is one column, a full chunk long, that reads and writes no query's data."""
        self._work, self._stream, self._idle_plan, self._costs = work, stream, idle_plan, costs
        self._warm_up, self._chunk = warm_up, len(idle_plan) - INPUTS
        self._widths = _widths(slots)
        self._graphs: dict[tuple[int, int, bool], _Graph] = {}
        self._seconds_lost = defaultdict[tuple[int, int], float](float)
        # The graphs run one at a time, and each one's output is copied out at once, so they can share their memory.
        self._memory = torch.cuda.graph_pool_handle()

    def capture_ahead(self) -> None:
        """Capture the usual graphs, widest first, while that stays quick. The rest wait until they are needed."""
        deadline = None
        for width in reversed(self._widths):
            self._graph(width, self._chunk, False)
            deadline = deadline or time.monotonic() + _CAPTURE_AHEAD_SECONDS
            if time.monotonic() > deadline:
                break

    def steps_for(self, counts: np.ndarray) -> int:
        if counts.max() == 1:
            return 1
        steps = _best_steps(counts, self._chunk, self._costs)
        width = self._width_for(len(counts))
        if steps < self._chunk and self._costs and self._seconds_lost[width, steps] < _CAPTURE_SECONDS:
            share = np.minimum(counts, steps).sum() / counts.sum()
            lost = share * self._costs.seconds(width, self._chunk) - self._costs.seconds(width, steps)
            self._seconds_lost[width, steps] += max(0.0, lost)
            return self._chunk
        return steps

    def run(self, plan: np.ndarray, masked: bool) -> Output:
        lines, n = plan.shape
        width = self._width_for(n)
        graph = self._graph(width, lines - INPUTS, masked)
        if n < width:
            plan = np.concatenate([plan, self._idle_plan[:lines].repeat(width - n, 1)], 1)
        graph.plan.copy_(sendable(plan), non_blocking=True)
        graph.graph.replay()
        block, report = graph.output
        if n == width:
            return graph.output
        return Output(
            None if block is None else block[: len(block) // width * n], None if report is None else report[:n]
        )

    def _width_for(self, rows: int) -> int:
        return next(width for width in self._widths if width >= rows)

    def _graph(self, width: int, steps: int, masked: bool) -> _Graph:
        key = width, steps, masked
        if key not in self._graphs:
            plan = torch.from_numpy(self._idle_plan[: INPUTS + steps].repeat(width, 1)).to(self._stream.device)
            self._warm_up(plan, masked)  # Compiles kernels and sets up libraries, which a graph cannot.
            graph, output = capture(lambda: self._work(plan, masked), self._stream, self._memory)
            self._graphs[key] = _Graph(graph, plan, output)
        return self._graphs[key]


def _best_steps(counts: np.ndarray, longest: int, costs: Costs | None) -> int:
    """`longest`, or a half, quarter or eighth of it where most rows would end early."""
    if costs is None or counts.sum() >= _FULL_ENOUGH * longest * len(counts):
        return longest
    return costs.best_steps(counts, [max(1, longest >> halvings) for halvings in range(4)])


def _widths(slots: int) -> list[int]:
    """Coarse where a step's cost hardly depends on its width, and fine where it does."""
    ladder = (1, 4, 16, 32, 64, 128, *(base * quarters // 4 for base in (128, 256, 512, 1024) for quarters in (6, 8)))
    return [width for width in (*ladder, *(2**power for power in range(12, 17))) if width < slots] + [slots]
