"""CUDA graphs for a few prompts at a time, whose kernels take longer to launch than to run."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from stepline.workers.cuda.device import Device
from stepline.workers.cuda.graphs import CaptureError, GraphCache
from stepline.workers.models.kv import PAGE, ReadTokens
from stepline.workers.state.pages import TritonPages, tiles_of

# Tokens are padded to the next of these, by a third at most past the first few.
_SIZES = [32, 64, *(halves << shift for shift in range(6, 12) for halves in (2, 3)), 8192]
# A capture takes as long as so many eager runs.
_CAPTURE_RUNS = 3


class PromptGraphs:
    """A size gets a graph if no larger one has any, or once padding to that has cost as long as a capture takes.

    At `most_tokens`, the GPU needs as long as an eager run does. All graphs are void once the page table has moved.
    """

    def __init__(self, pages: TritonPages, device: Device, graphs: GraphCache[Tensor], most_tokens: int) -> None:
        self._pages, self._device, self._graphs = pages, device, graphs
        self._sizes = [size for size in _SIZES if size <= most_tokens]
        self._padded, self._most_padded = Counter[int](), _CAPTURE_RUNS * most_tokens

    def run(self, read: ReadTokens, tokens: Tensor, requests: np.ndarray, positions: np.ndarray) -> Tensor | None:
        """The hidden states, which the next call overwrites. None if no graph is large enough."""
        count, tiles = len(tokens), tiles_of(requests, positions)
        if not (sizes := [size for size in self._sizes if count <= size and len(tiles) <= _most_tiles(size)]):
            return None
        size = next((size for size in sizes if size in self._graphs), smallest := sizes[0])
        self._padded[smallest] += size - smallest
        if self._padded[smallest] > self._most_padded:
            size = smallest
        # Tokens, positions and tiles, in one buffer. No tile covers the padding, so it never reaches the cache.
        packed = np.zeros(2 * size + tiles.shape[1] * _most_tiles(size), np.int64)
        packed[size:][:count], packed[2 * size :][: tiles.size] = positions, tiles.ravel()
        graph = self._graphs.get(size)
        given = graph.input if graph else torch.empty(len(packed), dtype=torch.int64, device=tokens.device)
        self._device.copy(given, packed)
        given[:count] = tokens
        if graph:
            graph.graph.replay()
            return graph.output[:count]

        def work(given: Tensor) -> Tensor:
            attend = self._pages.tiled(given[2 * size :].view(-1, tiles.shape[1]))
            return read(given[:size], given[size : 2 * size], attend)

        hidden = work(given)  # This also compiles and loads its kernels. Capturing runs nothing.
        try:
            self._graphs.capture(size, work, given)
        except CaptureError:
            self._sizes = []
        return hidden[:count]


def _most_tiles(size: int) -> int:
    """Enough for prompts of a page or more, and for a few shorter ones."""
    return 2 * size // PAGE + 8
