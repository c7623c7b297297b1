"""Running the branches: as the plain loop, and side by side on fixed memory, as a capture needs them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stepline.nn import gpu
from stepline.nn.capture_check import CaptureCheck, address
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.torch_internals import saved_tensors, tree_leaves, tree_map_only

MOST_STREAMS = 8
_TENSOR_HOOKS = (Tensor.register_hook, Tensor.retain_grad, Tensor.register_post_accumulate_grad_hook)

Proxies = dict[int, Tensor]
"""The tensor that a run uses in place of each source, by the source's id."""
Replacements = Mapping[tuple[int, int], Callable[..., Any]]
"""Functions to call in place of some operations, by the branch and the operation's number within it."""
Rewrite = Callable[[Proxies], Replacements]
"""Another way to compute the branches. It is called before each run, and does any work that they share."""


def run_loop(modules: Iterable[nn.Module], dim: int | None, inputs: Sequence[Any]) -> Any:
    """The plain loop, which defines the result of Branches."""
    count = len(inputs)
    return join([module(inputs[index % count]) for index, module in enumerate(modules)], dim)


def join(outputs: list[Any], dim: int | None) -> Any:
    return tuple(outputs) if dim is None else torch.cat(outputs, dim)


class Operation(NamedTuple):
    """One call of a torch function in a branch's trace. `modes` are grad mode and autocast."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    modes: tuple[bool, bool]


class CaptureContext:
    """The fixed memory on which the branches are captured, and what one traced run shows about them.

    Its *sources* are copies of the inputs, then the modules' tensors. A run uses *proxies*, which share the sources'
    memory but have autograd nodes of their own. So no run fires a hook on a parameter, or meets a node that
    DistributedDataParallel has tied to a stream.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        dim: int | None,
        inputs: Sequence[Tensor],
        check: CaptureCheck,
        streams: gpu.Streams,
    ) -> None:
        self._modules, self._dim, self._stream_numbers = modules, dim, _stream_numbers(check)
        self.streams, self.draws, self.held = streams, check.draws, check.guard.tensors
        self.traces: list[list[Operation]] = [[] for _ in modules]
        self.reaches: list[list[int]] = []
        """For each output, the numbers of the sources that it passes gradients to."""
        self.saves: list[list[int]] = []
        """For each output, the numbers of the sources that must not change before its backward."""
        streams.pin_workspaces(1 + max(self._stream_numbers))
        with streams.forked(range(1)), streams.on(0):
            self.inputs = [x.detach().clone() for x in inputs]
            self.sources = [*self.inputs, *self.held]
            self._trainable = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (*inputs, *self.held)]
            self._read_autograd_graph(*self.run(None, trace=True))

    def run(self, rewrite: Rewrite | None, *, trace: bool = False) -> tuple[Any, list[Tensor]]:
        """The branches' result, and an autograd leaf for each source. Call it on stream 0."""
        leaves = [x.data.requires_grad_(wanted) for x, wanted in zip(self.sources, self._trainable, strict=True)]
        # Autograd wants a leaf's gradient to come from the leaf's own stream. The alias brings it back there.
        proxies = {
            id(source): torch.ops.aten.alias(leaf) if leaf.requires_grad else leaf
            for source, leaf in zip(self.sources, leaves, strict=True)
        }
        replacements = rewrite(proxies) if rewrite else {}
        outputs = []
        with self.streams.forked(range(1, 1 + max(self._stream_numbers))):
            for branch, module in enumerate(self._modules):
                mode = _ProxyMode(branch, self.sources, proxies, replacements, self.traces[branch] if trace else None)
                with self.streams.on(self._stream_numbers[branch]):
                    outputs.append(mode.run(module, self.inputs[branch % len(self.inputs)]))
        return join(outputs, self._dim), leaves

    def _read_autograd_graph(self, result: Any, leaves: list[Tensor]) -> None:
        numbers = {id(leaf): index for index, leaf in enumerate(leaves)}
        for output in tree_leaves(result):
            nodes = _nodes_behind(output)
            reached = {id(node.variable) for node in nodes if node.name() == "torch::autograd::AccumulateGrad"}
            if not reached <= numbers.keys():
                raise CaptureError("it passes a parameter to a custom autograd function, or makes one of its own")
            saved = {address(tensor) for node in nodes for tensor in saved_tensors(node)}
            self.reaches.append(sorted(numbers[leaf] for leaf in reached))
            self.saves.append([index for index, source in enumerate(self.sources) if address(source) in saved])


class _ProxyMode(TorchFunctionMode):
    """Runs one branch on proxies and with some operations replaced. The module is not changed for other threads."""

    def __init__(
        self,
        branch: int,
        sources: Sequence[Tensor],
        proxies: Proxies,
        replacements: Replacements,
        trace: list[Operation] | None,
    ) -> None:
        super().__init__()
        self._branch, self._proxies, self._replacements, self._trace = branch, proxies, replacements, trace
        self._sources = {id(proxies[id(source)]): source for source in sources}
        self._count = 0

    def run(self, module: nn.Module, x: Tensor) -> Any:
        with self:
            output = module(self._proxy(x))
        if self._trace is not None:
            self._trace.append(Operation("return", (output,), {}, output, _modes()))
        return tree_map_only(Tensor, self._proxy, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TENSOR_HOOKS:
            raise CaptureError("it puts a hook on a tensor")
        given = (args, kwargs or {})
        args, kwargs = tree_map_only(Tensor, self._proxy, given)
        result = self._replacements.get((self._branch, self._count), func)(*args, **kwargs)
        self._count += 1
        if self._trace is not None:
            traced = tree_map_only(Tensor, lambda tensor: self._sources.get(id(tensor), tensor), given)
            self._trace.append(Operation(func, traced[0], traced[1], result, _modes()))
        if args and result is args[0]:
            return given[0][0]  # Otherwise `self.count += 1` would store a proxy in the module.
        return result

    def _proxy(self, tensor: Tensor) -> Tensor:
        return self._proxies.get(id(tensor), tensor)


def _stream_numbers(check: CaptureCheck) -> list[int]:
    """Each branch's stream, from 1. Branches that share a buffer which one of them writes take one stream, in order."""
    contested = {buffer for buffer in map(address, check.written) if sum(buffer in used for used in check.used) > 1}
    ordered = [bool(used & contested) for used in check.used]
    return [1 + (ordered.index(True) if tied else branch) % MOST_STREAMS for branch, tied in enumerate(ordered)]


def _nodes_behind(output: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    todo = [output.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in nodes:
            nodes.add(node)
            todo += [parent for parent, _ in node.next_functions]
    return nodes


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
