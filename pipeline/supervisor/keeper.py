"""The supervisor's handle on the keeper process, which `keeper_main` describes."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from stepline.errors import SetupError

_QUIT_SECONDS = 10
_CALL_SECONDS = 30


class Spawn(NamedTuple):
    name: str
    mailboxes: Path
    working_folder: Path
    import_path: list[str]
    environment: dict[str, str]
    threads: int
    may_use_mps: bool


class Exited(NamedTuple):
    name: str
    code: int


class Crash(Exception):
    """A process died, hung or gave up. The whole chain must be replaced."""

    def __init__(self, message: str, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Keeper:
    def __init__(self, check_interrupt: Callable[[], None]) -> None:
        """Returns at once, while the keeper imports torch. `wait_until_ready` comes before any other call."""
        self._check_interrupt = check_interrupt
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.keeper_main", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Out of the terminal's reach, and of a kill that is aimed at the supervisor's group.
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._exits: list[Exited] = []
        self._folder: Path | None = None
        self._contacted = False
        self.is_alive = True
        self.has_cuda = False
        """Whether torch was built with CUDA."""

    def wait_until_ready(self) -> Path:
        """Returns the private folder."""
        if self._folder is None:
            while not self._connection.poll(0.05):
                self._check_interrupt()
            try:
                self.has_cuda = self._receive()
            except Crash:
                if self._process.wait() > 0:
                    raise SetupError("the workers cannot start: importing torch failed, as shown above") from None
                raise
            self._contacted = True
            self._folder = Path(self.call("make_folder"))
        return self._folder

    def fileno(self) -> int:
        return self._connection.fileno()

    def call(self, method: str, *args: Any) -> Any:
        with suppress(ConnectionError):  # The receive below reports it.
            self._connection.send((method, args))
        while self._connection.poll(_CALL_SECONDS):
            if not isinstance(message := self._receive(), Exited):
                return message
            self._exits.append(message)
        self._process.kill()
        self.is_alive = False
        raise Crash("the keeper process hung")

    def exits(self) -> list[Exited]:
        while self._connection.poll():
            self._exits.append(self._receive())
        exits, self._exits = self._exits, []
        return exits

    def close(self) -> None:
        if self._contacted:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._connection.send(("quit", ()))
                self._process.wait(_QUIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._connection.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)  # It is still there only if the keeper was killed.

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self.is_alive = False
            raise Crash("the keeper process died") from None
