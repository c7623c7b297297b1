"""A forward and a backward CUDA graph of the branches, and how a replay joins the caller's autograd graph.

One graph computes all the gradients, so as a rule one autograd node represents the whole call. But a backward through
one output then visits the other branches' sources too, with no gradient. Where that would fire a hook, or free the
graph behind an input, each output gets a node with just the edges that it has in the loop.

Such an output is a clone of its node's result, with a hook that reports its gradient. Autograd runs the newest nodes
first, so all the clones report before the first of our nodes runs. That one replays the graph, and the others collect
their shares. Any other order is slower, but gives the same gradients.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from stepline.nn import gpu
from stepline.nn.branches.context import CaptureContext, Rewrite
from stepline.workers import torch_internals
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.torch_internals import backward_retains_graph, gradient_hooks, tree_leaves, version_counter

_SECOND_TIME = "Trying to backward through the graph a second time. Specify retain_graph=True to do so."
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"
_is_leaf = attrgetter("is_leaf")


class BranchGraphs:
    """One candidate's graphs, with the copies that make them safe to call. Hold its streams while you use it.

    Outputs and sources go by number. `differentiable` lists the outputs that have a gradient, `wanted` the sources
    that get one, `saved` those that backward reads, and `unshared` those that only some of the outputs reach.
    """

    def __init__(self, context: CaptureContext, rewrite: Rewrite | None) -> None:
        self.streams, self.reaches, self.saves = context.streams, context.reaches, context.saves
        self.differentiable = [index for index, reach in enumerate(self.reaches) if reach]
        self._inputs, self._held = context.inputs, context.held
        self.wanted = sorted(set().union(*self.reaches))
        self.saved = sorted(set().union(*self.saves))
        unshared = [i for i in self.wanted if not all(i in self.reaches[j] for j in self.differentiable)]
        self.pick_wanted, self.pick_saved, self.pick_unshared = map(_picker, (self.wanted, self.saved, unshared))
        self._call: weakref.ref[_ForwardPass] | None = None
        with self.streams.forked(range(1)), self.streams.on(0):
            self._warm_up(context, rewrite)
            self._forward, (result, self._leaves) = self.streams.capture(
                lambda: context.run(rewrite), pure=not (context.draws or self.differentiable)
            )
            self._outputs, self._rebuild = gpu.flatten(result)
            self.values = [output.detach() for output in self._outputs]
            if self.differentiable:
                self._backward, self._gradients = self.streams.capture(
                    lambda: self._differentiate(self._outputs, self._leaves), pure=False
                )

    @property
    def busy(self) -> bool:
        """Whether an earlier call's backward may still need the activations, which a replay would overwrite."""
        return self._call is not None and self._call() is not None

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        self._replay(inputs)
        outputs: Sequence[Tensor]
        if self.differentiable:
            call = _ForwardPass(self, (*inputs, *self._held))
            self._call = weakref.ref(call)
            outputs = call.outputs()
        else:
            outputs = gpu.clones(self.values)
        return self._rebuild(outputs)

    def gradients(self, arrived: dict[int, Tensor], call: "_ForwardPass") -> Sequence[Tensor | None]:
        """The gradients of the call's wanted sources from those of its outputs, which come by number."""
        with self.streams:
            if len(arrived) == len(self.differentiable) and not _needs_eager_backward(arrived):
                return self._replay_backward(list(map(arrived.__getitem__, self.differentiable)))
            # The capture's own autograd graph is alive, and the replay has filled its saved tensors.
            wanted = sorted(set().union(*(self.reaches[index] for index in arrived)))
            outputs, leaves = [self._outputs[i] for i in arrived], [self._leaves[i] for i in wanted]
            found = _differentiate_eagerly(
                outputs, leaves, list(arrived.values()), [call.sources[i] for i in wanted], call
            )
            return list(map(dict(zip(wanted, found, strict=True)).get, self.wanted))

    def sample(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the gradients for fixed random gradients of the outputs."""
        self._replay(inputs)
        outputs = gpu.clones(self.values)
        return outputs, self._replay_backward(self._random_gradients()) if self.differentiable else []

    def seconds(self, inputs: Sequence[Tensor]) -> float:
        return self.streams.seconds(lambda: self(inputs)) + self.backward_seconds(bare=False)

    def backward_seconds(self, *, bare: bool) -> float:
        """With `bare`, the time of the replay alone, without the copies around it."""
        if not self.differentiable:
            return 0
        gradients = self._random_gradients()
        return self.streams.seconds(self._backward.replay if bare else lambda: self._replay_backward(gradients))

    def _replay(self, inputs: Sequence[Tensor]) -> None:
        _copy(self._inputs, [x.detach() if x.requires_grad else x for x in inputs])
        self._forward.replay()

    def _replay_backward(self, gradients: list[Tensor]) -> list[Tensor]:
        _copy(self._output_gradients, gradients)
        self._backward.replay()
        return gpu.clones(self._gradients)

    def _warm_up(self, context: CaptureContext, rewrite: Rewrite | None) -> None:
        result, leaves = context.run(rewrite)
        outputs = tree_leaves(result)
        self._output_gradients = [torch.zeros_like(outputs[index]) for index in self.differentiable]
        if self.differentiable:
            self._differentiate(outputs, leaves)

    def _differentiate(self, outputs: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
        outputs, leaves = [outputs[i] for i in self.differentiable], [leaves[i] for i in self.wanted]
        # The graph is retained, so that backward overwrites no activation and can run twice.
        with gpu.autocast(self.streams.device, None):
            gradients = torch.autograd.grad(outputs, leaves, self._output_gradients, retain_graph=True)
        if any(gradient.layout is not torch.strided for gradient in gradients):
            raise CaptureError("it has sparse gradients")
        # Autograd keeps a gradient that is laid out as its parameter, and would copy any other at each call.
        pairs = zip(gradients, leaves, strict=True)
        return [g if g.stride() == leaf.stride() else torch.empty_like(leaf).copy_(g) for g, leaf in pairs]

    def _random_gradients(self) -> list[Tensor]:
        generator = torch.Generator(self.streams.device).manual_seed(0)
        return [torch.empty_like(seed).normal_(generator=generator) for seed in self._output_gradients]


class _ForwardPass:
    """One replay of the forward graph. Autograd's nodes keep it alive, and while it lives its graphs are busy."""

    def __init__(self, graphs: BranchGraphs, sources: tuple[Tensor, ...]) -> None:
        self.graphs, self.sources = graphs, sources
        self.finished: set[int] = set()
        """The outputs whose backward has run for the last time."""
        self._versions = list(map(version_counter, graphs.pick_saved(sources)))
        self._task = -1
        self._arrived: dict[int, Tensor] = {}
        self._shares: dict[int, Tensor] = {}

    def outputs(self) -> Sequence[Tensor]:
        graphs, sources = self.graphs, self.sources
        if not any(map(gradient_hooks, unshared := graphs.pick_unshared(sources))) and all(map(_is_leaf, unshared)):
            return _WholeCall.apply(self, *graphs.pick_wanted(sources))
        nodes = [
            _OneOutput.apply(self, index, *[sources[i] for i in reach]) if reach else graphs.values[index]
            for index, reach in enumerate(graphs.reaches)
        ]
        outputs = [node.clone() for node in nodes]
        for index in graphs.differentiable:
            outputs[index].grad_fn.register_hook(partial(_report, weakref.ref(self), index))
        return outputs

    def backward(self, arrived: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """The wanted sources' gradients, from those of some outputs. It raises where the loop would."""
        graphs = self.graphs
        if not self.finished.isdisjoint(arrived):
            raise RuntimeError(_SECOND_TIME)
        if (versions := list(map(version_counter, graphs.pick_saved(self.sources)))) != self._versions:
            changed = {i for i, now, then in zip(graphs.saved, versions, self._versions, strict=True) if now != then}
            if any(changed.intersection(graphs.saves[index]) for index in arrived):
                raise RuntimeError(f"{_MODIFIED}: an input or a weight of Branches")
        if not backward_retains_graph():
            self.finished.update(arrived)
        return graphs.gradients(arrived, self)

    def arrive(self, index: int, gradient: Tensor | None) -> None:
        if (task := torch_internals.backward_pass_id()) != self._task:
            self._task, self._arrived, self._shares = task, {}, {}  # An earlier backward may have stopped halfway.
        if gradient is not None:
            self._arrived[index] = gradient

    def collect(self, index: int) -> list[Tensor | None]:
        """The gradients that this output's node hands on. A source that several share gets the sum from the first."""
        if self._arrived:
            arrived, self._arrived = self._arrived, {}
            for source, gradient in zip(self.graphs.wanted, self.backward(arrived), strict=True):
                if gradient is not None:
                    self._shares[source] = self._shares[source] + gradient if source in self._shares else gradient
        return [self._shares.pop(source, None) for source in self.graphs.reaches[index]]


class _WholeCall(torch.autograd.Function):
    """One autograd node for all the outputs."""

    @staticmethod
    def forward(ctx: Any, call: _ForwardPass, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        outputs = gpu.clones(call.graphs.values)
        if len(outputs) > len(call.graphs.differentiable):
            ctx.mark_non_differentiable(
                *[y for y, reach in zip(outputs, call.graphs.reaches, strict=True) if not reach]
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if (call := ctx.call) is None:
            raise RuntimeError(_SECOND_TIME)
        found = call.backward({index: gradient for index, gradient in enumerate(gradients) if gradient is not None})
        if len(call.finished) == len(call.graphs.differentiable):
            ctx.call = None
        return None, *found


class _OneOutput(torch.autograd.Function):
    """An autograd node for a single output."""

    @staticmethod
    def forward(ctx: Any, call: _ForwardPass, index: int, *_: Tensor) -> Tensor:
        ctx.call, ctx.index = call, index
        ctx.set_materialize_grads(False)
        return call.graphs.values[index].detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        return None, None, *_take_call(ctx).collect(ctx.index)


def _report(reference: "weakref.ref[_ForwardPass]", index: int, passed_on: Any, _: Any) -> None:
    if call := reference():
        call.arrive(index, passed_on[0])


def _differentiate_eagerly(
    outputs: Sequence[Any],
    leaves: Sequence[Tensor],
    gradients: Sequence[Any],
    sources: Sequence[Tensor],
    call: _ForwardPass,
) -> Sequence[Tensor | None]:
    """Backward through a capture's own autograd graph, eagerly. Its `leaves` correspond to the caller's `sources`."""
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
    """Gradients made with `create_graph=True`, as a function of the caller's tensors instead of their proxies."""

    @staticmethod
    def forward(ctx: Any, call: _ForwardPass, found: Sequence[Any], leaves: list[Tensor], *sources: Tensor) -> Any:
        ctx.call, ctx.inner = call, (found, leaves, sources)
        ctx.set_materialize_grads(False)
        return tuple(None if gradient is None else gradient.clone() for gradient in found)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call, (found, leaves, sources) = _take_call(ctx), ctx.inner
        with call.graphs.streams:
            return None, None, None, *_differentiate_eagerly(found, leaves, gradients, sources, call)


def _take_call(ctx: Any) -> _ForwardPass:
    """The node's forward pass, which the node drops unless the caller retains the graph."""
    if (call := ctx.call) is None:
        raise RuntimeError(_SECOND_TIME)
    if not backward_retains_graph():
        ctx.call = None
    return call


def _picker(indices: list[int]) -> Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]:
    """An `itemgetter` that gives a tuple, also for one index or none."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(values[0])
    else:
        torch_internals.foreach_copy(targets, values)


def _needs_eager_backward(gradients: dict[int, Tensor]) -> bool:
    """Whether this backward is itself being differentiated, or vectorised."""
    return (
        torch.is_grad_enabled()
        or torch_internals.in_function_transform()
        or any(map(torch_internals.is_vectorized, gradients.values()))
    )
