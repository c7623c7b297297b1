"""What `encode` may return in place of plain steps. The supervisor reads these, so they need no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Part:
    """The steps of one row of a batch, with settings of its own."""

    steps: Any
    context: Mapping[str, Any] = field(default_factory=dict)
    """Values for the stage's `context`, by name. Each is an array, or a NumPy scalar, of just the declared type."""
    max_steps: int | None = None
    """A lower limit for this row, if the stage generates."""
    note: Any = None
    """Unless None, `decode` gets it as a second argument."""


@dataclass(frozen=True)
class Parts:
    """A value that runs as several rows, each with random draws of its own.

    Each row is decoded, and the model's `join(values)` makes the stage's value of the results, in order. For a
    consumer that splits its text, `join` is also called on the first few results, while later ones still run.
    """

    parts: Sequence[Any]
    """Steps, or a `Part`, for each row."""
    note: Any = None
    """Unless None, `join` gets it as a second argument."""
