"""What stock PyTorch gives for a chain of step models. Each runner maps queries on the host to outputs on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves

CHUNK = 16


def batches(queries: Sequence[Tensor], size: int, by_length: bool) -> list[list[int]]:
    order = sorted(range(len(queries)), key=lambda i: -len(queries[i])) if by_length else list(range(len(queries)))
    return [order[start : start + size] for start in range(0, len(order), size)]


def eager(models: Sequence[Any], queries: Sequence[Tensor], size: int, by_length: bool = False) -> list[Tensor]:
    """The alternating loop over padded batches."""
    device, outputs = next(models[0].parameters()).device, {}
    for batch in batches(queries, size, by_length):
        states, ys = [model.initial_state(len(batch)) for model in models], []
        for x in pad_sequence([queries[i] for i in batch]).to(device):
            for m, model in enumerate(models):
                x, states[m] = model.step(x, states[m])
            ys.append(x)
        padded = torch.stack(ys, 1).cpu()
        outputs.update({i: padded[row, : len(queries[i])] for row, i in enumerate(batch)})
    return [outputs[i] for i in range(len(queries))]


class _Graph:
    """A chunk of one model's steps, from `xs` to `ys`."""

    def __init__(self, model: Any, xs: Tensor, stream: torch.cuda.Stream) -> None:
        self.xs, self.stream, self.graph = xs, stream, torch.cuda.CUDAGraph()
        first = model.initial_state(xs.shape[1])
        self.state = tree_leaves(first)

        def chunk() -> Tensor:
            state, ys = first, []
            for x in xs:
                y, state = model.step(x, state)
                ys.append(y)
            torch._foreach_copy_(self.state, tree_leaves(state))
            return torch.stack(ys)

        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            chunk()
        with torch.cuda.graph(self.graph, stream=stream):
            self.ys = chunk()


class Graphed:
    """An expert's version: one process, CUDA graphs, batches sorted by length, and copies that never block.

    The models' graphs run in series, or with `overlap` on a stream each, a chunk apart.
    """

    def __init__(self, models: Sequence[Any], queries: Sequence[Tensor], size: int, overlap: bool = False) -> None:
        self._queries, self._size, self._overlap = queries, size, overlap
        self._graphs: list[_Graph] = []
        xs, stream = queries[0].new_zeros(CHUNK, size, device="cuda"), torch.cuda.Stream()
        for model in models:
            self._graphs.append(_Graph(model, xs, torch.cuda.Stream() if overlap else stream))
            xs = torch.zeros_like(self._graphs[-1].ys) if overlap else self._graphs[-1].ys
        self._copies = torch.cuda.Stream()
        self._chunks = [-(-len(queries[batch[0]]) // CHUNK) for batch in batches(queries, size, True)]
        last = self._graphs[-1].ys
        self._staging = [torch.empty_like(last) for _ in range(2)]
        # Pinning is slow, so it is done here, outside the timing.
        self._results = torch.empty(sum(self._chunks), *last.shape, dtype=last.dtype, pin_memory=True)
        torch.cuda.synchronize()

    def __call__(self) -> list[Tensor]:
        outputs, done = {}, 0
        self._taken = [torch.cuda.Event() for _ in self._graphs]
        self._copied = [torch.cuda.Event() for _ in self._staging]
        for batch, chunks in zip(batches(self._queries, self._size, True), self._chunks, strict=True):
            inputs = torch.zeros(chunks * CHUNK, self._size, dtype=torch.int64, pin_memory=True)
            padded = pad_sequence([self._queries[i] for i in batch])
            inputs[: len(padded), : len(batch)] = padded
            with torch.cuda.stream(self._graphs[0].stream):
                on_device = inputs.to("cuda", non_blocking=True)
            for c, xs in enumerate(on_device.split(CHUNK)):
                self._chunk(xs, done + c, fresh=c == 0)
            results = self._results[done : done + chunks].flatten(0, 1)
            outputs.update({i: results[: len(self._queries[i]), row] for row, i in enumerate(batch)})
            done += chunks
        torch.cuda.synchronize()
        return [outputs[i] for i in range(len(self._queries))]

    def _chunk(self, xs: Tensor, number: int, fresh: bool) -> None:
        for m, graph in enumerate(self._graphs):
            with torch.cuda.stream(graph.stream):
                if m and self._overlap:
                    graph.stream.wait_stream(self._graphs[m - 1].stream)
                if xs is not graph.xs:
                    graph.xs.copy_(xs)
                if self._overlap:
                    self._taken[m].record()
                    if m + 1 < len(self._graphs):  # The next model must have taken the last chunk's output.
                        graph.stream.wait_event(self._taken[m + 1])
                if fresh:
                    torch._foreach_zero_(graph.state)
                graph.graph.replay()
            xs = graph.ys
        stream, side = self._graphs[-1].stream, number % 2
        with torch.cuda.stream(stream):
            stream.wait_event(self._copied[side])
            self._staging[side].copy_(xs)
        self._copies.wait_stream(stream)
        with torch.cuda.stream(self._copies):
            self._results[number].copy_(self._staging[side], non_blocking=True)
            self._copied[side].record()
