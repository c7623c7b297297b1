"""The branches, run side by side on fixed memory, as a capture needs them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepline.nn import gpu
from stepline.nn.audit import Audit, address
from stepline.nn.branches.loop import Loop, join
from stepline.nn.branches.rewrite import NOTHING, Script
from stepline.nn.branches.swap import Operation, Swap
from stepline.workers.cuda.graphs import CaptureError


class Rig:
    """Runs on stand-ins: copies of the inputs, and aliases of the modules' tensors with autograd nodes of their own.

    So no run here fires a hook on a parameter, or meets a node that DistributedDataParallel has tied to a stream.
    """

    def __init__(self, loop: Loop, inputs: Sequence[Tensor], audit: Audit, streams: gpu.Streams, lanes: list[int]):
        self._loop, self._lanes = loop, lanes
        self.streams, self.draws = streams, audit.draws
        self.held = audit.watch.tensors
        streams.prepare(1 + max(lanes))
        with streams.forked(range(1)), streams.on(0):
            self.inputs = [x.detach().clone() for x in inputs]
            self.sources = [*self.inputs, *self.held]
            self._trainable = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (*inputs, *self.held)]
            self.traces: list[list[Operation]] = [[] for _ in lanes]
            self._survey()

    def run(self, script: Script, *, trace: bool = False) -> tuple[Any, list[Tensor]]:
        """The branches' result, and a leaf for each source. Call it on stream 0."""
        leaves = [x.data.requires_grad_(wanted) for x, wanted in zip(self.sources, self._trainable, strict=True)]
        # Autograd wants a leaf's gradient to come from the leaf's own stream. The alias brings it back there.
        stand_ins = {
            id(source): torch.ops.aten.alias(leaf) if leaf.requires_grad else leaf
            for source, leaf in zip(self.sources, leaves, strict=True)
        }
        edits = script.begin(stand_ins)
        outputs = []
        with self.streams.forked(range(1, 1 + max(self._lanes))):
            for index, (module, x) in enumerate(self._loop.pairs(self.inputs)):
                swap = Swap(self.sources, stand_ins, edits.get(index, {}), self.traces[index] if trace else None)
                with self.streams.on(self._lanes[index]):
                    outputs.append(swap.run(module, x))
        return join(outputs, self._loop.dim), leaves

    def _survey(self) -> None:
        """Trace the operations, and learn how autograd ties each output to the sources."""
        result, leaves = self.run(NOTHING, trace=True)
        numbers = {id(leaf): index for index, leaf in enumerate(leaves)}
        self.reaches: list[list[int]] = []
        """For each output, the numbers of the sources that it passes gradients to."""
        self.saves: list[list[int]] = []
        """For each output, those of the sources that must not change before its backward."""
        for output in tree_leaves(result):
            nodes = _nodes_behind(output)
            reached = {id(node.variable) for node in nodes if node.name() == "torch::autograd::AccumulateGrad"}
            if not reached <= numbers.keys():
                raise CaptureError("it passes a parameter to a custom autograd function, or makes one of its own")
            saved = {address(tensor) for node in nodes for tensor in _saved_by(node)}
            self.reaches.append(sorted(numbers[leaf] for leaf in reached))
            self.saves.append([index for index, source in enumerate(self.sources) if address(source) in saved])


def _nodes_behind(output: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    todo = [output.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in nodes:
            nodes.add(node)
            todo += [parent for parent, _ in node.next_functions]
    return nodes


def _saved_by(node: Any) -> list[Tensor]:
    values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
