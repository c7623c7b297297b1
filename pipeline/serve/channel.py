"""The connection between the supervisor and one HTTP process, and what travels on it.

A message is a tuple: the name of a method of the receiver, and its arguments. Queries are known by a number that their
HTTP process gives them. Admission limits and read-ahead bound what is in transit, so the buffers have no limit.
"""

import pickle
import socket
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

from stepline.ipc.layout import Steps
from stepline.runtime.request import Override

_LENGTH = struct.Struct("Q")
_BUFFER_BYTES, _PARTS_AT_ONCE = 2**20, 1024


class Query(NamedTuple):
    """What a client asks of the pipeline."""

    input: Any
    ids: tuple[Any, ...] = ()
    """Its id, if it has one. The id may be None."""
    fields: Mapping[str, Any] | None = None
    stream: bool = False
    live: bool = False
    overrides: Mapping[int, Override] = {}


class Piece(NamedTuple):
    """More output of a streamed query."""

    steps: Steps
    size: int
    """What it counts against the stream's read-ahead."""
    text: str | None
    input_steps: int


class Answer(NamedTuple):
    """How a query ended. The fields are those of its `Request`."""

    id: Any
    output: Any = None
    values: Mapping[str, Any] = {}
    truncated: bool = False
    error: str | None = None
    refused: bool = False
    input_steps: int = 0
    output_steps: int = 0


class Channel:
    """One end of a socket pair. No call waits, so the owner polls `socket`. Both raise EOFError if the peer is gone."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._unsent, self._unread = end, deque[bytes | memoryview](), bytearray()
        self._block = memoryview(bytearray(_BUFFER_BYTES))
        end.setblocking(False)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def put(self, *message: Any) -> None:
        """Large arrays are not copied, so they must stay as they are."""
        written: list[Any] = []
        pickle.dump(message, SimpleNamespace(write=written.append), pickle.HIGHEST_PROTOCOL)
        parts = [part.raw() if type(part) is pickle.PickleBuffer else part for part in written]
        self._unsent += _LENGTH.pack(sum(map(len, parts))), *parts

    def flush(self) -> None:
        """Send as much as the socket has room for."""
        try:
            sent = self.socket.sendmsg(islice(self._unsent, _PARTS_AT_ONCE))
        except BlockingIOError:
            return
        except ConnectionError:
            raise EOFError from None
        while sent > 0:
            sent -= len(part := self._unsent.popleft())
        if sent:
            self._unsent.appendleft(memoryview(part)[sent:])

    def receive(self) -> Iterator[tuple[Any, ...]]:
        """The messages that one read completes."""
        try:
            size = self.socket.recv_into(self._block)
        except BlockingIOError:
            return
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        unread = self._unread
        unread += self._block[:size]
        while len(unread) >= _LENGTH.size and (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]) <= len(unread):
            message = pickle.loads(memoryview(unread)[_LENGTH.size : end])
            del unread[:end]
            yield message
