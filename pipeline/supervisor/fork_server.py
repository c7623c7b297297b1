"""The supervisor's handle on the fork server, which `fork_server_main` describes."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from stepline.errors import SetupError
from stepline.supervisor.children import job_signals_blocked

_QUIT_SECONDS = 10
_CALL_SECONDS = 30
_WAIT_SECONDS = 0.05


class Spawn(NamedTuple):
    """How to start one worker process."""

    name: str
    socket_folder: Path
    working_folder: Path
    import_path: list[str]
    environment: dict[str, str]
    threads: int
    may_use_mps: bool


class Exited(NamedTuple):
    name: str
    code: int


class Crash(Exception):
    """A process died, hung or gave up. The whole set of workers must be replaced."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class WorkerFault(Crash):
    """A worker hung or raised outside its model's step, as it does when its GPU fails."""


class MemoryKill(Crash):
    """The kernel killed a worker for lack of memory. It is not `out_of_memory`, since one query may be to blame."""


_Launched = tuple[subprocess.Popen[bytes], Connection]
_head_starts: dict[object, _Launched] = {}


@contextmanager
def head_start() -> Iterator[None]:
    """Have a fork server import torch from now on, for the first `ForkServer` that is made inside."""
    _head_starts[key := _surroundings()] = _launch()
    try:
        yield
    finally:
        if unused := _head_starts.pop(key, None):
            process, connection = unused
            process.kill()
            process.wait()
            connection.close()


def _surroundings() -> object:
    """What a fork server inherits. One that holds a variable since removed, such as a token, is not used."""
    return frozenset(os.environ.items())


def _launch() -> _Launched:
    ours, theirs = socket.socketpair()
    with theirs, job_signals_blocked():
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.fork_server_main", str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            # Out of the terminal's reach, and of a kill that is aimed at the supervisor's group.
            start_new_session=True,
        )
    return process, Connection(ours.detach())


class ForkServer:
    def __init__(self, check_interrupt: Callable[[], None]) -> None:
        """Returns at once, while the fork server imports torch. `wait_until_ready` comes before the first spawn."""
        self._check_interrupt = check_interrupt
        started = _head_starts.pop(_surroundings(), None)
        self._process, self._connection = started or _launch()
        self._exits: list[Exited] = []
        self._folder: Path | None = None
        self._is_ready = False
        self.is_alive = True

    @property
    def folder(self) -> Path:
        """The private folder."""
        self._folder = self._folder or Path(self.call("make_folder"))
        return self._folder

    def wait_until_ready(self) -> Path:
        """Returns the private folder."""
        folder = self.folder
        while not self._is_ready:
            self._check_interrupt()
            self._is_ready = self.call("has_imported", _WAIT_SECONDS)
        return folder

    def fileno(self) -> int:
        return self._connection.fileno()

    def call(self, method: str, *args: Any) -> Any:
        with suppress(ConnectionError):  # The receive below reports it.
            self._connection.send((method, args))
        # Loading torch's libraries from a slow disk holds the fork server's interpreter for as long as it takes.
        while not self._is_ready and not self._connection.poll(_WAIT_SECONDS):
            self._check_interrupt()
        while self._connection.poll(_CALL_SECONDS):
            if isinstance(message := self._receive(), SetupError):
                raise message
            if not isinstance(message, Exited):
                return message
            self._exits.append(message)
        self._process.kill()
        self.is_alive = False
        raise Crash("the fork server hung")

    def exits(self) -> list[Exited]:
        while self._connection.poll():
            self._exits.append(self._receive())
        exits, self._exits = self._exits, []
        return exits

    def close(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self._connection.send(("quit", ()))
            self._process.wait(_QUIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._connection.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)  # It is still there only if the fork server was killed.

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self.is_alive = False
            if not self._is_ready and self._process.wait() > 0:
                raise SetupError("the workers cannot start: importing torch failed, as shown above") from None
            raise Crash("the fork server died") from None
