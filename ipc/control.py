"""What the supervisor and a worker tell each other. The supervisor imports this, so it needs no torch.

A stage is brought up by `Load`, `Probe`, `Measure`, `Build`, `Connect` and `Accept`, in that order.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from stepline.ipc.costs import Costs, Timing
from stepline.ipc.layout import Layout, Steps
from stepline.ipc.link import LinkConfig
from stepline.ipc.settings import StageSettings

T = TypeVar("T")

SUPERVISOR = "supervisor"
"""The name of the supervisor's process."""
MAX_QUERY_BYTES = 2**30
"""The limit on one query's input, and on its output."""
IN_PLACE_BYTES = 2**19
"""From this many bytes of state a query, a stage keeps it in place, and only for as many queries as it has slots."""


class Kind(Enum):
    """Of an `hf:` stage."""

    CAUSAL = auto()
    SEQ2SEQ = auto()
    WHISPER = auto()
    ENCODER = auto()

    @property
    def generates(self) -> bool:
        return self is not Kind.ENCODER


class Traits(NamedTuple):
    """What an `hf:` stage does with a query, as a server must know it to answer a client's options."""

    kind: Kind | None = None
    max_steps: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    languages: Mapping[str, int] = {}
    """Whisper's token for each language's code."""


@dataclass(frozen=True)
class ModelInfo:
    """What a worker knows of its model before any step."""

    dtype: str | None
    has_weights: bool
    takes_guess: Layout | None
    takes_is_certain: bool
    encodes: bool
    decodes: bool
    max_input: int | None
    slots: int | None
    """Set where the model had to be given its memory at once."""
    free_bytes: int
    under_mps: bool
    chunk: int | None = None
    """What `chunk: auto` is, where the model knows best."""
    joins: bool = False
    """Its `encode` may return `Parts`."""
    traits: Traits = Traits()  # noqa: RUF009  (it is a tuple)


@dataclass(frozen=True)
class ModelSpec:
    """What a model does with input of the type `takes`."""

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
    uncompiled_operations: int = 0
    """What a step takes until the compiler is done, if the stage does not wait for that."""
    state_bytes: int = 0
    kv_step_bytes: int = 0
    """What each step adds to a query's keys and values."""
    most_steps: int | None = None
    """The rows of the table that `kv.position` indexes."""
    position_table: str = ""
    """That table's name, if it has one."""
    layerwise_share: float = 0.0
    """The share of its step's operations that take a whole chunk at once."""
    gives_one: bool = False
    """Under `per: batch`, it gives one value for each query, which travels as a sequence of one."""
    batch_steps: int = 0
    """Under `per: batch`, the steps in a batch that keep the device busy."""
    is_random: bool = False
    """Under `per: batch`, two calls with the same arguments give different results."""


class ZipInput(NamedTuple):
    """One of the links whose steps a stage zips."""

    name: str
    link: LinkConfig
    rings_on_gpu: tuple[bool, ...]
    spans: tuple[tuple[int, int, int], ...]
    """For each field, its offset in the link's rows, its offset in the zipped rows, and its bytes."""


class CoreShares(NamedTuple):
    """How the processes on the CPU divide its cores."""

    threads: tuple[int, ...]
    own: int
    """This process's place in `threads`."""
    most: int


@dataclass(frozen=True)
class EngineConfig:
    """The sizes and links of one replica of a stage."""

    stage: int
    slots: int
    chunk: int
    input_link: LinkConfig
    """For a stage that zips, it describes the zipped rows."""
    output_link: LinkConfig
    """Of several, the one with the smallest window."""
    rings_on_gpu: tuple[bool, ...]
    """For each producer, whether its ring lies in this stage's GPU memory."""
    checks_tokens: bool
    """The supervisor checks the token ids that it sends. A stage checks those that another stage sends."""
    threads: int = 1
    core_shares: CoreShares | None = None
    """Given these, the stage borrows the threads of idle ones."""
    costs: Costs | None = None
    """Given these, a batch of short requests takes fewer steps than `chunk` where that is faster."""
    zipped: tuple[ZipInput, ...] = ()
    output_links: tuple[LinkConfig, ...] = ()
    spins: bool = False
    """The machine has cores to spare, so the worker may stay awake between a live stream's steps."""


@dataclass(frozen=True)
class BuildResult:
    offers: list[list[Any]]
    """For each input link, a ring for each producer."""
    graphs: bool
    notes: list[str]


class Usage(NamedTuple):
    steps: int
    slot_steps: int
    """The steps that full batches would have taken."""
    memory_bytes: int
    fused: list[str]
    compiled: str = "no"
    """What Inductor has compiled, in words."""
    layer_by_layer: float = 0.0
    """The share of a step's operations that take a whole chunk at once."""


class Activity(IntEnum):
    BUSY = 0
    STARVED = 1
    """No request has enough input."""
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


class Command(Generic[T]):
    """Something for a worker to do. It answers with a `T`."""

    grace_seconds: ClassVar[float] = 0
    """How long it may take, beyond the stage's timeout."""


@dataclass(frozen=True)
class Load(Command[ModelInfo]):
    grace_seconds = math.inf  # It may be a download.

    settings: StageSettings
    replica: int
    seed: int
    tf32: bool
    gpu: int | None
    """Its number among those that the worker sees, or None for the CPU."""
    sharers: int
    """The replicas on this device, this one included."""
    slots_limit: int
    """The most that `slots: auto` may choose."""


@dataclass(frozen=True)
class Probe(Command[ModelSpec]):
    """Run the start-up checks."""

    grace_seconds = 120

    takes: Layout
    extremes: bool
    """Whether they may use extreme inputs, which can kill a model that would never meet them."""


@dataclass(frozen=True)
class Measure(Command[tuple[Timing, ...]]):
    """Time batches at as many of `widths` as are worth it."""

    grace_seconds = 600

    config: EngineConfig
    widths: list[int]
    turns: Path
    """A lock file, through which stages take turns on a GPU."""


@dataclass(frozen=True)
class Build(Command[BuildResult]):
    """Allocate the state and the input rings, and capture graphs."""

    grace_seconds = 600

    config: EngineConfig


@dataclass(frozen=True)
class Connect(Command[list[list[Any]]]):
    """Attach to each consumer's ring, and answer its offer. Both are listed by link, and then by replica."""

    offers: list[list[Any]]


@dataclass(frozen=True)
class Accept(Command[bool]):
    """Take each producer's answer, and say whether its test pattern arrived intact."""

    answers: list[list[Any]]


class GetUsage(Command[Usage]):
    pass


class KeepOrder(Command[None]):
    """From now on, finish requests in about the order they came."""


class RecordInputs(Command[None]):
    """For `verify`: keep all input from now on, and let requests join the batch one at a time."""


class GetInputs(Command[dict[int | None, np.ndarray]]):
    pass


@dataclass(frozen=True)
class StartProfile(Command[None]):
    turns: Path | None


class StopProfile(Command[Recording]):
    pass


@dataclass(frozen=True)
class LoadCodec(Command[None]):
    """Load a model on the CPU, for its work on whole values."""

    grace_seconds = math.inf

    settings: StageSettings
    seed: int


class ReturnRecordFiles(Command[None]):
    """From now on, answer each `Encode` with the files that its record names too. A job keeps them."""


class CodecCommand(Command[Any]):
    """Work on one query's value. If it fails, only that query does."""


@dataclass(frozen=True)
class Encode(CodecCommand):
    value: Any
    names: dict[str, Any] | None = None
    is_remote: bool = False
    """The value is as a server's client sent it."""


@dataclass(frozen=True)
class Apply(Encode):
    """Call the function of a `per: value` stage."""

    key: int = 0
    """Seeds its random draws."""


@dataclass(frozen=True)
class Decode(CodecCommand):
    steps: Steps
    note: Any = None
    is_open: bool = False
    """More steps may follow, and must not change this much of the value."""


@dataclass(frozen=True)
class Each(CodecCommand):
    """`Encode` or `Decode` many values. The answer has a result for each, or a `Failure`."""

    kind: type[Encode | Decode]
    values: list[Any]


@dataclass(frozen=True)
class Join(CodecCommand):
    values: list[Any]
    note: Any = None


@dataclass(frozen=True)
class Split(CodecCommand):
    value: Any


class SplitText(NamedTuple):
    """The answer to `Split`."""

    parts: list[str]
    separators: list[str]
    """What stands before each part, and after the last."""


@dataclass(frozen=True)
class Blank(CodecCommand):
    """Asks for the stage's value for a text without parts."""

    text: str
    steps: Steps | None
    """Made-up outputs of the stage's model, for its `decode` to show its type on."""


class CommandMessage(NamedTuple):
    number: int
    to: str
    """The replica or codec."""
    command: Command[Any]


class Failure(NamedTuple):
    """An exception in a worker."""

    text: str
    out_of_memory: bool = False
    mixes_rows: bool = False
    key: str = ""
    """The stage's setting that is at fault, if one is."""


class Reply(NamedTuple):
    number: int
    value: Any = None
    failure: Failure | None = None
    files: tuple[Any, ...] = ()
    """For a job's `Encode`, the files that the record names."""
    seconds: float = 0.0


class Progress(NamedTuple):
    """How far a long piece of work is, as in `Downloading gpt2: 120 of 548 MB`."""

    what: str
    done: int
    total: int
    unit: str


class Heartbeat(NamedTuple):
    process: str
    stalled_for: float
    usage: dict[str, Usage]
    progress: list[Progress]


class Fatal(NamedTuple):
    """A worker's loop has ended."""

    process: str
    failure: Failure
