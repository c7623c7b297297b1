"""Tying a replayed call into the caller's autograd graph.

Each output gets a node of its own, with edges to just the tensors that it depends on in the loop. So a backward
through one output leaves the other branches, and whatever feeds them, alone.

Yet one graph computes all the gradients. An output is a clone of its node's result, and the clone reports its
gradient as it passes. Autograd runs the newest nodes first, so all the clones report before the first of our nodes
runs; that one replays the graph, and the others collect their shares. Another order is slower, and as right.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from stepline.nn.branches.recording import Recording


class Call:
    """One replay of the forward graph. Autograd's nodes keep it alive, and while it lives its recording is busy."""

    def __init__(self, recording: "Recording", sources: list[Tensor]) -> None:
        self.recording, self.sources = recording, sources
        self._task = -1
        self._arrived: dict[int, Tensor] = {}
        self._shares: dict[int, Tensor] = {}

    def outputs(self) -> list[Tensor]:
        recording, sources = self.recording, self.sources
        nodes = [
            _Output.apply(self, index, *[sources[i] for i in reach]) if reach else recording.values[index]
            for index, reach in enumerate(recording.reaches)
        ]
        outputs = [node.clone() for node in nodes]
        if len(recording.differentiable) > 1:
            for index in recording.differentiable:
                outputs[index].grad_fn.register_hook(partial(_report, weakref.ref(self), index))
        return outputs

    def arrive(self, index: int, gradient: Tensor | None) -> None:
        if (task := torch._C._current_graph_task_id()) != self._task:
            self._task, self._arrived, self._shares = task, {}, {}  # An earlier backward may have stopped halfway.
        if gradient is not None:
            self._arrived[index] = gradient

    def collect(self, index: int) -> list[Tensor | None]:
        """The gradients that this output's node hands on. A source that several share gets the sum from the first."""
        if self._arrived:
            arrived, self._arrived = self._arrived, {}
            for source, gradient in self.recording.gradients(arrived, self).items():
                if gradient is not None:
                    self._shares[source] = self._shares[source] + gradient if source in self._shares else gradient
        return [self._shares.pop(source, None) for source in self.recording.reaches[index]]


def _report(reference: "weakref.ref[Call]", index: int, passed_on: Any, _: Any) -> None:
    if call := reference():
        call.arrive(index, passed_on[0])


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, index: int, *_: Tensor) -> Tensor:
        ctx.call, ctx.index = call, index
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[call.sources[i] for i in call.recording.saves[index]])
        return call.recording.values[index].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # Raises, as the loop would, if one of them was changed in place.
        call = _spend(ctx)
        if len(call.recording.differentiable) == 1:
            call.arrive(ctx.index, gradient)
        return None, None, *call.collect(ctx.index)


def differentiate(
    outputs: Sequence[Any], leaves: Sequence[Tensor], gradients: Sequence[Any], sources: Sequence[Tensor], call: Call
) -> Sequence[Tensor | None]:
    """Backward through a capture's own autograd graph, eagerly. Its `leaves` stand for the caller's `sources`."""
    pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None and y.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    outputs, gradients = zip(*pairs, strict=True)
    if not torch.is_grad_enabled():
        return torch.autograd.grad(outputs, leaves, gradients, retain_graph=True, allow_unused=True)
    seeds = [gradient.detach().requires_grad_() for gradient in gradients]
    found = torch.autograd.grad(outputs, leaves, seeds, create_graph=True, allow_unused=True)
    return _Gradients.apply(call, found, [*leaves, *seeds], *sources, *gradients)


class _Gradients(torch.autograd.Function):
    """Gradients made with `create_graph=True`, as a function of the caller's tensors instead of their stand-ins."""

    @staticmethod
    def forward(ctx: Any, call: Call, found: Sequence[Any], leaves: list[Tensor], *sources: Tensor) -> Any:
        ctx.call, ctx.inner = call, (found, leaves, sources)
        ctx.set_materialize_grads(False)
        return tuple(None if gradient is None else gradient.clone() for gradient in found)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call, (found, leaves, sources) = _spend(ctx), ctx.inner
        with call.recording.streams:
            return None, None, None, *differentiate(found, leaves, gradients, sources, call)


def _spend(ctx: Any) -> Call:
    """The node's call, which the node lets go of unless the caller retains the graph."""
    if (call := ctx.call) is None:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True to do so.")
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.call = None
    return call
