"""What clients give to a `Runtime`, and what they get back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepline.workers.file_versions import RecordFile


@dataclass(eq=False, slots=True)
class Query:
    """One input. The runtime knows it by identity, because ids may repeat."""

    input: Any
    """Nested lists, an array, a dict of those, or any value that the first stage's `encode` takes."""
    id: Any
    """With the job's seed, it fixes the query's random draws."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The stages' `context` values and `max_steps`; other keys are ignored."""
    stream: bool = False
    """Report outputs as they appear, instead of whole at the end."""
    live: bool = False
    """The input arrives in pieces, through `Runtime.feed`."""
    tag: Any = None
    """The client's own handle, such as a row number or a future."""
    in_turn: bool = False
    """It overtakes no earlier query, even if it is a stream or longer: each of a server's clients is waiting."""
    lengths: list[int] | None = None
    """It is a bundle, within `Runtime.bundle_limits`: an array of sequences end to end, whose ids count up from `id`.

    Their outputs lie end to end too. It fails as a whole, and a crash fails it; the client then sends them one by one.
    """
    files: tuple[RecordFile, ...] = ()
    """The files that the input names, as `encode` found them. A job's runtime fills it in."""

    @property
    def size(self) -> int:
        """How many sequences it holds, and so how many seats it takes."""
        return len(self.lengths) if self.lengths else 1


class Progress(NamedTuple):
    """More output of a streamed query."""

    query: Query
    output: Any


class Finished(NamedTuple):
    """The one last word on a query that was not cancelled."""

    query: Query
    output: Any = None
    """`decode`'s JSON value, or else NumPy `[T, ...]` (no T under `keep: last`), or a dict of such arrays."""
    truncated: bool = False
    error: str | None = None
    """`stage: reason`"""
    refused: bool = False
    """The error lies in the query's own input, not in a model."""


@dataclass
class StageReport:
    name: str
    devices: list[str]
    takes: str
    gives: str
    dtype: str
    slots: int
    chunk: int
    graphs: bool
    fused: list[str]
    """The operations that run as fused kernels."""
    memory_bytes: int
    """Held on the device, over all replicas."""
    steps: int = 0
    occupancy: float = 0.0
    """Useful steps over `slots` times the steps run."""


@dataclass
class Report:
    """What ran, and how."""

    stages: list[StageReport]
    placement: str
    mps: str
    """`private`, `external`, `off`, `unavailable` or `not needed`."""
    startup_seconds: float
    restarts: int = 0
