"""Tracing a step into a graph of ATen operations without side effects.

The step runs twice on real tensors, at two batch sizes, and the difference shows which sizes depend on the batch.
torch's own tracers would find that out symbolically, but importing them takes seconds, which every start-up would pay.
"""

import dis
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import takewhile, zip_longest
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stepline.workers.checks.recording import LEAVES_TORCH
from stepline.workers.compile.graph import ROWS, Node, Size
from stepline.workers.compile.kernels.calls import as_recurrence, run_cell
from stepline.workers.compile.kernels.layer import Weights
from stepline.workers.models.kv import attend_without_past
from stepline.workers.torch_internals import (
    ALL_TRUE,
    LINALG_CHECK,
    UNSAFE_VIEW,
    DispatchMode,
    is_any_autocast_enabled,
    is_mutating,
    tensors_in,
)

aten = torch.ops.aten

# Beside the pointwise operations and views. None takes an index, so they are safe on made-up values.
_FUSIBLE = {
    *("_to_copy", "clone", "copy", "cat", "stack", "roll", "flip", "repeat", "constant_pad_nd", "fill", "glu"),
    *("select_scatter", "slice_scatter", "masked_fill", "where", "softplus", "gelu", "silu", "mish", "elu", "hardtanh"),
    *("leaky_relu", "hardswish", "hardsigmoid", "log_sigmoid_forward", "floor_divide", "__rshift__", "__lshift__"),
    *("sum", "mean", "var", "var_mean", "std", "amax", "amin", "any", "all", "linalg_vector_norm", "logsumexp"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax"),
    *("arange", "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"),
    *("zeros_like", "ones_like", "full_like", "empty_like"),
}
_IMPURE_MODULES = {"time", "posix", "io", "_io", "select", "_socket", "_signal", "_random", "_ctypes"}
_NOT_THE_USERS = ("torch", "stepline", "triton", "importlib", "contextlib")
_CHECKS = {
    ALL_TRUE: "torch.distributions checks its arguments in Python, unless validate_args=False",
    LINALG_CHECK: "torch.linalg checks for errors in Python, except in the functions that end in _ex",
}

# As operators, these stay whole in a trace, and so can run on our own kernels.
_library = torch.library.Library("stepline", "DEF")
for _schema, _function in {
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor": functional.linear,
    "cell(str kind, Tensor x, Tensor[] state, Tensor?[] weights) -> Tensor[]": (
        lambda kind, x, state, weights: list(run_cell(kind, x, tuple(state), Weights(*weights)))
    ),
    "attend(int layer, Tensor q, Tensor k, Tensor v, Tensor positions) -> Tensor": attend_without_past,
}.items():
    _library.impl(_library.define(_schema), _function, "CompositeExplicitAutograd")

attend = torch.ops.stepline.attend


class TraceError(Exception):
    """The step cannot be held in a graph. The message says why, as a clause."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(f"{reason} ({line})" if line else reason)


class Trace(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]
    checks: dict[Node, TraceError]
    """Where one of these is not all true, torch would have raised. Each has the error for a caller that cannot look."""


class _Operation(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    line: str


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of the frames that is in the user's code, as `models.py:12`."""
    lines = (f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in frames if _is_users(frame))
    return next(lines, "")


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS


def _running_line() -> str:
    """The user's line that is running inside `trace`."""
    frames = traceback.walk_stack(None)
    return users_line(takewhile(lambda pair: pair[0].f_code is not trace.__code__, frames))


@contextmanager
def without_side_effects() -> Iterator[None]:
    """Raise after a block in which the user's Python did more than compute, which no trace would do again."""
    found: list[tuple[str, FrameType, int]] = []

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if not _is_users(frame):
            return
        if event == "call" and dis.opmap["STORE_GLOBAL"] in frame.f_code.co_code[::2]:
            found.append((f"it sets a global variable in {frame.f_code.co_name}()", frame, frame.f_lineno))
        elif event == "c_call":
            home = function.__module__ or type(function.__self__).__module__
            if home in _IMPURE_MODULES or function is print:
                found.append((f"it calls {function.__name__}()", frame, frame.f_lineno))

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)
    if found:
        raise TraceError(f"{found[0][0]}, which a trace would leave out", users_line([found[0][1:]]))


def trace(
    function: Callable[..., list[Tensor]],
    examples: Sequence[list[Tensor]],
    scope: Callable[[AbstractContextManager[Any]], AbstractContextManager[Any]],
) -> Trace:
    """`examples` are the function's arguments at two batch sizes. `scope` enters the model's own modes, and ours."""
    runs = []
    for arguments in examples:
        with scope(rewriter := _Rewriter()), _Recorder(arguments) as recorder:
            runs.append((recorder, torch.func.functionalize(function)(*arguments)))
        if rewriter.refusal:  # The step has caught it, and taken a path that it would not take otherwise.
            raise rewriter.refusal
    (first, outputs), (second, other_outputs) = runs
    for one, other in zip_longest(first.operations, second.operations):
        if not (one and other and one.op == other.op):
            raise TraceError("its operations depend on the batch size", (other or one).line)
    builder = _Builder(examples[0][0].device, *(len(arguments[0]) for arguments in examples))
    inputs = [builder.register(Node(), *pair) for pair in zip(*examples, strict=True)]
    builder.varying.update(inputs)
    for one, other in zip(first.operations, second.operations, strict=True):
        try:
            builder.add(one, other)
        except TraceError as error:
            raise TraceError(str(error), one.line) from None
    conditions = builder.argument(list(first.checks), list(second.checks))
    checks = {node: why for node, why in zip(conditions, first.checks.values(), strict=True) if node in builder.varying}
    return Trace(inputs, builder.argument(outputs, other_outputs), checks)


class _Rewriter(TorchFunctionMode):
    """Turns calls of torch into the form that a trace should hold, and refuses those that it cannot."""

    refusal: TraceError | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs)
        except TraceError as error:
            self.refusal = error
            raise

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (name := getattr(func, "__name__", "")) in LEAVES_TORCH:
            raise TraceError(f"it takes values out of torch, with {name}()", _running_line())
        if name in ("requires_grad_", "grad", "backward"):
            raise TraceError("it uses autograd", _running_line())
        if func is functional.one_hot:
            return _one_hot(*args, **(kwargs or {}))
        if is_any_autocast_enabled():  # Autocast would skip our operators, and the trace must hold its casts.
            return func(*args, **(kwargs or {}))
        if call := as_recurrence(func, args, kwargs):
            return call.through_layers(lambda *layer: tuple(torch.ops.stepline.cell(*layer)))
        if func is functional.linear and not kwargs:
            return torch.ops.stepline.linear(*args, *[None] * (3 - len(args)))
        return func(*args, **(kwargs or {}))


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the values first, to check their range. `scatter` raises for the same ones."""
    if num_classes < 0:
        raise TraceError("it calls one_hot without num_classes, so the values decide its shape", _running_line())
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)


class _Recorder(DispatchMode):
    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.checks: dict[Tensor, TraceError] = {}
        self._arguments = arguments

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CHECKS:
            condition = args[0] if func is ALL_TRUE else self.__torch_dispatch__(aten.eq.Scalar, (), (args[0], 0))
            self.checks[condition] = TraceError(_CHECKS[func], _running_line())
            return func(*args, **(kwargs or {}))  # Not recorded, so the trace takes its answer for a constant.
        recorded = func
        if is_mutating(func):
            # At its end, functionalize copies what the step changed in place back into the arguments.
            if func is aten.copy_.default and any(args[0] is each for each in self._arguments):
                return args[0]
            recorded = self._out_of_place(func, args[0])
        result = func(*args, **(kwargs or {}))
        self.operations.append(_Operation(recorded, args, kwargs or {}, result, _running_line()))
        return result

    def _out_of_place(self, func: Any, changed: Any) -> Any:
        """Functionalize misses what torch's own composite kernels, such as `rms_norm`, do to their last result."""
        last, (name, _, overload) = self.operations[-1:], func.__name__.partition(".")
        if not (last and last[0].result is changed and not last[0].op.is_view and torch.Tag.pointwise in func.tags):
            raise TraceError("it changes a tensor in place, in a way that a trace cannot follow", _running_line())
        return getattr(getattr(aten, name.removesuffix("_")), overload)


class _Builder:
    """Makes nodes from the two runs, side by side. An operation on constants alone becomes a constant."""

    def __init__(self, device: torch.device, rows: int, other_rows: int) -> None:
        self._device, self._rows, self._other_rows = device, rows, other_rows
        self._nodes: dict[int, Node] = {}
        self._saw_size = False
        self.varying: set[Node] = set()
        """The nodes that depend on an input."""

    def register(self, node: Node, tensor: Tensor, other: Tensor) -> Node:
        if tensor.layout != torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise TraceError("it uses a sparse tensor, or a subclass of Tensor")
        node.shape, node.dtype = tuple(self.argument(list(tensor.shape), list(other.shape))), tensor.dtype
        self._nodes[id(tensor)] = node
        return node

    def argument(self, one: Any, other: Any) -> Any:
        if isinstance(one, Tensor):
            if id(one) in self._nodes:
                return self._nodes[id(one)]
            if one is other or (one.shape == other.shape and torch.equal(one, other)):
                return self.register(Node(constant=one), one, other)
            raise TraceError("it makes a tensor outside torch's operations, such as from a list or in an extension")
        if isinstance(one, list | tuple) and len(one) == len(other):
            return [self.argument(*pair) for pair in zip(one, other, strict=True)]
        if one == other or (one != one and other != other):
            return one
        if type(one) is not int or (other - one) % (self._other_rows - self._rows):
            raise TraceError("it computes with the batch size")
        self._saw_size, per_row = True, (other - one) // (self._other_rows - self._rows)
        return Size(per_row, one - per_row * self._rows)

    def add(self, one: _Operation, other: _Operation) -> None:
        self._saw_size = False
        kwargs = {name: self.argument(each, other.kwargs[name]) for name, each in one.kwargs.items()}
        node = Node(one.op, tuple(self.argument(one.args, other.args)), kwargs, line=one.line)
        results = list(zip(tensors_in(one.result), tensors_in(other.result), strict=False))
        if not self._saw_size and all(each.constant is not None for each in node.operands):
            for tensor, _ in results:
                self.register(Node(constant=tensor), tensor, tensor)
            return
        if one.op is aten.clone.default and node.args[0].op is None and node.args[0].shape == (ROWS,):
            self._nodes[id(one.result)] = node.args[0]  # As for `kv.position`. Nothing in a graph changes in place.
            return
        varies = not self.varying.isdisjoint(node.operands)
        self._classify(node, one, varies)
        made = [node]
        if isinstance(one.result, Tensor):
            self.register(node, *results[0])
        elif len(one.result) != len(other.result):
            raise TraceError("it takes its batch apart row by row")
        else:
            for i, pair in enumerate(zip(one.result, other.result, strict=True)):
                if isinstance(pair[0], Tensor):
                    part = Node(operator.getitem, (node, i), is_free=node.is_free, is_fusible=node.is_fusible)
                    part.line = node.line
                    made.append(self.register(part, *pair))
        self.varying.update(made if varies else ())

    def _classify(self, node: Node, operation: _Operation, varies: bool) -> None:
        op, tensors = operation.op, tensors_in((operation.args, operation.kwargs, operation.result))
        name = op.overloadpacket.__name__
        takes_mask = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors_in(operation.args[1:]))
        has_open_shape = torch.Tag.dynamic_output_shape in op.tags and (name != "index" or takes_mask)
        if has_open_shape:
            raise TraceError("it makes a shape from a tensor's values, as a mask in an index does")
        if torch.Tag.data_dependent_output in op.tags or not tensors_in(operation.result):
            raise TraceError("it reads a tensor's values in Python, as item() or an if does")
        if name.startswith("as_strided") or (name in ("slice", "narrow") and self._saw_size and not varies):
            raise TraceError("it depends on how its batch lies in memory")
        is_view = op.is_view or name == "_unsafe_view"
        if op.namespace == "stepline":
            node.op = name
        elif op in (aten.view.default, UNSAFE_VIEW):
            node.op = aten.reshape.default  # Strides will differ from those in the trace.
        is_plain = all(tensor.device == self._device and not tensor.is_complex() for tensor in tensors)
        # A product with a vector, as `einsum` makes of a state-space model's, is a multiplication and a sum.
        is_thin_product = name == "bmm" and 1 in (*tensors[0].shape[1:], tensors[1].shape[2])
        is_simple = torch.Tag.pointwise in op.tags or name in _FUSIBLE or is_thin_product
        node.is_fusible = is_plain and op.namespace == "aten" and (is_view or is_simple)
        node.is_free = is_view or (node.is_fusible and not varies)
