"""The CUDA graphs of one signature, at several batch sizes."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.nn import gpu
from stepline.nn.capture_check import CaptureCheck
from stepline.nn.shared.signature import Forward
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.cuda.graphs import CaptureError, GraphCache
from stepline.workers.torch_internals import tensors_in, tree_map_only

_MOST_LAYOUTS = 256
_TRIAL_ROWS = 4


class BatchGraphs:
    """A batch runs on the next size up. The spare rows keep earlier inputs, which are valid and harm no other row."""

    def __init__(self, forward: Forward, tensors: Sequence[Tensor], streams: gpu.Streams, most_rows: int) -> None:
        row = [x[:1].clone() for x in tensors]
        check = CaptureCheck([forward.model], row)
        check.run(forward, row)
        if check.blocker or check.written:
            raise CaptureError(check.blocker or "it writes to its buffers")
        self._guard, self._settings = check.guard, gpu.backend_settings()
        row_bytes = check.bytes + sum(x.nbytes for x in row)
        self.most_rows = min(most_rows, streams.budget // max(row_bytes, 1))
        self.bytes = row_bytes * self.most_rows
        if not self.most_rows:
            raise CaptureError("a graph would hold too much memory")

        streams.pin_workspaces(1)
        with streams.forked(range(1)), streams.on(0):
            inputs = [x.new_empty(self.most_rows, *x.shape[1:]).copy_(x) for x in row]
            model = _faster(forward, _ChannelsLast(forward, check.guard.tensors, streams), inputs, streams)
            examples = {size: [x[:size] for x in inputs] for size in reversed(_batch_sizes(self.most_rows))}
            for example in examples.values():
                model(example)
            streams.empty_cache()
            graphs = streams.graph_cache()
            for size, example in examples.items():
                graphs.capture(size, model, example)
        # Making or dropping a view releases the GIL, which among many threads is slow to come back.
        self._layout = lru_cache(_MOST_LAYOUTS)(partial(_layout, graphs))

    def run(self, columns: Sequence[Any], counts: tuple[int, ...]) -> tuple[list[Any], gpu.Rebuild]:
        """The result's leaves, each split into the calls' rows. The next run overwrites them."""
        graph, targets, pieces, rebuild = self._layout(counts)
        for column, target in zip(columns, targets, strict=True):
            torch.cat(column, out=target)
        graph.replay()
        return pieces, rebuild

    def are_current(self) -> bool:
        """Whether the graphs still do what the model does. It is safe to run them either way."""
        return self._guard.holds() and gpu.backend_settings() == self._settings


class _ChannelsLast(TorchFunctionMode):
    """The model with its convolutions in the layout that tensor cores want. The model itself is not changed.

    Left alone, cuDNN transposes the input, the weight and the output of each convolution, one after the other. Here
    activations stay transposed throughout. Weights are transposed anew at each replay, so that updates show, but on
    a second stream that runs ahead of the layers.
    """

    def __init__(self, forward: Forward, weights: Sequence[Tensor], streams: gpu.Streams) -> None:
        super().__init__()
        self._forward, self._streams = forward, streams
        self._weights = {id(weight) for weight in weights}
        self._transposed: list[Tensor] = []
        self.used = False

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        try:
            with self._streams.forked(range(1, 2)), self:
                result = self._forward(inputs)
        finally:
            self._transposed = []  # Held until now, or the second stream would reuse memory that the first reads.
        return tree_map_only(Tensor, Tensor.contiguous, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1 and id(args[1]) in self._weights and args[0].ndim == 4:
            with self._streams.on(1):
                self._transposed.append(args[1].contiguous(memory_format=torch.channels_last))
            self._streams.wait_for(1)
            args = (args[0].contiguous(memory_format=torch.channels_last), self._transposed[-1], *args[2:])
            self.used = True
        return func(*args, **(kwargs or {}))


def split_result(result: Any, counts: tuple[int, ...]) -> tuple[list[Any], gpu.Rebuild]:
    """For each leaf of the result, None or a view of each call's rows."""
    leaves, rebuild = gpu.flatten(result)
    return [None if leaf is None else leaf[: sum(counts)].split_with_sizes(counts) for leaf in leaves], rebuild


def _layout(graphs: GraphCache[Any], counts: tuple[int, ...]) -> tuple[Any, ...]:
    """The graph for calls with these numbers of rows, and the views of its inputs and outputs that they use."""
    graph = graphs.fitting(sum(counts))
    return graph.graph, [x[: sum(counts)] for x in graph.input], *split_result(graph.output, counts)


def _faster(forward: Forward, other: _ChannelsLast, inputs: list[Tensor], streams: gpu.Streams) -> Callable[..., Any]:
    """`other`, if it gives the model's results in less time, and otherwise the model."""
    trial = [x[:_TRIAL_ROWS] for x in inputs]
    try:
        found, expected = (tensors_in(model(trial)) for model in (other, forward))
    except RuntimeError:  # A `view` may need the usual layout, for example.
        return forward
    if gpu.is_deterministic() or not (other.used and _agree(found, expected, forward.precision(expected))):
        return forward
    graphs = {model: streams.capture(partial(model, trial), pure=True) for model in (forward, other)}
    return min(graphs, key=lambda model: streams.seconds(graphs[model][0].replay))


def _agree(found: list[Tensor], expected: list[Tensor], precision: torch.dtype) -> bool:
    """Other kernels may use TF32. Their rounding can flip an argmax near a tie, but hardly a quarter of them."""
    limit = tolerance(coarsest(precision, torch.float16))
    return all(
        row_distances([a], [b]).max() <= limit if a.is_floating_point() else (a != b).float().mean() < 0.25
        for a, b in zip(found, expected, strict=True)
    )


def _batch_sizes(most: int) -> list[int]:
    """1 to 6, 8, 10, 12, 16, 20 and so on, so that less than a quarter of a batch is spare."""
    steps = {base << shift for base in (1, 3, 5) for shift in range(most.bit_length())}
    return sorted(size for size in steps | {most} if size <= most)
