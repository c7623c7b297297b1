"""Running groups on a GPU: one CUDA graph for each width, always at its full height."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from stepline.workers.checks.tolerance import row_distances
from stepline.workers.compile.fuse import Fuser
from stepline.workers.cuda.device import Gpu
from stepline.workers.cuda.graphs import CaptureError, capture
from stepline.workers.errors import ModelError, is_out_of_memory
from stepline.workers.feed.frozen import Frozen
from stepline.workers.feed.groups import MASK, SCRATCH, TARGET, Grouping


class GraphRunner:
    def __init__(self, frozen: Frozen, device: Gpu, grouping: Grouping, window: Tensor, tf32: bool) -> None:
        self._frozen, self._device, self._grouping, self._window = frozen, device, grouping, window
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle()
        # At these sizes cuBLAS is as fast, except in float32, where it leaves the tensor cores idle.
        self._fuser = Fuser(device.torch_device) if frozen.dtype == torch.float32 and not tf32 else nullcontext()
        self.failure: str | None = None
        """Why the groups run without graphs."""

    def __call__(self, block: np.ndarray) -> None:
        width = block.shape[2]
        if not self.failure and width not in self._graphs:
            self._capture(self._filled(block))
        if self.failure:
            self._frozen.write(self._device.upload(block), self._window)
        else:
            graph, inputs = self._graphs[width]
            self._device.copy(inputs, self._filled(block))
            graph.replay()

    def _filled(self, block: np.ndarray) -> np.ndarray:
        idle = block[:, :1].repeat(self._grouping.height(block.shape[2]) - block.shape[1], axis=1)
        idle[TARGET] = SCRATCH
        return np.concatenate([block, idle], axis=1)

    def _capture(self, block: np.ndarray) -> None:
        block[MASK, -1, -1] = 0  # Without padding, transformers would warm up other kernels than it captures.
        inputs = self._device.upload(block)

        def work() -> None:
            with self._fuser:
                self._frozen.write(inputs, self._window)

        work()  # Compiles kernels and sets up libraries, which a graph cannot.
        try:
            graph, _ = capture(work, self._device.stream, self._memory)
        except (CaptureError, ModelError) as error:
            if is_out_of_memory(error):
                raise
            self.failure = str(error).partition("\n")[0]
            return
        if self._graphs or self._replays_rightly(graph, inputs, block):
            self._graphs[block.shape[2]] = graph, inputs
        else:
            self.failure = "its graph gives other features than the model itself"

    def _replays_rightly(self, graph: torch.cuda.CUDAGraph, inputs: Tensor, block: np.ndarray) -> bool:
        """The texts change places first, which shows up anything that the capture took for a constant."""
        inputs.copy_(inputs.flip(1))
        targets = block[TARGET] if self._frozen.pool is None else block[TARGET, :, 0]
        rows = self._device.upload(targets[targets != SCRATCH])
        self._window[rows] = 0
        graph.replay()
        replayed = self._window[rows]
        self._frozen.write(inputs, self._window)
        return row_distances([replayed[None]], [self._window[rows][None]]).item() <= self._frozen.tolerance
