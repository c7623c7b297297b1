"""A run of small operations between two large ones, which Inductor can turn into a kernel or two.

Pieces are compiled rather than whole steps, since a model's layers are alike: a deep model has only a few distinct
pieces. Each is a shared library in the cache, which loads in a millisecond and holds for any batch size.
"""

import copyreg
import hashlib
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepline.workers.compile.graph import Body, Node, Scope, scan, substituted
from stepline.workers.torch_internals import Operator, load_compiled

# Compiled kernels count in 32 bits, and load 16 bytes at a time.
_MOST_ELEMENTS, _ALIGNMENT = 2**31 - 1, 16


def _operator(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


copyreg.pickle(Operator, lambda op: (_operator, (str(op),)))


class Piece:
    """A function of tensors. It is interpreted until `load` gives it its compiled form.

    With `states`, it is the body of a loop, unrolled for `steps` steps. Its inputs are then as `scan` gives them.
    """

    def __init__(
        self, inputs: list[Node], nodes: list[Node], outputs: list[Node], states: int = 0, steps: int = 1
    ) -> None:
        copies = {node: Node(shape=node.shape, dtype=node.dtype, number=i) for i, node in enumerate(inputs)}

        def copy(node: Node) -> Node:
            if node not in copies:
                args, kwargs = substituted((node.args, node.kwargs), copy)
                copies[node] = replace(node, args=args, kwargs=kwargs, number=len(copies))
            return copies[node]

        self._body = Body(list(copies.values()), [*map(copy, nodes)], [*map(copy, outputs)])
        self.nodes = list(copies.values())
        """Its own copy of the graph, numbered from 0, so that equal pieces of different layers read the same."""
        self.states, self.steps = states, steps
        self._timed = sum(node.constant is None for node in inputs[states:]) if states else 0
        self.operations = steps * sum(node.op is not operator.getitem for node in nodes)
        self.most_rows = _MOST_ELEMENTS // (
            steps * max(node.row_bytes // node.dtype.itemsize for node in self.nodes if node.shape is not None)
        )
        self.compiled: Any = None

    @cached_property
    def text(self) -> str:
        lines = (f"{each} = {each.op}{each.args}{each.kwargs}: {each.dtype}{each.shape}" for each in self.nodes)
        return "\n".join(
            [f"{self.steps} steps, {self.states} states, {self._timed} timed", *lines, f"return {self._body.outputs}"]
        )

    def file_name(self, machine: str) -> str:
        return hashlib.sha256(f"{machine}\n{self.text}".encode()).hexdigest()[:32] + ".so"

    def input_types(self) -> list[tuple[Node, int]]:
        """Each input's type for one step, and the number of steps that lie end to end in it."""
        timed = range(self.states, self.states + self._timed)
        return [(node, self.steps if i in timed else 1) for i, node in enumerate(self._body.inputs)]

    def load(self, library: Path, device: torch.device) -> None:
        self.compiled = load_compiled(library, device)

    def __call__(self, scope: Scope, values: list[Tensor]) -> Sequence[Tensor]:
        if self.compiled is None or scope.rows > self.most_rows:
            return self.interpret(scope, values)
        return self.compiled([_packed(value) for value in values])

    def interpret(self, scope: Scope, values: list[Tensor]) -> list[Tensor]:
        if self.steps == 1:
            return self._body(scope, values)
        first, last = self.states, self.states + self._timed
        return scan([(self._body, 1)] * self.steps, scope, values[:first], values[first:last], values[last:])


def _packed(tensor: Tensor) -> Tensor:
    """As a compiled piece reads it. It checks nothing itself."""
    is_ready = tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)
