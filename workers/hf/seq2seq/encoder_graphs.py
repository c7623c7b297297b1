"""The encoder in CUDA graphs. On sentences, Python would take longer to launch its kernels than they take to run."""

import torch
from torch import Tensor

from stepline.workers.cuda.graphs import GraphCache
from stepline.workers.hf.seq2seq.network import Network


class EncoderGraphs:
    """`Network.encode`, with a graph for each of several sizes. All read the first rows of the same two buffers."""

    def __init__(self, network: Network, stream: torch.cuda.Stream) -> None:
        sizes = network.prefill_sizes()
        self._network, self._graphs = network, GraphCache[None](stream)
        self._x, self._table = network.padding(sizes[-1])
        self._padding = self._table[:, :1].clone()
        for size in reversed(sizes):
            network.encode(*(given := (self._x[:size], self._table[:, :size])))
            self._graphs.capture(size, lambda given: network.encode(*given), given)
        torch.cuda.empty_cache()  # The graphs have memory of their own.

    def encode(self, x: Tensor, table: Tensor) -> None:
        if (count := len(x)) > len(self._x):
            self._network.encode(x, table)
            return
        self._x[:count], self._table[:, :count], self._table[:, count:] = x, table, self._padding
        self._graphs.fitting(count).graph.replay()
