"""The type of one step, and how it lies in a row of bytes."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)

Steps = np.ndarray | dict[str, np.ndarray]
"""A sequence on the host: `[T, ...]`, or a dict of such."""


class Field(NamedTuple):
    """One tensor of a step. A bare tensor has no name."""

    name: str | None
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, text: str, name: str | None = None) -> Self:
        """Read `int64` or `float32[80]`."""
        match = re.fullmatch(r"(\w+)(?:\[([1-9]\d*(?:,[1-9]\d*)*)?\])?", text.replace(" ", ""))
        if not match or match[1] not in DTYPES:
            raise ValueError(f"{text!r} is not a type such as int64 or float32[80]; the names are {', '.join(DTYPES)}")
        return cls(name, match[1], tuple(map(int, match[2].split(","))) if match[2] else ())

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.shape) or ''}"
        return text if self.name is None else f"{self.name}: {text}"


@dataclass(frozen=True)
class Layout:
    """The tensors of one step, side by side in a row, each aligned to its item size."""

    fields: tuple[Field, ...]

    @classmethod
    def parse(cls, text: str | dict[str, str]) -> Self:
        if isinstance(text, str):
            return cls((Field.parse(text),))
        return cls(tuple(Field.parse(each, name) for name, each in text.items()))

    @cached_property
    def is_dict(self) -> bool:
        return self.fields[0].name is not None

    @property
    def float_fields(self) -> int:
        return sum(field.is_float for field in self.fields)

    def under(self, name: str) -> tuple[Field, ...]:
        """Its fields as part of a zipped step: `name`, or for a dict `name.field`."""
        return tuple(field._replace(name=f"{name}.{field.name}" if self.is_dict else name) for field in self.fields)

    def as_integers(self) -> "Layout":
        return Layout(tuple(field._replace(dtype="int64") for field in self.fields))

    @cached_property
    def record(self) -> np.dtype[Any]:
        return np.dtype([(f"f{i}", field.dtype, field.shape) for i, field in enumerate(self.fields)], align=True)

    @cached_property
    def element(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """A step's dtype and shape in a NumPy array. A dict is one `record`."""
        return (self.record, ()) if self.is_dict else (np.dtype(self.fields[0].dtype), self.fields[0].shape)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(place[1] for place in (self.record.fields or {}).values())

    @cached_property
    def row_bytes(self) -> int:
        return self.record.itemsize

    def pack(self, steps: np.ndarray) -> np.ndarray:
        """An array of `element`s, as `uint8[T, row_bytes]`."""
        return np.ndarray((len(steps), self.row_bytes), np.uint8, np.ascontiguousarray(steps))

    def unpack(self, rows: np.ndarray) -> Steps:
        """`rows` must be contiguous."""
        dtype, shape = self.element
        records = np.ndarray((rows.size // self.row_bytes, *shape), dtype, rows)
        if not self.is_dict:
            return records
        return {str(field.name): records[f"f{i}"].copy() for i, field in enumerate(self.fields)}

    def __str__(self) -> str:
        text = ", ".join(map(str, self.fields))
        return f"{{{text}}}" if self.is_dict else text
