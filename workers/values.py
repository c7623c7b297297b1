"""What a step takes and gives: values, which links carry as rows of bytes, and nested state."""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from stepline.ipc.layout import DTYPES, Field, Layout, Steps
from stepline.workers.errors import ModelError, kv_advice

Value = Tensor | dict[str, Tensor]
"""A step's input or output."""
State = dict[str, Tensor]
"""A model's nested state as one flat dict. Its keys, such as `state[0]['h']`, read well in a message."""


def each(function: Callable[..., Tensor], *values: Any) -> Value:
    """Apply `function` to the matching tensors of several values."""
    if isinstance(values[0], Tensor):
        return function(*values)
    return {name: function(*(value[name] for value in values)) for name in values[0]}


def tensors(value: Value) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value.values())


def named(value: Value) -> Mapping[Any, Tensor]:
    """The value's tensors by name. A bare tensor's name is None."""
    return {None: value} if isinstance(value, Tensor) else value


def is_plain(value: Any) -> bool:
    """Whether this is an ordinary dense tensor, and not a subclass, a sparse or a nested one."""
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested


def where_rows(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Rows are selected, never multiplied by a mask: that would keep a NaN."""
    return torch.where(mask.view(*mask.shape, *[1] * (max(chosen.dim(), other.dim()) - mask.dim())), chosen, other)


def flatten(nest: Any, path: str = "state") -> State:
    """Unlike torch's pytrees, this takes a list for a tuple and a dict in any order, as a plain loop does."""
    if isinstance(nest, Tensor):
        return {path: nest}
    if nest is None:
        return {}
    if not isinstance(nest, Mapping | list | tuple):
        raise ModelError(
            f"{path} is a Python {type(nest).__name__}, which all queries would share; "
            f"keep state in tensors with one row per query, such as torch.zeros(n, dtype=torch.long)"
            + kv_advice(type(nest) is int or "Cache" in type(nest).__name__)
        )
    leaves: State = {}
    for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        leaves.update(flatten(child, f"{path}[{key!r}]"))
    return leaves


def unflatten(like: Any, leaves: State, path: str = "state") -> Any:
    """A nest shaped as `like`, holding `leaves`."""
    if isinstance(like, Mapping):
        return {key: unflatten(child, leaves, f"{path}[{key!r}]") for key, child in like.items()}
    if isinstance(like, list | tuple):
        children = [unflatten(child, leaves, f"{path}[{i}]") for i, child in enumerate(like)]
        return getattr(like, "_make", type(like))(children)
    return None if like is None else leaves[path]


def assemble(layout: Layout, parts: list[Tensor]) -> Value:
    return {str(f.name): part for f, part in zip(layout.fields, parts, strict=True)} if layout.is_dict else parts[0]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(value: Any, leading: tuple[int, ...]) -> Layout:
    """The type of one step of `value`, whose tensors must start with the dimensions `leading`."""
    parts = value if isinstance(value, dict) else {None: value}
    if not parts or not all(isinstance(tensor, Tensor) for tensor in parts.values()):
        raise ModelError(f"the output should be a tensor or a flat dict of tensors, not {_describe(value)}")
    fields = []
    for name, tensor in parts.items():
        field = Field(name, dtype_name(tensor.dtype), tuple(tensor.shape[len(leading) :]))
        if tensor.shape[: len(leading)] != leading:
            raise ModelError(f"the output has shape {list(tensor.shape)}, which should start with {list(leading)}")
        if field.dtype not in DTYPES or 0 in field.shape or not isinstance(name, str | None):
            raise ModelError(f"an output of type {field} cannot travel between stages")
        fields.append(field)
    return Layout(tuple(fields))


def pack(value: Value, layout: Layout, leading: tuple[int, ...]) -> Tensor:
    """`[*leading, ...]` as contiguous `uint8[rows, row_bytes]`."""
    found = layout_of(value, leading)
    if set(found.fields) != set(layout.fields):
        raise ModelError(f"the output's type changed from {layout} to {found}; it must be the same for every step")
    if isinstance(value, Tensor):
        return _as_bytes(value).view(-1, layout.row_bytes)
    first = tensors(value)[0]
    rows = first.new_zeros(first.shape[: len(leading)].numel(), layout.row_bytes, dtype=torch.uint8)
    for field, start in zip(layout.fields, layout.offsets, strict=True):
        rows[:, start : start + field.bytes] = _as_bytes(value[str(field.name)]).view(-1, field.bytes)
    return rows


def unpack(rows: Tensor, layout: Layout, leading: tuple[int, ...]) -> Value:
    """The reverse of `pack`."""
    parts = [
        _as_bytes(rows[:, start : start + field.bytes]).view(getattr(torch, field.dtype)).view(*leading, *field.shape)
        for field, start in zip(layout.fields, layout.offsets, strict=True)
    ]
    return assemble(layout, parts)


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.contiguous().view(-1)
    # A tensor of one element or none counts as contiguous with any stride, but cannot be reinterpreted with it.
    return (flat if flat.numel() > 1 else flat.new_empty(flat.shape).copy_(flat)).view(torch.uint8)


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict of {sorted({type(item).__name__ for item in value.values()})}"
    return f"a {type(value).__name__}"


def to_arrays(value: Any) -> Any:
    """A tensor, or a dict of them, as NumPy on the host. Anything else is returned as it is."""
    if isinstance(value, dict):
        return {name: to_arrays(part) for name, part in value.items()}
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return to_arrays(value.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    return value.numpy(force=True).copy()


def to_tensors(steps: Steps) -> Value:
    if isinstance(steps, dict):
        return {name: torch.as_tensor(to_tensors(part)) for name, part in steps.items()}
    if steps.dtype.type is ml_dtypes.bfloat16:
        return torch.from_numpy(steps.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(steps)
