"""The supervisor's handle on the fork server, which `fork_server_main` describes."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from stepline.errors import SetupError
from stepline.supervisor.children import Child

_MAIN = "stepline.supervisor.fork_server_main"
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
    """The fork server's message that a worker has exited."""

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


# A fork server inherits the environment, so it is used only if that is still the same: `serve` removes its token.
_head_starts: dict[frozenset[tuple[str, str]], Child] = {}


@contextmanager
def head_start() -> Iterator[None]:
    """Start a fork server now, for the first `ForkServer` that the block makes. It imports torch in the meantime."""
    _head_starts[frozenset(os.environ.items())] = Child(_MAIN)
    try:
        yield
    finally:
        drop_head_start()


def drop_head_start() -> None:
    while _head_starts:
        _head_starts.popitem()[1].close()


class ForkServer:
    """Starts the fork server, and calls its methods. Call `wait_until_ready` before the first `spawn`."""

    def __init__(self, check_interrupt: Callable[[], None]) -> None:
        self._check_interrupt = check_interrupt
        started = _head_starts.pop(frozenset(os.environ.items()), None)
        self._child = started or Child(_MAIN)
        self._process, self._connection = self._child.process, self._child.connection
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
        """Wait until it has imported torch, and return the private folder."""
        folder = self.folder
        while not self._is_ready:
            self._check_interrupt()
            self._is_ready = self.call("has_imported", _WAIT_SECONDS)
        return folder

    def fileno(self) -> int:
        return self._connection.fileno()

    def call(self, method: str, *args: Any) -> Any:
        self._child.send((method, args))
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
        self._child.close()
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
