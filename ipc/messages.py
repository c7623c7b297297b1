"""The records that index a ring, and their form on the wire."""

import pickle
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack
import numpy as np

_INDEX = np.dtype(np.int64)
NO_ROWS = np.zeros(0, _INDEX)
# An array of this many bytes travels as a frame of its own, which spares several copies.
_LARGE_BYTES = 2**16


class Outcome(IntEnum):
    FAILED = 1
    CANCELLED = 2


class RequestParams(NamedTuple):
    """What a request asks for, where that is more than a plain run."""

    request: int
    max_steps: int | None
    live: bool
    context: dict[int, dict[str, bytes]]
    """Packed values, by stage and name."""
    first_max_steps: int | None = None
    """A lower limit for only the stage that gets it from the supervisor."""
    streamed: bool = False
    """Someone is waiting for its first output."""


class EndMarker(NamedTuple):
    """The end of a request that gives no result."""

    request: int
    outcome: int
    reason: str = ""
    refused: bool = False
    """It failed for its input's sake, not the model's."""


class DataMessage(NamedTuple):
    """Announces a ring entry. Requests open before its rows, and end after them.

    Stages know a request by its index, which it keeps until its last marker reaches the sink.
    """

    to: str
    channel: int
    size: int
    """Rows in the entry, padding included. With 0, the message holds markers only and uses no entry."""
    requests: np.ndarray
    counts: np.ndarray
    positions: np.ndarray | None
    """Where the real rows lie in the entry, request by request. None if all are real."""
    opened: list[int]
    keys: list[int]
    """For each opened request, the seed of its random draws. Empty where no stage draws."""
    params: list[RequestParams]
    done: list[int]
    truncated: list[int]
    """Those of `done` that some stage cut off at its `max_steps`."""
    endings: list[EndMarker]
    """They follow `done`, since a request that is done here may yet be cancelled further on."""


class CreditMessage(NamedTuple):
    """Returns ring entries, and room in the requests' windows."""

    to: str
    channel: int
    entries: int
    requests: np.ndarray
    counts: np.ndarray


class Bundle(NamedTuple):
    """Messages that are pickled and sent together, which takes a fraction of the time."""

    messages: list[Any]


def collect_large(large: list[memoryview]) -> Callable[[pickle.PickleBuffer], bool]:
    """A `buffer_callback` for pickle, which then puts the bytes of large arrays in `large` and not in its output."""

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE_BYTES:
            large.append(buffer.raw())
        return not is_large

    return stays_inside


def pack(message: Any) -> list[Any]:
    """The frames of a message. Index records are msgpack. The others are pickled, which their first byte shows."""
    if type(message) is DataMessage:
        to, channel, size, requests, counts, positions, *markers = message
        places = None if positions is None else _to_bytes(positions)
        return [msgpack.packb((to, channel, size, _to_bytes(requests), _to_bytes(counts), places, *markers))]
    if type(message) is CreditMessage:
        return [msgpack.packb((*message[:3], _to_bytes(message.requests), _to_bytes(message.counts)))]
    large: list[memoryview] = []
    return [pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=collect_large(large)), *large]


def unpack(first: bytes, further: Callable[[], Iterator[memoryview]]) -> Any:
    """`further` gives the message's other frames, and is read only as far as there are any."""
    if first.startswith(pickle.PROTO):
        return pickle.loads(first, buffers=further())
    to, channel, size, requests, counts, *rest = msgpack.unpackb(first, strict_map_key=False)
    head = to, channel, size, np.frombuffer(requests, _INDEX), np.frombuffer(counts, _INDEX)
    if not rest:
        return CreditMessage(*head)
    places, opened, keys, params, done, truncated, endings = rest
    params, endings = params and list(map(RequestParams._make, params)), endings and list(map(EndMarker._make, endings))
    positions = None if places is None else np.frombuffer(places, _INDEX)
    return DataMessage(*head, positions, opened, keys, params, done, truncated, endings)


def _to_bytes(index: np.ndarray) -> bytes:
    return (index if index.dtype is _INDEX else index.astype(_INDEX)).tobytes()
