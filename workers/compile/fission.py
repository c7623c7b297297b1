"""Loop fission: finding what in a step must go step by step, so that the rest can take a whole chunk at once.

Join each new state to its old one, and the operations that lie on a cycle form a loop over time. Any other treats steps
as it treats rows, and runs once, on the chunk's steps laid end to end. So a stack of layers runs layer by layer, and
reads each weight once for the chunk.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce

import torch

from stepline.workers.compile.graph import Node, Size, ancestors, substituted
from stepline.workers.compile.trace import Trace, TraceError

aten = torch.ops.aten

# A value with fewer bytes a row than this is cheap to store for a whole chunk.
_SMALL_BYTES = 2**13
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
}


@dataclass
class StepGraph:
    """A traced step, split into the groups in which it runs."""

    inputs: list[Node]
    outputs: list[Node]
    becomes: dict[Node, Node]
    """Each old state's new one."""
    leaves: list[tuple[list[Node], int | None]]
    """For each tensor of the model's state, the old states in it, and the dimension that stacks them, if any."""
    groups: list[list[Node]] = field(default_factory=list)
    """In order. A group that holds an old state is a loop. Any other is a single operation."""
    written_in_place: set[Node] = field(default_factory=set)


def split_step(trace: Trace, states: int) -> StepGraph:
    """The last `states` of the trace's inputs are the old state, and as many of its outputs the new one.

    Its checks become further outputs, after the others.
    """
    inputs, outputs = (nodes[: len(nodes) - states] for nodes in (trace.inputs, trace.outputs))
    step = StepGraph(inputs, list(map(_stored, (*outputs, *trace.checks))), {}, [])
    for old, new in zip(trace.inputs[len(inputs) :], trace.outputs[len(outputs) :], strict=True):
        _add_state(step, old, new)
    _skip_stacks(ancestors([*step.outputs, *step.becomes.values()]))
    step.becomes = {old: _stored(_unaliased(new)) for old, new in step.becomes.items()}
    everything = ancestors([*step.outputs, *step.becomes, *step.becomes.values()])
    for node in filter(_drops_leading_ones, everything):
        node.is_free, node.is_fusible = False, node.operands[0].is_fusible
    nodes = [node for node in everything if not (node.is_free or node.constant is not None or node in inputs)]
    for node in everything:
        if node.op is not None and node.shape is not None and not node.is_free and not _has_rows(node):
            raise TraceError("it combines the rows of its batch", node.line)
    confined = _wide(nodes) | _numbers_rows(everything) | {node for node in nodes if not node.has_rows_first}
    step.groups = _group(nodes, step.becomes, confined)
    _write_in_place(step, nodes, confined)
    return step


def _group(nodes: list[Node], becomes: dict[Node, Node], confined: set[Node]) -> list[list[Node]]:
    """The cycles, widened until no `confined` value enters or leaves one."""
    known = set(nodes)
    after = {node: [read for read in (*node.reads, becomes.get(node)) if read in known] for node in nodes}
    edges = [(read, node) for node in nodes for read in after[node] if read in confined]
    # Each node's ancestors, as bits. Two nodes lie on one cycle exactly if they have the same.
    reach = {node: 1 << place for place, node in enumerate(nodes)}
    while True:
        before = None
        while before != reach:
            before = reach.copy()
            for node in nodes:
                reach[node] = reduce(operator.or_, map(reach.__getitem__, after[node]), reach[node])
        loops = {reach[state] for state in becomes}
        crossing = [(a, b) for a, b in edges if reach[a] != reach[b] and not loops.isdisjoint((reach[a], reach[b]))]
        if not crossing:
            break
        for read, node in crossing:
            after[read].append(node)
    groups = defaultdict[int, list[Node]](list)
    for node in nodes:
        groups[reach[node]].append(node)
    return [groups[bits] for bits in sorted(groups)]


def _wide(nodes: list[Node]) -> set[Node]:
    """The values that are larger than all that they were made from, such as a state-space model's outer products.

    Inside a loop they stay in registers or the cache. A whole chunk of them would have to go through memory.
    """
    made_from: dict[Node, set[Node]] = {}
    wide = set()
    for node in nodes:
        reads = [read for read in node.reads if read.constant is None]
        if node.is_fusible or node.op is None or node.op in _IN_PLACE:
            made_from[node] = {origin for read in reads for origin in made_from.get(read, {read})}
            if node.row_bytes >= _SMALL_BYTES and _elements([node]) > _elements(made_from[node]):
                wide.add(node)
    return wide


def _elements(nodes: Iterable[Node]) -> int:
    return sum(node.row_bytes // node.dtype.itemsize for node in nodes)


def _numbers_rows(nodes: list[Node]) -> set[Node]:
    """The integers made from `arange(n)`, which mean other rows in one step than in a whole chunk."""
    found: set[Node] = set()
    for node in nodes:
        is_range = getattr(node.op, "overloadpacket", None) is aten.arange
        if not node.dtype.is_floating_point and (is_range or not found.isdisjoint(node.operands)):
            found.add(node)
    return found


def _drops_leading_ones(node: Node) -> bool:
    """Whether it views a computed `[1, rows, ...]`, as `nn.LSTM` takes, as `[rows, ...]`. That can enter a loop."""
    if not (node.is_free and node.has_rows_first and len(node.operands) == 1):
        return False
    base = node.operands[0]
    return not base.is_free and base.shape == (1, *(node.shape or ()))


def _has_rows(node: Node) -> bool:
    return any(isinstance(size, Size) for size in node.shape or ())


def _stored(node: Node) -> Node:
    if not (node.is_free or node.constant is not None):
        return node
    return Node(aten.clone.default, (node,), shape=node.shape, dtype=node.dtype, is_fusible=node.is_fusible)


def _add_state(step: StepGraph, old: Node, new: Node) -> None:
    """State that stacks its layers, as `nn.LSTM`'s does, is carried layer by layer. Whole, it would be one cycle."""
    parts, dim = _unstacked(new) or ([new], 0)
    if not dim:
        step.becomes[old] = new
        step.leaves.append(([old], None))
        return
    olds = [Node(shape=part.shape, dtype=old.dtype, number=old.number) for part in parts]
    old.op, old.args, old.is_free, old.is_fusible = aten.stack.default, (olds, dim), True, True
    step.becomes.update(zip(olds, parts, strict=True))
    step.leaves.append((olds, dim))


def _unstacked(node: Node) -> tuple[list[Node], int] | None:
    """The tensors of which `node` is a stack, and the dimension that counts them."""
    rank = len(node.shape or ())
    if node.op is aten.stack.default and all(part.dtype == node.dtype for part in node.args[0]):
        return node.args[0], (*node.args[1:], 0)[0] % rank
    if node.op is aten.unsqueeze.default:
        return [node.args[0]], node.args[1] % rank
    order = list(range(rank))
    if node.op is aten.transpose.int:
        a, b = node.args[1:]
        order[a], order[b] = order[b], order[a]
    elif node.op is aten.permute.default:
        order = [dim % rank for dim in node.args[1]]
    elif node.op not in (aten.clone.default, aten.alias.default):
        return None
    if found := _unstacked(node.args[0]):
        others = [dim for dim in order if dim != found[1]]
        return (found[0], order.index(found[1])) if others == sorted(others) else None
    return None


def _skip_stacks(nodes: list[Node]) -> None:
    """Where a tensor is taken from a stack, read the tensor that was put in."""
    for node in nodes:
        node.args, node.kwargs = substituted((node.args, node.kwargs), _unaliased)
        if node.op is aten.select.int:
            stack, dim, place = node.args
        elif node.op is operator.getitem and node.args[0].op is aten.unbind.int:
            (stack, dim), place = (*node.args[0].args, 0)[:2], node.args[1]
        else:
            continue
        if (found := _unstacked(stack)) and found[1] == dim % len(stack.shape):
            node.op, node.args = aten.alias.default, (found[0][place],)


def _unaliased(node: Node) -> Node:
    return node.args[0] if node.op is aten.alias.default else node


def _write_in_place(step: StepGraph, nodes: list[Node], confined: set[Node]) -> None:
    """Tracing has made a copy of each write into a large state. Undo that where nothing needs the old values."""
    kept = [*step.outputs, *step.becomes.values()]
    for old, new in step.becomes.items():
        readers = [node for node in nodes if old in node.reads]
        is_write = new.op in _IN_PLACE and new.args[0] is old and new.operands.count(old) == 1
        if is_write and readers == [new] and new in confined and old not in kept and kept.count(new) == 1:
            new.op = _IN_PLACE[new.op]
            step.written_in_place.add(old)
