"""A query inside the runtime: one `Request`, from its submission to its result."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepline.ipc.layout import Steps


class Status(Enum):
    NEW = auto()
    WAITING = auto()
    RUNNING = auto()
    DONE = auto()
    """It has its output or its error, or was cancelled."""


class Listener(Protocol):
    """Hears of its requests from a `RuntimeThread`, in that thread and with no lock held."""

    def deliver(self, events: Sequence["Request | Chunk"]) -> None:
        """Chunks of output and finished requests, in order."""

    def fail(self, error: Exception) -> None:
        """The pipeline has stopped, and nothing more will come."""


class Ragged(Sequence[Any]):
    """Sequences that lie end to end in one array. It stands for a list of them, without an object for each."""

    def __init__(self, steps: np.ndarray, lengths: np.ndarray) -> None:
        self.steps, self.lengths = steps, lengths
        self._ends = lengths.cumsum()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, place: Any) -> Any:
        ends, lengths = self._ends[place], self.lengths[place]
        if isinstance(place, slice):
            return Ragged(self.steps[ends[0] - lengths[0] : ends[-1]], lengths)
        return self.steps[ends - lengths : ends]


class Override(NamedTuple):
    """A request's own settings for one stage."""

    context: Mapping[str, bytes] = {}
    max_steps: int | None = None
    """It holds for all the stages of that one's segment."""


class Request:
    """A batch of queries that are admitted together, and succeed or fail together. Most hold one.

    A client makes it, and the runtime owns it from `submit` until `poll` returns it. Short queries should share one,
    since an object for each costs the host more than their steps cost a GPU. Most attributes have their defaults on
    the class, which keeps the making of one quick.
    """

    def __init__(
        self,
        input: Any,
        id: Any,
        fields: Mapping[str, Any] | None = None,
        listener: Listener | None = None,
        row: int = -1,
    ) -> None:
        self.inputs: Any = [input]
        """Each is nested lists, an array, a dict of those, or any value that the first stage's `encode` takes.

        It is a list, or for a batch perhaps a `Ragged`.
        """
        self.outputs: Any = [None]
        """Each is `decode`'s JSON value, or else `[T, ...]` (no T under `keep: last`), or a dict of such arrays.

        Those of a batch can be read only once.
        """
        self.id = id
        """With the job's seed, it fixes the random draws. Ids may repeat. Those of a batch count up from it."""
        self.fields = fields
        """The input columns that stages read, their `context` values and `max_steps`."""
        self.listener = listener
        self.row = row
        """Its place in a job's input."""

    # How it is to run.
    stream = False
    """Report outputs as they appear, in `Chunk`s, instead of whole at the end."""
    live = False
    """The input arrives in pieces, through `Runtime.feed`."""
    in_turn = False
    """It overtakes no earlier request, even if it is a stream or longer: each of a server's clients is waiting."""
    shares_id = False
    """A record that this runtime does not see has an id that gives the same name to a saved file."""
    is_remote = False
    """It comes from a server's client, who may not name the server's files."""
    wants_text = False
    """A stream's chunks also have the text that they add, if the last stage gives text."""
    overrides: Mapping[int, Override] = {}
    """By the number of the stage."""
    read_ahead = math.inf
    """A stream pauses while this many bytes of its output are unread."""

    # The result.
    values: dict[str, Any] = {}  # noqa: RUF012  (it is replaced, never changed)
    """The values of the carried stages, by name. Each has one of the forms of `output`."""
    truncated = False
    input_steps = output_steps = 0
    """What `encode` made of the query, and what the last model gave. They are not counted in a plain pipeline."""
    error: str | None = None
    """`stage: reason`"""
    refused = False
    """The error lies in the request's own input, not in a model."""
    failed_to_start = False
    """The error is a refusal of a model, in a pipeline that waited for this request to start."""
    files: tuple[Any, ...] = ()
    """In a job, the files that the input names, as `encode` found them."""

    # Where it stands.
    status = Status.NEW
    length = 0
    """About how many steps its inputs have."""
    indices: Sequence[int] = ()
    """In a plain pipeline, the numbers by which the stages know its queries, for those that have started."""
    unfinished = 0
    """The queries that have yet to leave the stages."""
    pieces: tuple[Any, ...] = ()
    """Live input that came before the request was admitted."""
    input_has_ended = False
    sent_bytes = 0
    read_bytes = 0
    """Of a stream's output. Only the runtime writes the first, and only the client the second, so they need no lock."""
    is_paused = False
    crashes = 0
    crashes_alone = 0
    company = math.inf
    """How many queries may run while this one does, its own included. Crashes lower it."""

    @property
    def input(self) -> Any:
        return self.inputs[0]

    @input.setter
    def input(self, value: Any) -> None:
        self.inputs = [value]

    @property
    def output(self) -> Any:
        return self.outputs[0]

    @output.setter
    def output(self, value: Any) -> None:
        self.outputs = [value]

    @property
    def ids(self) -> Sequence[Any]:
        return [self.id] if len(self.inputs) == 1 else range(self.id, self.id + len(self.inputs))

    def fail(self, error: str, refused: bool = False) -> "Request":
        self.output, self.error, self.refused = None, error, refused
        return self


class Chunk(NamedTuple):
    """More output of a streamed request. The client passes it to `Runtime.mark_read` when it is done with it."""

    request: Request
    steps: Steps
    size: int
    """About the bytes that it takes."""
    text: str | None = None

    @property
    def listener(self) -> Listener | None:
        return self.request.listener
