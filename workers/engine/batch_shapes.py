"""The shapes of a batch model's batches, and a CUDA graph for each shape that comes up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepline.workers.cuda.graphs import GraphCache
from stepline.workers.errors import summary
from stepline.workers.models.precision import submodules

# A batch of less than this share of a full one's steps is hardly quicker, so it needs no graph of its own.
_THINNEST = 1 / 8
_MOST_GRAPHS = 512

Forward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From packed inputs, `uint8[n, T, row_bytes]`, and their lengths, to packed outputs and theirs."""


class Shape(NamedTuple):
    queries: int
    steps: int


@dataclass
class BatchShapes:
    """Which queries share a batch, and what it is padded to. Lengths always come longest first."""

    slots: int = 1
    full_steps: int = 0
    """The steps, padding included, that keep the device busy."""
    fills_slots: bool = False
    """The user has set `slots`, so a batch may have more than `full_steps`."""
    most_padding: int = 0
    """The steps of padding in one batch."""
    shortest: int = 0
    """A shorter query runs alone and unpadded, since the model may refuse it."""
    longest: int = 0
    """The longest query that has run. No batch is padded further, since a table of positions may end there."""
    has_graphs: bool = False

    def count(self, lengths: np.ndarray) -> int:
        """How many of these queries go into the next batch."""
        lengths = lengths[: self.most_queries(self._rounded(lengths.item(0)))]
        fits = ((lengths[0] - lengths).cumsum() <= self.most_padding) & (lengths >= self.shortest)
        return max(1, int(np.count_nonzero(fits)))

    def most_queries(self, steps: int) -> int:
        return self.slots if self.fills_slots else max(1, min(self.slots, self.full_steps // max(1, steps)))

    def for_graph(self, lengths: np.ndarray) -> Shape | None:
        """The shape of the batch's graph. None if it needs none, as for a query that fills the device by itself."""
        if not (self.has_graphs and self.shortest <= lengths.item(0) <= min(self.longest, self.full_steps)):
            return None
        steps = self._rounded(lengths.item(0))
        queries, least = self.most_queries(steps), max(len(lengths), _THINNEST * self.full_steps // steps)
        while queries > (half := math.ceil(queries / 2)) >= least:
            queries = half
        return Shape(queries, steps)

    def _rounded(self, length: int) -> int:
        """There are 16 sizes from one power of two to the next, all multiples of 8, which suit the kernels."""
        if not self.has_graphs:
            return length
        step = max(8, 2 ** (length - 1).bit_length() // 32)
        return max(length, min(length + -length % step, self.longest))


class BatchGraphs:
    """Captures a graph for each shape on first use. They run one at a time, so they share their inputs and outputs."""

    def __init__(self, module: Any, stream: torch.cuda.Stream) -> None:
        self._module, self._graphs = module, GraphCache[tuple[Tensor, Tensor]](stream)
        self._lengths: dict[int, Tensor] = {}
        self._shared: dict[str, Tensor] = {}
        self._attributes: dict[int, Tensor] = {}
        self.failures: dict[Shape, str] = {}
        """Why these shapes have no graph."""

    def replay(self, forward: Forward, padded: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor] | None:
        """The results are valid until the next call. None if the shape has no graph."""
        shape = Shape(*padded.shape[:2])
        if shape not in self._graphs and shape not in self.failures and len(self._graphs) < _MOST_GRAPHS:
            try:
                self._capture(shape, forward, padded, lengths)
            except Exception as error:  # If the batch itself is at fault, it raises again when it runs eagerly.
                self.failures[shape] = summary(error).partition("\n")[0].removeprefix("CaptureError: ")
        if shape not in self._graphs:
            return None
        self._lengths[shape.queries].copy_(lengths)
        return self._graphs[shape].replay(padded)

    def _capture(self, shape: Shape, forward: Forward, padded: Tensor, lengths: Tensor) -> None:
        # This run compiles kernels and sets up libraries, which a capture cannot.
        output = self._share("output", forward(padded.clone(), lengths.clone())[0])
        own_lengths = self._lengths.setdefault(shape.queries, torch.empty_like(lengths))

        def work(rows: Tensor) -> tuple[Tensor, Tensor]:
            block, counts = forward(rows, own_lengths)
            return output.copy_(block), counts

        own_lengths.copy_(lengths)
        self._graphs.capture(shape, work, self._share("input", padded).copy_(padded))
        # A model may replace a table that it has cached, as for a longer input. This graph still reads the old one.
        for module in submodules(self._module).values():
            values = (*vars(module).values(), *module.buffers(recurse=False))
            self._attributes |= {id(value): value for value in values if isinstance(value, Tensor)}

    def _share(self, name: str, like: Tensor) -> Tensor:
        """Shared memory in the shape of `like`. When it must grow, the earlier graphs keep what they had."""
        if name not in self._shared or len(self._shared[name]) < like.numel():
            self._shared[name] = like.new_empty(2 * like.numel())
        return self._shared[name][: like.numel()].view(like.shape)
