"""Messages between a pipeline's processes, over Unix sockets. Each is its length in 8 bytes, and then its bytes.

A message goes from the thread that sends it straight to the one that receives it. A library such as ZeroMQ passes it
through a thread of its own on each side, and waking those takes longer than a live step's work.
"""

import queue
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepline.ipc.messages import Bundle, pack, unpack

SPIN_SECONDS = 0.002
"""How long a process with a core to itself stays awake for a live stream's next message."""

_LENGTH = struct.Struct("Q")
# A larger message is written and read in one call each, since every call may have to wait for the GIL afterwards.
_SMALL_BYTES = 2**16
# As a `timeval`: how long such a read may wait, in case the sender has been stopped.
_READ_TIMEOUT = struct.pack("ll", 0, 10_000)
_RECONNECT_SECONDS = 0.005
_DONT_WAIT, _WAIT_ALL, _NO_SIGNAL = int(socket.MSG_DONTWAIT), int(socket.MSG_WAITALL), int(socket.MSG_NOSIGNAL)


class Sockets:
    """Receives from and sends to the other processes in `folder`, in order per pair. Sending never waits.

    The folder must be private to the user, and new for each set of workers, or queued messages would reach a restarted
    peer. Credits bound what is in transit, so the queues have no limit.
    """

    def __init__(self, folder: Path, name: str, wake_on: Sequence[int] = ()) -> None:
        self._folder, self._name = folder, name
        self._to_self: list[Any] = []
        self._outgoing: dict[str, _Outgoing] = {}
        self._incoming: dict[int, _Incoming] = {}
        self._listener, self._poller = socket.socket(socket.AF_UNIX), select.epoll()
        self._listener.bind(str(folder / name))
        self._listener.listen(socket.SOMAXCONN)
        for descriptor in (self._listener.fileno(), *wake_on):
            self._poller.register(descriptor, select.EPOLLIN)

    @property
    def has_own_messages(self) -> bool:
        return bool(self._to_self)

    def send(self, name: str, message: Any) -> None:
        if name == self._name:  # between two stages of one process
            self._to_self.append(message)
            return
        data = pack(message)
        if name not in self._outgoing:
            self._outgoing[name] = _Outgoing(str(self._folder / name))
        self._outgoing[name].write(_LENGTH.pack(len(data)) + data)

    def wait(self, timeout: float, spin: bool = False) -> dict[int, int]:
        """Wait up to `timeout` seconds for a message, or for a `wake_on` descriptor. Returns the ready descriptors.

        With `spin`, it stays awake for the first `SPIN_SECONDS`, since waking takes tens of microseconds.
        """
        if self._to_self or timeout < 0:
            timeout = 0
        awake_until = spin and time.monotonic() + min(timeout, SPIN_SECONDS)
        while spin and time.monotonic() < awake_until:
            if ready := self._poller.poll(0):
                return dict(ready)
        return dict(self._poller.poll(timeout))

    def receive(self, timeout: float) -> list[Any]:
        """All that has arrived by the end of `wait`."""
        ready, messages, self._to_self = list(self.wait(timeout)), self._to_self, []
        for descriptor in ready:
            if incoming := self._incoming.get(descriptor):
                if not incoming.read(messages):
                    self._poller.unregister(descriptor)
                    self._incoming.pop(descriptor).socket.close()
            elif descriptor == self._listener.fileno():
                incoming = _Incoming(self._listener.accept()[0])
                self._incoming[incoming.socket.fileno()] = incoming
                self._poller.register(incoming.socket, select.EPOLLIN)
                ready += self.wait(0)  # It may have messages already, and more peers may be waiting.
        return messages

    def close(self) -> None:
        for outgoing in self._outgoing.values():
            outgoing.close()
        for incoming in self._incoming.values():
            incoming.socket.close()
        self._listener.close()
        self._poller.close()


class _Incoming:
    """The connection from one peer."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._unread, self._missing = connection, bytearray(), 0
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _READ_TIMEOUT)

    def read(self, messages: list[Any]) -> bool:
        """Append the messages that have arrived whole. Returns False once the peer has gone."""
        while True:
            size, flags = (self._missing, _WAIT_ALL) if self._missing > _SMALL_BYTES else (_SMALL_BYTES, _DONT_WAIT)
            try:
                data = self.socket.recv(size, flags)
            except (BlockingIOError, ConnectionError) as error:
                return isinstance(error, BlockingIOError)
            self._unread += data
            self._unpack(messages)
            if len(data) < size:
                return bool(data)

    def _unpack(self, messages: list[Any]) -> None:
        unread, self._missing = self._unread, 0
        while len(unread) >= _LENGTH.size:
            if (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]) > len(unread):
                self._missing = end - len(unread)
                return
            message = unpack(memoryview(unread)[_LENGTH.size : end])
            messages += message.messages if type(message) is Bundle else [message]
            del unread[:end]


class _Outgoing:
    """The connection to one peer. What cannot be written at once is left to a thread, and so is all that follows it.

    Messages to a peer that has died are dropped. The supervisor learns of the death from the fork server.
    """

    def __init__(self, path: str) -> None:
        self._path, self._socket = path, socket.socket(socket.AF_UNIX)
        self._socket.setblocking(True)
        self._is_connected, self._is_closed = self._socket.connect_ex(path) == 0, False
        self._backlog: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued = self._written = 0
        """Messages of the backlog. Each count has one writer, so they need no lock."""
        self._thread: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        if self._is_connected and self._written == self._queued and len(data) <= _SMALL_BYTES:
            try:
                if not (data := data[self._socket.send(data, _DONT_WAIT | _NO_SIGNAL) :]):
                    return
            except BlockingIOError:
                pass
            except ConnectionError:
                return
        self._queued += 1
        self._backlog.put(data)
        if self._thread is None:
            self._thread = threading.Thread(target=self._write_backlog, name="stepline-sender", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._backlog.put(b"")
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This ends a write that is waiting.
        if self._thread:
            self._thread.join()
        self._socket.close()

    def _write_backlog(self) -> None:
        while not (self._is_connected or self._is_closed):  # The peer may still be starting.
            time.sleep(_RECONNECT_SECONDS)
            self._is_connected = self._socket.connect_ex(self._path) == 0
        while (data := self._backlog.get()) and not self._is_closed:
            with suppress(ConnectionError):
                self._socket.sendall(data, _NO_SIGNAL)
            del data  # It may be a whole model.
            self._written += 1
