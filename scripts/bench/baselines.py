"""What stock PyTorch gives for a chain of step models. Each runner maps queries on the host to outputs on the host."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle, product
from typing import Any, Self, TypeVar

import torch
from matrix_rows import Row
from timing import DEVICE, gpu_seconds
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves

T = TypeVar("T")

CHUNK = 16
BATCH_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
_TRIAL_SECONDS = 0.03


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


def whole_sequences(models: Sequence[Any], queries: Sequence[Tensor], size: int) -> list[Tensor]:
    """Models that have `steps`, called once on each batch of queries sorted by length. No copy blocks."""
    outputs, pending, copies = {}, [], torch.cuda.Stream()
    for batch in batches(queries, size, by_length=True):
        xs = pad_sequence([queries[i] for i in batch]).pin_memory().to("cuda", non_blocking=True)
        for model in models:
            xs, _ = model.steps(xs, model.initial_state(len(batch)))
        pending.append(xs)  # Its memory must not be reused before the copy.
        copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copies):
            padded = xs.to("cpu", non_blocking=True)
        outputs.update({i: padded[: len(queries[i]), row] for row, i in enumerate(batch)})
    torch.cuda.synchronize()
    return [outputs[i] for i in range(len(queries))]


def capture(work: Callable[[], T], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, T]:
    """Run `work` once to warm it up, and then record it. Returns the graph, and what each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin(capture_error_mode="relaxed")
        result = work()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph, result


class _Graph:
    """A chunk of one model's steps, from `xs` to `ys`: in one call if the model has `steps`."""

    def __init__(self, model: Any, xs: Tensor, stream: torch.cuda.Stream) -> None:
        self.xs, self.stream = xs, stream
        first = model.initial_state(xs.shape[1])
        self.state = tree_leaves(first)

        def one_by_one(xs: Tensor, state: Any) -> tuple[Tensor, Any]:
            ys = []
            for x in xs:
                y, state = model.step(x, state)
                ys.append(y)
            return torch.stack(ys), state

        def chunk() -> Tensor:
            ys, state = getattr(model, "steps", one_by_one)(xs, first)
            moved = [(old, new) for old, new in zip(self.state, tree_leaves(state), strict=True) if old is not new]
            torch._foreach_copy_(*zip(*moved, strict=True))
            return ys

        self.graph, self.ys = capture(chunk, stream)


class Graphed:
    """An expert's version: one process, CUDA graphs, batches sorted by length, and copies that never block.

    The models' graphs run in series, or with `overlap` on a stream each, a chunk apart.
    """

    def __init__(
        self, models: Sequence[Any], queries: Sequence[Tensor], size: int, overlap: bool = False, chunk: int = CHUNK
    ) -> None:
        self.size, self.chunk, self._queries, self._overlap = size, chunk, queries, overlap
        self._graphs: list[_Graph] = []
        xs, stream = queries[0].new_zeros(chunk, size, device="cuda"), torch.cuda.Stream()
        for model in models:
            self._graphs.append(_Graph(model, xs, torch.cuda.Stream() if overlap else stream))
            xs = torch.zeros_like(self._graphs[-1].ys) if overlap else self._graphs[-1].ys
        self._copies = torch.cuda.Stream()
        self._chunks = [-(-longest // chunk) for longest in sorted((q.numel() for q in queries), reverse=True)[::size]]
        self._staging = [torch.empty_like(self._graphs[-1].ys) for _ in range(2)]
        self._taken = [torch.cuda.Event() for _ in self._graphs]
        self._copied = [torch.cuda.Event() for _ in self._staging]
        torch.cuda.synchronize()

    def estimate(self) -> float:
        """A whole run's seconds, from a few chunks. Every chunk takes as long."""
        xs, result = torch.randint_like(self._graphs[0].xs, 2), _pinned(1, self._staging[0])[0]

        def seconds(chunks: int) -> float:
            sides = cycle((0, 1))
            return chunks * gpu_seconds(lambda: self._chunk(xs, result, next(sides), fresh=False), chunks)

        seconds(1)
        one = seconds(1)
        more = math.ceil(_TRIAL_SECONDS / one)
        # The difference leaves out filling and draining the streams.
        return (seconds(1 + more) - one) / more * sum(self._chunks)

    def prepare(self) -> Self:
        """Call before a run. Pinning is slow, so it stays outside the timing."""
        self._inputs = _pinned(sum(self._chunks), self._graphs[0].xs).zero_()
        self._results = _pinned(sum(self._chunks), self._staging[0])
        return self

    def __call__(self) -> list[Tensor]:
        outputs, done = {}, 0
        for batch, chunks in zip(batches(self._queries, self.size, True), self._chunks, strict=True):
            inputs, padded = self._inputs[done : done + chunks], pad_sequence([self._queries[i] for i in batch])
            inputs.flatten(0, 1)[: len(padded), : len(batch)] = padded
            with torch.cuda.stream(self._graphs[0].stream):
                on_device = inputs.to("cuda", non_blocking=True)
            for number, xs in enumerate(on_device, done):
                self._chunk(xs, self._results[number], number % 2, fresh=number == done)
            results = self._results[done : done + chunks].flatten(0, 1)
            outputs.update({i: results[: self._queries[i].numel(), row] for row, i in enumerate(batch)})
            done += chunks
        torch.cuda.synchronize()
        return [outputs[i] for i in range(len(self._queries))]

    def _chunk(self, xs: Tensor, result: Tensor, side: int, fresh: bool) -> None:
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
        stream = self._graphs[-1].stream
        with torch.cuda.stream(stream):
            stream.wait_event(self._copied[side])
            self._staging[side].copy_(xs)
        self._copies.wait_stream(stream)
        with torch.cuda.stream(self._copies):
            result.copy_(self._staging[side], non_blocking=True)
            self._copied[side].record()


def models_of(row: Row) -> list[Any]:
    factory, arguments = row.models(for_baseline=True)
    return [factory(**args).to(DEVICE, getattr(torch, row.dtype)) for args in arguments]


def best_graphs(
    models: Sequence[Any], queries: Sequence[Tensor], row: Row, overlap: bool, chunks: Sequence[int] | None = None
) -> tuple[Graphed, str]:
    """Graphs at the row's slots, or else at the best batch size, ready to run."""
    wide = [size for size in BATCH_SIZES if size <= max(256, len(queries) / 2)]
    sizes = [row.slots] if row.slots else wide[-4:] if row.architecture else wide[2:]
    chunks = chunks or ((4, 8, CHUNK) if row.lengths[1] < 100 else (CHUNK,))
    choices = (Graphed(models, queries, size, overlap, chunk) for size, chunk in product(sizes, chunks))
    best = min(choices, key=Graphed.estimate)
    return best.prepare(), f"batch {best.size}, chunk {best.chunk}"


def _pinned(count: int, like: Tensor) -> Tensor:
    return torch.empty(count, *like.shape, dtype=like.dtype, pin_memory=True)
