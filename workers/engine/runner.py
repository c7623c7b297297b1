"""Running a chunk: by replaying a CUDA graph where the step can be captured, else eagerly."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepline.workers.device import Device, sendable
from stepline.workers.engine.unroll import INPUTS, Output
from stepline.workers.graphs import capture

_CAPTURE_AHEAD_SECONDS = 3.0

Work = Callable[[Tensor, bool], Output]


class EagerRunner:
    graphs = False

    def __init__(self, work: Work, device: Device) -> None:
        self._work, self._device = work, device

    def steps_for(self, needed: int) -> int:
        return needed

    def run(self, plan: np.ndarray, masked: bool) -> Output:
        return self._work(self._device.upload(plan), masked)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    plan: Tensor
    output: Output


class GraphRunner:
    """Keeps a graph for each width, length and masking in use. An output is valid until the next run."""

    graphs = True

    def __init__(self, work: Work, stream: torch.cuda.Stream, idle_plan: np.ndarray, slots: int) -> None:
        """`idle_plan` is one column, a full chunk long, that reads and writes no query's data."""
        self._work, self._stream, self._idle_plan = work, stream, idle_plan
        self._chunk = len(idle_plan) - INPUTS
        self._widths = _widths(slots)
        self._graphs: dict[tuple[int, int, bool], _Graph] = {}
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

    def steps_for(self, needed: int) -> int:
        return 1 if needed == 1 else self._chunk

    def run(self, plan: np.ndarray, masked: bool) -> Output:
        lines, n = plan.shape
        width = next(width for width in self._widths if width >= n)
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

    def _graph(self, width: int, steps: int, masked: bool) -> _Graph:
        key = width, steps, masked
        if key not in self._graphs:
            plan = torch.from_numpy(self._idle_plan[: INPUTS + steps].repeat(width, 1)).to(self._stream.device)
            self._work(plan[: INPUTS + 1], masked)  # Compiles kernels and sets up libraries, which a graph cannot.
            graph, output = capture(lambda: self._work(plan, masked), self._stream, self._memory)
            self._graphs[key] = _Graph(graph, plan, output)
        return self._graphs[key]


def _widths(slots: int) -> list[int]:
    """Coarse where a step's cost hardly depends on its width, and fine where it does."""
    ladder = (1, 4, 16, 32, 64, 128, *(base * quarters // 4 for base in (128, 256, 512, 1024) for quarters in (6, 8)))
    return [width for width in (*ladder, *(2**power for power in range(12, 17))) if width < slots] + [slots]
