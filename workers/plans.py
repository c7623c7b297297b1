"""What the supervisor and a worker tell each other. The supervisor imports this, so it needs no torch."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from stepline.ipc.layout import Layout
from stepline.ipc.link import LinkPlan
from stepline.workers.costs import Costs
from stepline.workers.file_versions import RecordFile
from stepline.workers.settings import StageSettings

SUPERVISOR = "supervisor"
"""The supervisor's mailbox."""
MAX_QUERY_BYTES = 2**30


@dataclass(frozen=True)
class Assignment:
    """One replica of a stage, for a worker to load."""

    settings: StageSettings
    index: int
    replica: int
    seed: int
    tf32: bool
    on_gpu: bool
    sharers: int
    """The replicas on this device, this one included."""
    slots_limit: int
    """The most that `slots: auto` may choose."""
    between: tuple[StageSettings, StageSettings] | None = None
    """Set for the stage that turns one language model's tokens into text, and that into the next one's tokens."""
    codec: bool = False
    """Only the model's `encode` and `decode` are wanted."""
    gpu_index: int = 0
    """The number of its GPU, among those that the worker's process sees."""


@dataclass(frozen=True)
class Loaded:
    """What a worker knows of its model before any step."""

    dtype: str | None
    takes_guess: Layout | None
    takes_is_certain: bool
    encodes: bool
    decodes: bool
    max_input: int | None
    slots: int | None
    """Set where the model had to be given its memory at once."""
    free_bytes: int
    under_mps: bool


@dataclass(frozen=True)
class Traits:
    """What a stage does with input of type `takes`."""

    takes: Layout
    gives: Layout
    bounds: dict[int, tuple[int, int]]
    """The half-open range of valid token ids, by the input field's number."""
    whole_input: bool
    burst: int = 1
    """The most outputs in one step."""
    has_emit: bool = False
    """Whether a step or `flush` may skip outputs."""
    flush_width: int = 0
    uses_rng: bool = False
    operations: int = 0
    state_bytes: int = 0


@dataclass(frozen=True)
class Blueprint:
    """The sizes and links of one stage."""

    slots: int
    chunk: int
    inlet: LinkPlan
    outlet: LinkPlan
    gpu_lanes: tuple[bool, ...]
    """For each producer, whether its ring lies in this stage's GPU memory."""
    checks_tokens: bool
    """The source checks the first stage's token ids. Later stages check their own."""
    threads: int = 1
    costs: Costs | None = None
    """Given these, a batch of short queries takes fewer steps than `chunk` where that is faster."""


@dataclass(frozen=True)
class Built:
    """A built stage's offer of a ring to each producer, and its notes for the user."""

    offers: list[Any]
    graphs: bool
    notes: list[str] = field(default_factory=list)


class Usage(NamedTuple):
    steps: int
    slot_steps: int
    """The steps that full batches would have taken."""
    memory_bytes: int
    fused: list[str]


class Activity(IntEnum):
    BUSY = 0
    STARVED = 1
    """No query has enough input."""
    BLOCKED = 2
    """The next stage has no room."""
    OVERHEAD = 3
    """There is work, and the host is still handing batches in or out."""


class Recording(NamedTuple):
    """One replica's batches. Times are `time.monotonic`'s, and the arrays have one entry a batch."""

    launched: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    rows: np.ndarray
    work_seconds: float
    changes: list[tuple[float, Activity]]
    """From each time on, why the device is idle whenever it has no batch."""
    waits_on_device: bool
    """Input is announced before it is computed, so a launched batch may yet wait for it."""
    steps: int
    slot_steps: int


class Request(NamedTuple):
    """Asks `target` in a worker to run one of its methods."""

    number: int
    target: str
    method: str
    args: tuple[Any, ...]


class Reply(NamedTuple):
    number: int
    value: Any = None
    error: str | None = None
    out_of_memory: bool = False
    files: tuple[RecordFile, ...] = ()
    """For a job's `encode`, the files that the record names."""


class Heartbeat(NamedTuple):
    mailbox: str
    stalled_for: float
    usage: dict[str, Usage]


class Fatal(NamedTuple):
    """The error that ended a worker's loop."""

    mailbox: str
    error: str
    out_of_memory: bool
