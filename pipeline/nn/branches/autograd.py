"""Tying a replayed call into the caller's autograd graph.

One graph computes all the gradients, so as a rule one node stands for the whole call. But a backward through one
output then visits the other branches' sources too, with no gradient. Where that would show, because it would fire a
hook or free the graph behind an input, each output gets a node with just the edges that it has in the loop.

Such an output is a clone of its node's result, and the clone reports its gradient as it passes. Autograd runs the
newest nodes first, so all the clones report before the first of our nodes runs. That one replays the graph, and the
others collect their shares. Another order is slower, and as right.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepline.nn.results import fresh_copies

if TYPE_CHECKING:
    from stepline.nn.branches.recording import Recording

_SECOND_TIME = "Trying to backward through the graph a second time. Specify retain_graph=True to do so."
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"
_version, _hooks, _is_leaf = attrgetter("_version"), attrgetter("_backward_hooks"), attrgetter("is_leaf")
_retained = torch._C._autograd._get_current_graph_task_keep_graph


class Call:
    """One replay of the forward graph. Autograd's nodes keep it alive, and while it lives its recording is busy."""

    def __init__(self, recording: "Recording", sources: tuple[Tensor, ...]) -> None:
        self.recording, self.sources = recording, sources
        self.spent: set[int] = set()
        """The outputs whose backward has run for the last time."""
        self._versions = list(map(_version, recording.pick_saved(sources)))
        self._task = -1
        self._arrived: dict[int, Tensor] = {}
        self._shares: dict[int, Tensor] = {}

    def outputs(self) -> Sequence[Tensor]:
        recording, sources = self.recording, self.sources
        if not any(map(_hooks, unshared := recording.pick_unshared(sources))) and all(map(_is_leaf, unshared)):
            return _Whole.apply(self, *recording.pick_wanted(sources))
        nodes = [
            _Part.apply(self, index, *[sources[i] for i in reach]) if reach else recording.values[index]
            for index, reach in enumerate(recording.reaches)
        ]
        outputs = [node.clone() for node in nodes]
        for index in recording.differentiable:
            outputs[index].grad_fn.register_hook(partial(_report, weakref.ref(self), index))
        return outputs

    def backward(self, arrived: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """The wanted sources' gradients from those of some outputs, by number. It raises where the loop would."""
        recording = self.recording
        if not self.spent.isdisjoint(arrived):
            raise RuntimeError(_SECOND_TIME)
        if (versions := list(map(_version, recording.pick_saved(self.sources)))) != self._versions:
            changed = {i for i, now, then in zip(recording.saved, versions, self._versions, strict=True) if now != then}
            if any(changed.intersection(recording.saves[index]) for index in arrived):
                raise RuntimeError(f"{_MODIFIED}: an input or a weight of Branches")
        if not _retained():
            self.spent.update(arrived)
        return recording.gradients(arrived, self)

    def arrive(self, index: int, gradient: Tensor | None) -> None:
        if (task := torch._C._current_graph_task_id()) != self._task:
            self._task, self._arrived, self._shares = task, {}, {}  # An earlier backward may have stopped halfway.
        if gradient is not None:
            self._arrived[index] = gradient

    def collect(self, index: int) -> list[Tensor | None]:
        """The gradients that this output's node hands on. A source that several share gets the sum from the first."""
        if self._arrived:
            arrived, self._arrived = self._arrived, {}
            for source, gradient in zip(self.recording.wanted, self.backward(arrived), strict=True):
                if gradient is not None:
                    self._shares[source] = self._shares[source] + gradient if source in self._shares else gradient
        return [self._shares.pop(source, None) for source in self.recording.reaches[index]]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        outputs = fresh_copies(call.recording.values)
        if len(outputs) > len(call.recording.differentiable):
            ctx.mark_non_differentiable(
                *[y for y, reach in zip(outputs, call.recording.reaches, strict=True) if not reach]
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if (call := ctx.call) is None:
            raise RuntimeError(_SECOND_TIME)
        found = call.backward({index: gradient for index, gradient in enumerate(gradients) if gradient is not None})
        if len(call.spent) == len(call.recording.differentiable):
            ctx.call = None
        return None, *found


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, index: int, *_: Tensor) -> Tensor:
        ctx.call, ctx.index = call, index
        ctx.set_materialize_grads(False)
        return call.recording.values[index].detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        return None, None, *_spend(ctx).collect(ctx.index)


def _report(reference: "weakref.ref[Call]", index: int, passed_on: Any, _: Any) -> None:
    if call := reference():
        call.arrive(index, passed_on[0])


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
        raise RuntimeError(_SECOND_TIME)
    if not _retained():
        ctx.call = None
    return call
