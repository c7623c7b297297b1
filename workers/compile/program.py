"""A traced step in the form that runs a chunk: loops over time, pieces, and the large operations between them."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepline.workers.compile.fission import StepGraph
from stepline.workers.compile.graph import Body, Call, Layers, Node, Scope, scan, unique
from stepline.workers.compile.piece import Piece

# A loop of small operations is compiled for these numbers of steps, through which its state stays in registers.
_UNROLLED_STEPS = (16, 4, 1)


class Program:
    """Takes any number of steps of any number of rows."""

    def __init__(self, step: StepGraph) -> None:
        self.pieces: dict[str, Piece] = {}
        """The distinct pieces, by their text."""
        self._step = step
        self._readers = defaultdict[Node, list[Node]](list)
        nodes = [node for group in step.groups for node in group]
        for node in nodes:
            for read in (*node.reads, *([step.becomes[node]] if node in step.becomes else ())):
                self._readers[read].append(node)
        self.launches_per_step = 0.0
        """About how many kernels a step takes, once the pieces are compiled."""
        outside = [group[0] for group in step.groups if not step.becomes.keys() & group]
        self.layerwise_share = sum(map(_is_operation, outside)) / max(1, sum(map(_is_operation, nodes)))
        """The share of the operations that take a whole chunk at once."""

        self._first, self._last = ({state: Node() for state in step.becomes} for _ in range(2))
        parts = [self._loop(group) if step.becomes.keys() & group else group[0] for group in step.groups]
        outputs = [*step.outputs, *self._last.values()]
        self._body = Body([*step.inputs, *self._first.values()], self._with_pieces(parts, outputs), outputs)
        stored = [node for part in self._body.parts for node in (part.results if isinstance(part, Call) else [part])]
        self.row_bytes = max(node.row_bytes for node in (*stored, *step.inputs))
        """The largest value that is stored for a whole chunk, for one step of one row."""
        self.launches_per_step += len(self._body.parts) / _UNROLLED_STEPS[0]

    def run(self, layers: Layers, xs: list[Any], state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """From inputs with their steps end to end, `[steps * n, ...]`, to such outputs and the last state."""
        leaves = self._step.leaves
        first = [
            part for (_, dim), leaf in zip(leaves, state, strict=True) for part in (leaf.unbind(dim) if dim else [leaf])
        ]
        results = iter(self._body(Scope(len(xs[0]), layers), [*xs, *first]))
        outputs = [next(results) for _ in self._step.outputs]
        return outputs, [
            torch.stack([next(results) for _ in olds], dim) if dim else next(results) for olds, dim in leaves
        ]

    def _loop(self, group: list[Node]) -> Call:
        step, inside = self._step, set(group)
        states, nodes = ([node for node in group if (node in step.becomes) is is_state] for is_state in (True, False))
        # Order the states by their use, so that it does not matter where in the model's state a layer's lie.
        reads = unique([*(read for node in nodes for read in node.reads), *map(step.becomes.__getitem__, states)])
        states = unique([*(read for read in reads if read in states), *states])
        timed = [read for read in reads if read not in inside and read.constant is None]
        constants = [read for read in reads if read.constant is not None]
        leaving = [node for node in group if node in step.outputs or not inside.issuperset(self._readers[node])]
        inputs, outputs = [*states, *timed], [*map(step.becomes.__getitem__, states), *leaving]

        loop: _Loop
        if nodes and all(node.is_fusible for node in nodes):
            unrolled = [self._piece([*inputs, *constants], nodes, outputs, len(states), n) for n in _UNROLLED_STEPS]
            loop = _Loop([(piece, piece.steps) for piece in unrolled], len(states), len(timed))
            self.launches_per_step += 1 / _UNROLLED_STEPS[0]
        else:
            body, constants = Body(inputs, _with_residuals(self._with_pieces([*nodes], outputs)), outputs), []
            loop = (_CellLoop if _is_lone_cell(body, states) else _Loop)([(body, 1)], len(states), len(timed))
            self.launches_per_step += sum(type(part) is Call or _is_operation(part) for part in body.parts)
        first, last = ([ends[state] for state in states] for ends in (self._first, self._last))
        return Call(loop, [*first, *timed, *constants], [*last, *leaving])

    def _with_pieces(self, parts: list[Node | Call], outputs: list[Node]) -> list[Node | Call]:
        """Gather fusible operations into pieces. Each grows until something else needs one of its values."""
        cut: list[Node | Call] = []
        pending: dict[Node, None] = {}
        present = {part for part in parts if isinstance(part, Node)}

        def end_piece() -> None:
            nodes = list(pending)
            if sum(map(_is_operation, nodes)) < 2:
                cut.extend(nodes)
            else:
                reads = unique(read for node in nodes for read in node.reads if read not in pending)
                results = [node for node in nodes if node in outputs or not pending.keys() >= set(self._readers[node])]
                cut.append(Call(self._piece(reads, nodes, results), reads, results))
            pending.clear()

        for part in parts:
            if isinstance(part, Node) and part.op is operator.getitem:
                continue  # It has come with its operation, as only tensors may pass between pieces.
            whole = [part]
            if isinstance(part, Node) and part.shape is None:
                whole += [reader for reader in self._readers[part] if reader in present]
            if isinstance(part, Node) and part.is_fusible:
                pending.update(dict.fromkeys(whole))  # type: ignore[arg-type]
                continue
            if pending.keys() & part.reads:
                end_piece()
            cut += whole
        end_piece()
        return cut

    def _piece(self, *arguments: Any) -> Piece:
        piece = Piece(*arguments)
        return self.pieces.setdefault(piece.text, piece)


class _Loop:
    """Goes through a chunk's steps in order, taking as many at once as one of its bodies can."""

    def __init__(self, bodies: list[tuple[Any, int]], states: int, timed: int) -> None:
        self._bodies, self._states, self._timed = bodies, states, timed

    def __call__(self, scope: Scope, values: list[Tensor]) -> Sequence[Tensor]:
        state, others = values[: self._states], values[self._states :]
        rows, calls = len(state[0]), []
        left = scope.rows // rows
        for body, steps in self._bodies:
            calls += [(body, steps)] * (left // steps)
            left %= steps
        return scan(calls, scope._replace(rows=rows), state, others[: self._timed], others[self._timed :])


class _CellLoop(_Loop):
    """A loop of one stock cell, whose kernel may compute the input's part of all steps ahead."""

    def __call__(self, scope: Scope, values: list[Tensor]) -> Sequence[Tensor]:
        body, (*state, xs), rows = self._bodies[0][0], values, len(values[0])
        kind, _, _, weights = body.parts[0].args
        assert scope.layers is not None
        parts = scope.layers.cell_steps(kind, xs, state, [each and each.constant for each in weights])
        if parts is None:
            return super().__call__(scope, values)
        results = [parts[node.args[1]] for node in body.outputs]
        return [*(part[-rows:] for part in results[: len(state)]), *results[len(state) :]]


def _with_residuals(parts: list[Node | Call]) -> list[Node | Call]:
    """Join a layer with a lone addition to its output. That would take a kernel, and stop two layers overlapping."""
    joined: list[Node | Call] = []
    for add in parts:
        start = max((i for i, part in enumerate(joined) if type(part) is Call or _is_operation(part)), default=0)
        layer, *results = joined[start:] or [Node()]
        call = isinstance(add, Node) and isinstance(layer, Node) and _plus_residual(layer, results or [layer], add)
        joined[start if call else len(joined) :] = [call or add]
    return joined


def _plus_residual(layer: Node, results: list[Any], add: Node) -> Call | None:
    if add.op is not torch.ops.aten.add.Tensor or add.kwargs or len(add.shape or ()) != 2:
        return None
    if layer.op == "linear":
        x, weight, bias = layer.args
        args: tuple[Any, ...] = "linear", x, [], [weight, None, bias]
    elif layer.op == "cell" and [each.args[1] for each in results] == list(range(len(layer.args[2]))):
        args = layer.args
    else:
        return None
    others = [each for each in add.operands if each is not results[0]]
    is_alike = [(each.shape, each.dtype) for each in add.operands] == [(add.shape, add.dtype)] * 2
    if len(others) != 1 or not is_alike or set((node := Node("with_residual", (*args, *others))).reads) & set(results):
        return None
    body = Body(node.reads, [node], [node])
    return Call(lambda scope, values: body(scope, values)[0], node.reads, [*results, add])


def _is_lone_cell(body: Body, states: list[Node]) -> bool:
    cell, *parts = body.parts or [Node()]
    if not (isinstance(cell, Node) and cell.op == "cell" and parts == body.outputs[: len(states)]):
        return False
    _, x, state, weights = cell.args
    is_fixed = all(each is None or each.constant is not None for each in weights)
    return is_fixed and [*state, x] == body.inputs and state == states and set(body.outputs) == set(parts)


def _is_operation(node: Any) -> bool:
    return node.op is not None and node.op is not operator.getitem
