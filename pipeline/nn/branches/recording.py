"""A forward and a backward graph of the branches, with the copies that make them safe to call."""

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepline.nn import gpu
from stepline.nn.branches.autograd import Call, differentiate
from stepline.nn.branches.rewrite import Script
from stepline.nn.branches.rig import Rig
from stepline.nn.results import flatten, fresh_copies
from stepline.workers.cuda.graphs import CaptureError


class Recording:
    """Use it during a turn on its streams."""

    def __init__(self, rig: Rig, script: Script) -> None:
        self.streams, self.reaches, self.saves = rig.streams, rig.reaches, rig.saves
        self.differentiable = [index for index, reach in enumerate(self.reaches) if reach]
        self._inputs, self._held = rig.inputs, rig.held
        self.wanted = sorted(set().union(*self.reaches))
        self.saved = sorted(set().union(*self.saves))
        unshared = [i for i in self.wanted if not all(i in self.reaches[j] for j in self.differentiable)]
        self.pick_wanted, self.pick_saved, self.pick_unshared = map(_picker, (self.wanted, self.saved, unshared))
        self._call: weakref.ref[Call] | None = None
        with self.streams.forked(range(1)), self.streams.on(0):
            self._warm_up(rig, script)
            self._forward, (result, self._leaves) = self.streams.capture(
                lambda: rig.run(script), pure=not (rig.draws or self.differentiable)
            )
            self._outputs, self._rebuild = flatten(result)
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
            call = Call(self, (*inputs, *self._held))
            self._call = weakref.ref(call)
            outputs = call.outputs()
        else:
            outputs = fresh_copies(self.values)
        return self._rebuild(outputs)

    def gradients(self, arrived: dict[int, Tensor], call: Call) -> Sequence[Tensor | None]:
        """The gradients of the call's wanted sources from those of its outputs, which come by number."""
        with self.streams:
            if len(arrived) == len(self.differentiable) and not _beyond_a_graph(arrived):
                return self._replay_backward(list(map(arrived.__getitem__, self.differentiable)))
            # The capture's own autograd graph is alive, and the replay has filled its saved tensors.
            wanted = sorted(set().union(*(self.reaches[index] for index in arrived)))
            outputs, leaves = [self._outputs[i] for i in arrived], [self._leaves[i] for i in wanted]
            found = differentiate(outputs, leaves, list(arrived.values()), [call.sources[i] for i in wanted], call)
            return list(map(dict(zip(wanted, found, strict=True)).get, self.wanted))

    def sample(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the gradients for fixed random gradients of the outputs."""
        self._replay(inputs)
        outputs = fresh_copies(self.values)
        return outputs, self._replay_backward(self._noise()) if self.differentiable else []

    def seconds(self, inputs: Sequence[Tensor]) -> float:
        return self.streams.seconds(lambda: self(inputs)) + self.backward_seconds(bare=False)

    def backward_seconds(self, *, bare: bool) -> float:
        if not self.differentiable:
            return 0
        noise = self._noise()
        return self.streams.seconds(self._backward.replay if bare else lambda: self._replay_backward(noise))

    def _replay(self, inputs: Sequence[Tensor]) -> None:
        _copy(self._inputs, [x.detach() if x.requires_grad else x for x in inputs])
        self._forward.replay()

    def _replay_backward(self, gradients: list[Tensor]) -> list[Tensor]:
        _copy(self._seeds, gradients)
        self._backward.replay()
        return fresh_copies(self._gradients)

    def _warm_up(self, rig: Rig, script: Script) -> None:
        result, leaves = rig.run(script)
        outputs = tree_leaves(result)
        self._seeds = [torch.zeros_like(outputs[index]) for index in self.differentiable]
        if self.differentiable:
            self._differentiate(outputs, leaves)

    def _differentiate(self, outputs: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
        outputs, leaves = [outputs[i] for i in self.differentiable], [leaves[i] for i in self.wanted]
        # Retained, so that backward overwrites no activation, and can run twice.
        with gpu.autocast(self.streams.device, None):
            gradients = torch.autograd.grad(outputs, leaves, self._seeds, retain_graph=True)
        if any(gradient.layout is not torch.strided for gradient in gradients):
            raise CaptureError("it has sparse gradients")
        # Autograd keeps a gradient that is laid out as its parameter, and would copy any other at each call.
        pairs = zip(gradients, leaves, strict=True)
        return [g if g.stride() == leaf.stride() else torch.empty_like(leaf).copy_(g) for g, leaf in pairs]

    def _noise(self) -> list[Tensor]:
        generator = torch.Generator(self.streams.device).manual_seed(0)
        return [torch.empty_like(seed).normal_(generator=generator) for seed in self._seeds]


def _picker(indices: list[int]) -> Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]:
    """An `itemgetter` that gives a tuple, also for one index or none."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(values[0])
    else:
        torch._foreach_copy_(targets, values)


def _beyond_a_graph(gradients: dict[int, Tensor]) -> bool:
    """Whether this backward is itself being differentiated, or vectorised."""
    return (
        torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or any(map(torch._C._functorch.is_legacy_batchedtensor, gradients.values()))
    )
