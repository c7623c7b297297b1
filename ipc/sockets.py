"""One process's ZeroMQ sockets."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import zmq

from stepline.ipc.messages import Bundle, pack, unpack

SPIN_SECONDS = 0.002
"""How long a process with a core to itself stays awake for a live stream's next message."""

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Sockets:
    """Receives on one socket and sends to the other processes in `folder`, in order per pair.

    The folder must be private to the user, and new for each set of workers: ZeroMQ would deliver
    queued messages to a restarted peer. Credits bound what is in transit, so the queues have no limit.
    """

    def __init__(self, folder: Path, name: str, wake_on: Sequence[int] = ()) -> None:
        self.folder, self._name = folder, name
        self._to_self: list[Any] = []
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._context.setsockopt(zmq.RECONNECT_IVL, 5)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"ipc://{folder / name}")
        self._peers: dict[str, zmq.Socket[bytes]] = {}
        self._watched: list[Any] = [(source, _POLLIN) for source in (self._inbox, *wake_on)]

    @property
    def has_own_messages(self) -> bool:
        return bool(self._to_self)

    def connect(self, name: str) -> zmq.Socket[bytes]:
        if name not in self._peers:
            self._peers[name] = self._context.socket(zmq.PUSH)
            self._peers[name].connect(f"ipc://{self.folder / name}")
        return self._peers[name]

    def send(self, name: str, message: Any) -> None:
        """It never waits. The message's large arrays are not copied, so they must not change afterwards."""
        if name == self._name:  # between two stages of one process
            self._to_self.append(message)
        elif len(frames := pack(message)) == 1:
            self.connect(name).send(frames[0])
        else:
            # All are made first. Making one may read a file, and the news of that must not go out between two frames.
            self.connect(name).send_multipart([zmq.Frame(each) for each in frames], copy=False)

    def wait(self, timeout: float, spin: bool = False) -> dict[Any, int]:
        """Wait up to `timeout` seconds for a message, or for a `wake_on` descriptor. Returns what is ready.

        With `spin`, it stays awake for the first `SPIN_SECONDS`, since waking takes tens of microseconds.
        """
        timeout = 0 if self._to_self else max(0, timeout)
        awake_until = spin and time.monotonic() + min(timeout, SPIN_SECONDS)
        while spin and time.monotonic() < awake_until:
            if ready := zmq.zmq_poll(self._watched, 0):
                return dict(ready)
        return dict(zmq.zmq_poll(self._watched, math.ceil(timeout * 1000)))

    def receive(self, timeout: float) -> list[Any]:
        """All that has arrived by the end of `wait`."""
        if timeout > 0:
            self.wait(timeout)
        messages, self._to_self = self._to_self, []
        while self._inbox.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            message = unpack(self._inbox.recv(), self._further_frames)
            messages += message.messages if type(message) is Bundle else [message]
        return messages

    def close(self) -> None:
        self._context.destroy()

    def _further_frames(self) -> Iterator[memoryview]:
        while True:
            yield self._inbox.recv(copy=False).buffer
