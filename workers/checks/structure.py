"""Deciding from a model's operations, and not from its values, whether one row of a batch can reach another.

A comparison shows only what its inputs set off, and `torch.where(x.isnan(), x.nanmean(), x)` needs a NaN. So the model
runs at two batch sizes, which shows the dimensions that count rows, and each operation is asked whether it works along
one. That proves nothing against a model, since `h - h.max()` may cancel out. It says which models need watching.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from stepline.workers.checks.recording import Marks, Operation, RecordedTensor, Recording, tags_of

# They take a dimension only to rearrange or cut it. A cut that drops some rows shows in the result's size.
_REARRANGE = {"cat", "stack", "slice", "split", "split_with_sizes", "unsafe_split", "permute", "squeeze", "unsqueeze"}
_READ_AS_FLAT = {"masked_scatter", "take", "put"}
# The operations with these words in their names work along so many last dimensions.
_LAST_DIMENSIONS = {"attention": 2, "convolution": 2, "pool": 2, "tril": 2, "triu": 2, "layer_norm": 1, "rms_norm": 1}


class Structure(NamedTuple):
    combines: str | None = None
    """An operation across rows whose result outlives the call, as an output, as state or in an attribute."""
    reads_values: bool = False
    """Python sees the batch's values, or a shape follows them, so another batch may run other operations."""

    @property
    def is_row_wise(self) -> bool:
        return not (self.combines or self.reads_values)

    @property
    def against_graphs(self) -> str | None:
        """Why the model needs watching, which a CUDA graph does not allow. One that reads values has none anyway."""
        return self.combines and f"it combines the rows of its batch ({self.combines}), so every batch is watched"


def structure_of(first: Recording, second: Recording) -> Structure:
    """Compare recordings of one model at two batch sizes."""
    rows, reads_values = _Rows(first.rows, second.rows), first.leaves_torch
    varying, mixed = Marks(), Marks()
    for one, other in zip(first.operations, second.operations, strict=False):
        if not rows.learn(one, other):
            return Structure(reads_values=True)
        if one.reads_only_shapes:
            continue
        varying.update({value: "given" for value in one.operands if value.is_given and rows.dims[value]})
        varies = varying.of(one.operands)
        reads_values |= bool(varies) and _reads_values(one)
        own_indices = rows.own_indices(one, varying)
        cause = mixed.of(value for value in one.operands if value not in own_indices)
        # `arange(n)` tells a row its place, which is harmless only as the index of that very row.
        if (one.name == "arange" and rows.dims[one.results[0]]) or (varies and rows.crosses(one, other, own_indices)):
            cause = cause or one.name
        for result in one.results:
            if varies:
                varying.put(one, result, varies)
            if label := cause or (one.name if varies and not rows.keeps(result) else None):
                mixed.put(one, result, label)
    return Structure(mixed.of(first.lasting), reads_values or len(first.operations) != len(second.operations))


def _reads_values(operation: Operation) -> bool:
    tags, name = tags_of(operation.op), operation.name
    if name == "index":
        return _takes_mask(operation)
    is_read = "data_dependent_output" in tags or name in ("is_nonzero", "_pack_padded_sequence")
    return is_read or "dynamic_output_shape" in tags


def _takes_mask(operation: Operation) -> bool:
    return any(index and index.dtype in (torch.bool, torch.uint8) for index in operation.arguments["indices"])


class _Rows:
    """Knows which dimensions of each value count rows."""

    def __init__(self, rows: int, other_rows: int) -> None:
        self._rows, self._other_rows = rows, other_rows
        self.dims: dict[RecordedTensor, list[int]] = {}
        self._uneven: set[RecordedTensor] = set()

    def learn(self, one: Operation, other: Operation) -> bool:
        """Returns whether the two are the same operation."""
        values, others = one.operands + one.results, other.operands + other.results
        if one.op != other.op or [len(each.shape) for each in values] != [len(each.shape) for each in others]:
            return False
        for value, twin in zip(values, others, strict=True):
            dims = self.dims[value] = [dim for dim, size in enumerate(value.shape) if size != twin.shape[dim]]
            if any(value.shape[dim] * self._other_rows != twin.shape[dim] * self._rows for dim in dims):
                self._uneven.add(value)
        return True

    def keeps(self, result: RecordedTensor) -> bool:
        """Whether a result has each row once, unlike those of `x.max()`, `x[0]`, `x[1:]` and `x @ x.T`."""
        return len(self.dims[result]) == 1 and result not in self._uneven

    def crosses(self, one: Operation, other: Operation, own_indices: Sequence[RecordedTensor]) -> bool:
        """Whether an operation works along the rows, whatever the shape of its result."""
        name, arguments, x = one.name, one.arguments, one.operands[0]
        if "pointwise" in tags_of(one.op):  # As in `x / len(x)`.
            numbers = [key for key, each in arguments.items() if isinstance(each, int | float)]
            return any(repr(arguments[key]) != repr(other.arguments[key]) for key in numbers)
        if not self.dims[x] or name in _REARRANGE:
            return False
        dim, rank = self.dims[x][0], len(x.shape)
        if indices := _indices(one):
            if dim in indices:
                return indices[dim] not in own_indices
            return name.startswith("index") and any(self.dims[index] for index in indices.values())
        if name in ("view", "_unsafe_view") and len(dims := self.dims[y := one.results[0]]) == 1:
            return x.shape[dim] == y.shape[dims[0]] and prod(x.shape[:dim]) != prod(y.shape[: dims[0]])
        along = arguments.get("dim", arguments.get("dims"))
        along = [along] if isinstance(along, int) else along or []
        return (
            name in _READ_AS_FLAT
            or (name == "roll" and not along)
            or any(each % rank == dim for each in along)
            or any(word in name and dim >= rank - last for word, last in _LAST_DIMENSIONS.items())
            or bool("batch_norm" in name and arguments.get("training") and dim != 1)
        )

    def own_indices(self, operation: Operation, varying: Marks) -> list[RecordedTensor]:
        """The indices with which each row picks itself, as `arange(n)` in `keys[arange(n), position]`."""
        if offsets := operation.arguments.get("offsets"):  # Those of an embedding bag.
            return [offsets]
        indices = _indices(operation)
        if not indices or not (dims := self.dims[x := operation.operands[0]]) or not (index := indices.get(dims[0])):
            return []
        per_row = x.shape[dims[0]] // self._rows
        # An index that follows the input may point elsewhere next time, unless it only picks within the row's share.
        if not (per_row and self.keeps(index)) or index.contents is None or (per_row == 1 and varying.of([index])):
            return []
        picked = (index.contents.cpu() // per_row).movedim(self.dims[index][0], 0).reshape(self._rows, -1)
        return [index] if (picked == torch.arange(self._rows, device="cpu")[:, None]).all() else []


def _indices(operation: Operation) -> dict[int, RecordedTensor]:
    """The integer indices into an operation's first operand, by the dimension that each indexes."""
    arguments = operation.arguments
    if isinstance(arguments.get("indices"), list):
        return {} if _takes_mask(operation) else {dim: index for dim, index in enumerate(arguments["indices"]) if index}
    if isinstance(arguments.get("index"), RecordedTensor) and "dim" in arguments:
        return {arguments["dim"] % max(1, len(operation.operands[0].shape)): arguments["index"]}
    return {}
