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


class Terms(NamedTuple):
    """What a query asks for, where that is more than a plain run."""

    seat: int
    max_steps: int | None
    live: bool
    context: dict[int, dict[str, bytes]]
    """Packed values, by stage and name."""


class Ending(NamedTuple):
    """Any end but the usual one."""

    seat: int
    outcome: int
    reason: str = ""
    refused: bool = False
    """It failed for its input's sake, not the model's."""


class Parcel(NamedTuple):
    """Announces a ring entry. Queries open before its rows, and end after them.

    A query takes a seat: the number by which every stage knows it until its last marker reaches the sink.
    """

    to: str
    lane: int
    size: int
    """Rows in the entry, padding included. With 0, the parcel holds markers only and uses no entry."""
    seats: np.ndarray
    counts: np.ndarray
    positions: np.ndarray | None
    """Where the real rows lie in the entry, seat by seat. None if all are real."""
    opened: list[int]
    keys: list[int]
    """For each opened seat, the seed of its random draws."""
    terms: list[Any]
    done: list[int]
    endings: list[Any]
    """They follow `done`, since a query that is done here may yet be cancelled further on."""


class Credit(NamedTuple):
    """Returns ring entries, and room in the queries' windows."""

    to: str
    lane: int
    entries: int
    seats: np.ndarray
    counts: np.ndarray


_RECORDS = (Parcel, Credit)
_INDEX, _OBJECT = 0, 1


def pack(message: Any) -> bytes:
    """Index records are plain msgpack. The supervisor's rare and varied messages ride inside it, pickled."""
    if type(message) in _RECORDS:
        return msgpack.packb((_RECORDS.index(type(message)), *message), default=_pack_index)
    return msgpack.packb(msgpack.ExtType(_OBJECT, pickle.dumps(message, pickle.HIGHEST_PROTOCOL)))


def unpack(data: bytes) -> Any:
    message = msgpack.unpackb(data, ext_hook=_unpack_extension, strict_map_key=False)
    return _RECORDS[message[0]](*message[1:]) if type(message) is list else message


def _pack_index(index: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(_INDEX, index.astype(np.int64, copy=False).tobytes())


def _unpack_extension(code: int, data: bytes) -> Any:
    return np.frombuffer(data, np.int64) if code == _INDEX else pickle.loads(data)
