"""The records that index a ring, and their form on the wire."""

import pickle
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack
import numpy as np

NO_ROWS = np.zeros(0, np.int64)


class Outcome(IntEnum):
    TRUNCATED = 1
    FAILED = 2
    CANCELLED = 3


class RequestParams(NamedTuple):
    """What a request asks for, where that is more than a plain run."""

    request: int
    max_steps: int | None
    live: bool
    context: dict[int, dict[str, bytes]]
    """Packed values, by stage and name."""
    first_max_steps: int | None = None
    """A lower limit for only the stage that gets it from the supervisor."""


class EndMarker(NamedTuple):
    """Any end but the usual one."""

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
    params: list[Any]
    done: list[int]
    endings: list[Any]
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


_RECORDS = (DataMessage, CreditMessage)
_INDEX = 0


def pack(message: Any) -> bytes:
    """Index records are msgpack. The supervisor's varied messages are pickled, which their first byte shows."""
    if type(message) in _RECORDS:
        return msgpack.packb((_RECORDS.index(type(message)), *message), default=_pack_index)
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def unpack(data: bytes) -> Any:
    if data.startswith(pickle.PROTO):
        return pickle.loads(data)
    kind, *fields = msgpack.unpackb(data, ext_hook=_unpack_index, strict_map_key=False)
    return _RECORDS[kind](*fields)


def _pack_index(index: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(_INDEX, index.astype(np.int64, copy=False).tobytes())


def _unpack_index(code: int, data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int64)
