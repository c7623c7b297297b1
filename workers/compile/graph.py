"""A traced step as a graph of operations, and an interpreter for it.

The graph holds for any number of rows, since a size that depends on the batch is kept as a formula. So the same nodes
can run on one step of a batch, or on many steps laid end to end.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import prod
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_numbers = count()


@dataclass(frozen=True)
class Size:
    """`per_row * rows + fixed`"""

    per_row: int
    fixed: int = 0


ROWS = Size(1)


@dataclass(eq=False, repr=False)
class Node:
    """One value of a step: an input, a constant, or the result of an operation."""

    op: Any = None
    """An ATen operator, `operator.getitem`, or the name of a method of `Layers`."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int | Size, ...] | None = None
    """None for an operation with several results, which `getitem` nodes take apart."""
    dtype: torch.dtype = torch.uint8
    constant: Tensor | None = None
    is_free: bool = False
    """A view, or a tensor made from nothing but the batch size. It is never stored: each reader makes its own."""
    is_fusible: bool = False
    """Inductor may join it with its neighbours into one kernel."""
    line: str = ""
    """The line of the user's code that made it, for messages."""
    number: int = field(default_factory=lambda: next(_numbers))
    """Nodes are numbered in the order in which they ran."""

    def __repr__(self) -> str:
        return f"v{self.number}"

    @property
    def operands(self) -> list["Node"]:
        return [*_nodes_in(self.args), *_nodes_in(self.kwargs.values())]

    @cached_property
    def reads(self) -> list["Node"]:
        """The stored values and constants that it reads, also through free nodes. Ask only of a finished graph."""
        return unique(read for each in self.operands for read in (each.reads if each.is_free else [each]))

    @property
    def row_bytes(self) -> int:
        return (
            prod(size.per_row if isinstance(size, Size) else size for size in self.shape or (0,)) * self.dtype.itemsize
        )

    @property
    def has_rows_first(self) -> bool:
        """Whether it is `[rows, ...]`, so that the steps of a chunk can be cut from it or joined into it."""
        shape = self.shape or (0,)
        return shape[0] == ROWS and not any(isinstance(size, Size) for size in shape[1:])


class Layers(Protocol):
    """The operations for which we have kernels of our own."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def cell(self, kind: Any, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any]) -> Sequence[Tensor]: ...

    def cell_steps(self, kind: Any, xs: Tensor, state: Sequence[Tensor], weights: Sequence[Any]) -> Any:
        """A cell's states after each of the steps in `xs`, end to end, or None to have them taken one by one."""

    def with_residual(
        self, kind: Any, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], residual: Tensor
    ) -> Sequence[Tensor]:
        """The outputs of a cell or a linear layer, and then the first of them plus `residual`."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor: ...


class Scope(NamedTuple):
    """What a run of a graph depends on, beside its tensors."""

    rows: int
    layers: Layers | None = None


class Call(NamedTuple):
    """A part of a graph that runs as a whole, such as a loop or a compiled piece."""

    function: Callable[[Scope, list[Any]], Sequence[Any]]
    reads: list[Node]
    results: list[Node]


class Body:
    """A function from some nodes of a graph to others. It runs `parts` in order, and drops each dead value."""

    def __init__(self, inputs: list[Node], parts: list[Node | Call], outputs: list[Node]) -> None:
        self.inputs, self.parts, self.outputs = inputs, parts, outputs
        last_reader = {read: i for i, part in enumerate(parts) for read in part.reads if read.constant is None}
        self._dead: list[list[Node]] = [[] for _ in parts]
        for node in last_reader.keys() - outputs:
            self._dead[last_reader[node]].append(node)

    def __call__(self, scope: Scope, values: list[Any]) -> list[Any]:
        env = dict(zip(self.inputs, values, strict=True))
        for part, dead in zip(self.parts, self._dead, strict=True):
            if type(part) is Call:
                env.update(zip(part.results, part.function(scope, value_of(part.reads, env, scope)), strict=True))
            else:
                env[part] = _run(part, env, scope)  # type: ignore[index, arg-type]
            for node in dead:
                del env[node]
        return value_of(self.outputs, env, scope)


def value_of(argument: Any, env: dict[Node, Any], scope: Scope) -> Any:
    """An operation's argument, with values in place of its nodes and sizes."""
    kind = type(argument)
    if kind is Node:
        found = env.get(argument, argument.constant)
        return _run(argument, env, scope) if found is None else found
    if kind is list:
        return [value_of(each, env, scope) for each in argument]
    return argument.per_row * scope.rows + argument.fixed if kind is Size else argument


def _run(node: Node, env: dict[Node, Any], scope: Scope) -> Any:
    function = getattr(scope.layers, node.op) if type(node.op) is str else node.op
    args = [value_of(each, env, scope) for each in node.args]
    if not node.kwargs:
        return function(*args)
    return function(*args, **{name: value_of(each, env, scope) for name, each in node.kwargs.items()})


def scan(
    calls: Iterable[tuple[Callable[[Scope, list[Any]], Sequence[Any]], int]],
    scope: Scope,
    state: list[Any],
    xs: list[Any],
    constants: list[Any],
) -> list[Any]:
    """Carry a state through time. Returns the last state, and then each output with its steps end to end.

    Each call is a function `(state, xs, constants) -> (state, outputs)`, with the number of steps that it takes. A step
    is `scope.rows` rows of each of `xs`.
    """
    outputs, start = [], 0
    for function, steps in calls:
        end = start + steps * scope.rows
        results = function(scope, [*state, *(x[start:end] for x in xs), *constants])
        state, start = list(results[: len(state)]), end
        outputs.append(results[len(state) :])
    return [*state, *(torch.cat(steps) if len(steps) > 1 else steps[0] for steps in zip(*outputs, strict=True))]


def ancestors(outputs: Iterable[Node]) -> list[Node]:
    """The outputs and all that they depend on, in the order in which they ran."""
    found, stack = set[Node](), list(outputs)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.operands
    return sorted(found, key=operator.attrgetter("number"))


def unique(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(nodes))


def substituted(argument: Any, replace: Callable[[Node], Any]) -> Any:
    """Arguments or keywords, with each node replaced."""
    if isinstance(argument, list | tuple):
        return type(argument)(substituted(each, replace) for each in argument)
    if isinstance(argument, dict):
        return {name: substituted(each, replace) for name, each in argument.items()}
    return replace(argument) if isinstance(argument, Node) else argument


def _nodes_in(arguments: Iterable[Any]) -> Iterator[Node]:
    for each in arguments:
        if isinstance(each, Node):
            yield each
        elif isinstance(each, list):
            yield from _nodes_in(each)
