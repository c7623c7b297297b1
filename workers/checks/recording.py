"""A record of the ATen operations in one call of a model, and of the tensors that pass between them."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.workers.torch_internals import DispatchMode, is_mutating, named_arguments

LEAVES_TORCH = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__cuda_array_interface__"}
_INDEX_ARGUMENTS = ("index", "indices", "offsets")


@dataclass(eq=False)
class RecordedTensor:
    """A tensor in a `Recording`, which does not keep it alive."""

    tensor: weakref.ref[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    memory: int
    """A number that it shares with its views."""
    is_given: bool
    """Its memory comes from no operation of the call: it is an argument, a weight, or made from a list."""
    contents: Tensor | None = None
    """Kept only for an index."""


class Operation(NamedTuple):
    op: Any
    name: str
    """Without the underscore of a variant that works in place."""
    arguments: dict[str, Any]
    operands: list[RecordedTensor]
    results: list[RecordedTensor]

    @property
    def reads_only_shapes(self) -> bool:
        return self.name.startswith("new_") or self.name.endswith("_like")


class Recording(DispatchMode):
    """The operations of one call on `rows` rows."""

    def __init__(self, run: Callable[[], Any], rows: int) -> None:
        super().__init__()
        self.rows, self.operations = rows, list[Operation]()
        self._values: dict[int, RecordedTensor] = {}
        self._memories = count()
        with _Exits() as exits, self:
            self.results = run()
        self.leaves_torch = exits.found
        self.lasting = [
            result
            for each in self.operations
            for result in each.results
            if result.tensor() is not None or (result.is_given and is_mutating(each.op))
        ]
        """The values that outlive the call."""

    def value_of(self, tensor: Tensor) -> RecordedTensor:
        known = self._values.get(id(tensor))
        return known if known and known.tensor() is tensor else self._add(tensor, next(self._memories), is_given=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: list[RecordedTensor] = []

        def described(argument: Any, is_index: bool) -> Any:
            if isinstance(argument, list | tuple):
                return [described(each, is_index) for each in argument]
            if not isinstance(argument, Tensor):
                return argument
            operands.append(value := self.value_of(argument))
            value.contents = argument.clone() if is_index else value.contents
            return value

        given = named_arguments(func, args, kwargs or {})
        arguments = {name: described(each, name in _INDEX_ARGUMENTS) for name, each in given.items()}
        result = func(*args, **(kwargs or {}))
        made = [y for y in (result if isinstance(result, list | tuple) else [result]) if isinstance(y, Tensor)]
        if is_mutating(func) and "inplace_view" not in tags_of(func):
            results = list(map(self.value_of, made))
        elif func.is_view or is_mutating(func):
            results = [self._add(y, operands[0].memory, operands[0].is_given) for y in made]
        else:
            results = [self._add(y, next(self._memories), is_given=False) for y in made]
        name = func.overloadpacket.__name__.removesuffix("_")
        self.operations.append(Operation(func, name, arguments, operands, results))
        return result

    def _add(self, tensor: Tensor, memory: int, is_given: bool) -> RecordedTensor:
        shape = torch.Size([tensor.size(0)]) if tensor.is_nested else tensor.shape
        self._values[id(tensor)] = value = RecordedTensor(weakref.ref(tensor), shape, tensor.dtype, memory, is_given)
        return value


class _Exits(TorchFunctionMode):
    found = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= getattr(func, "__name__", "") in LEAVES_TORCH
        return func(*args, **(kwargs or {}))


class Marks(dict[RecordedTensor | int, str]):
    """Labels on values. A write labels the memory, and so all of its views."""

    def of(self, values: Iterable[RecordedTensor]) -> str | None:
        return next((found for value in values if (found := self.get(value) or self.get(value.memory))), None)

    def put(self, operation: Operation, result: RecordedTensor, label: str) -> None:
        self[result.memory if is_mutating(operation.op) else result] = label


@cache
def tags_of(op: Any) -> frozenset[str]:
    return frozenset(tag.name for tag in op.tags)
