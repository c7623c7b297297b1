"""One set of worker processes. Every wait on them also watches for their death."""

import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stepline.errors import SetupError, WrongResultsError
from stepline.ipc.control import SUPERVISOR, Command, CommandMessage, Fatal, Heartbeat, Progress, Reply, Usage
from stepline.ipc.link import Address
from stepline.ipc.messages import Bundle
from stepline.ipc.sockets import Sockets
from stepline.supervisor.fork_server import Crash, ForkServer, MemoryKill, Spawn, WorkerFault
from stepline.supervisor.gpus import VISIBLE
from stepline.supervisor.status import Status
from stepline.workers import cgroups
from stepline.workers.disk_cache import FOLDER_VARIABLE, cache_folder
from stepline.workers.file_versions import FileEvent

T = TypeVar("T")

_WATCH_SECONDS = 0.05
# An import can hold the interpreter for seconds, and the heartbeat with it.
_START_UP_SILENCE = 15.0


@dataclass
class _Process:
    label: str
    timeout: float
    moved_at: float
    progress: Sequence[Progress] = ()


class WorkerGroup:
    """Starts workers through the fork server, sends them commands, and raises `Crash` once any of them fails."""

    def __init__(
        self, fork_server: ForkServer, socket_folder: Path, wake: list[int], check_interrupt: Callable[[], None]
    ) -> None:
        socket_folder.mkdir()
        self.sockets = Sockets(socket_folder, SUPERVISOR, wake_on=wake)
        self._turns_file = os.memfd_create("stepline-turns")
        os.fchmod(self._turns_file, 0o600)
        self.turns = Path(f"/proc/{os.getpid()}/fd/{self._turns_file}")
        """A lock file for the workers. It is in memory, because TMPDIR's file system may have no locks."""
        self.labels: dict[Address, str] = {}
        """The stage that each replica or codec belongs to, for messages."""
        self.locators: dict[Address, Callable[[str], str]] = {}
        """`Config.locate` for that stage."""
        self.usage: dict[str, Usage] = {}
        self.file_events: list[FileEvent] = []
        """What the workers have reported of the models' files, for the runtime to take."""
        self.is_starting = True
        self.status: Status | None = None
        """Shows the waits of start-up."""
        self._fork_server, self._socket_folder, self._check_interrupt = fork_server, socket_folder, check_interrupt
        self._processes: dict[str, _Process] = {}
        self._numbers = itertools.count()
        self._unread: list[Any] = []
        self._crash: Crash | WrongResultsError | None = None
        self._watched_at = time.monotonic()
        self._oom_kills = cgroups.oom_kills()

    def spawn(
        self, name: str, label: str, timeout: float, folder: Path, environment: dict[str, str], threads: int
    ) -> None:
        on_gpu = environment.get(VISIBLE) != ""
        path = [str(Path(entry).absolute()) for entry in sys.path]
        environment = environment | {FOLDER_VARIABLE: str(cache_folder())}
        self._fork_server.call("spawn", Spawn(name, self._socket_folder, folder, path, environment, threads, on_gpu))
        self._processes[name] = _Process(label, timeout, time.monotonic())

    def send(self, address: Address, command: Command[Any]) -> int:
        """Returns the number that the `Reply` will bear."""
        number = next(self._numbers)
        self.sockets.send(address.process, CommandMessage(number, address.name, command))
        return number

    def send_all(self, address: Address, commands: Sequence[Command[Any]]) -> list[int]:
        """As `send` for each, in one message. If one cannot be pickled, none is sent."""
        messages = [CommandMessage(next(self._numbers), address.name, command) for command in commands]
        self.sockets.send(address.process, Bundle(messages))
        return [message.number for message in messages]

    def replies(self, numbers: Sequence[int], timeout: float = math.inf) -> list[Reply]:
        """Wait for all of them, or for the first failure, which is then returned alone."""
        found: dict[int, Reply] = {}
        others, deadline = [], time.monotonic() + timeout
        try:
            while len(found) < len(numbers):
                if time.monotonic() > deadline:
                    raise WorkerFault(f"a worker did not answer within {timeout:g} s")
                for message in self.receive(_WATCH_SECONDS):
                    if isinstance(message, Reply) and message.number in numbers:
                        found[message.number] = message
                    else:
                        others.append(message)
                if failed := [reply for reply in found.values() if reply.failure]:
                    return failed[:1]
                if self.status and self.is_starting:
                    self.status.show([each for process in self._processes.values() for each in process.progress])
        finally:
            if self.status:
                self.status.clear()
            self._unread += others
        return [found[number] for number in numbers]

    def call(self, commands: Mapping[Address, Command[T]], timeout: float = math.inf) -> list[T]:
        """Send all the commands, and wait for their answers. A failure is a `SetupError` that names its stage."""
        return self.gather({self.send(*each): each[0] for each in commands.items()}, timeout)

    def gather(self, sent: Mapping[int, Address | str], timeout: float = math.inf) -> list[Any]:
        """The answers to commands that were sent earlier, given where each went, or what a message should call it."""
        replies = self.replies(list(sent), timeout)
        for reply in replies:
            if failure := reply.failure:
                if isinstance(to := sent[reply.number], Address):
                    origin = self.locators[to](failure.key) if failure.key and to in self.locators else ""
                    to = origin + self.labels[to]
                message = f"{to}: {failure.text}"
                raise Crash(message, out_of_memory=True) if failure.out_of_memory else SetupError(message)
        return [reply.value for reply in replies]

    def wait(self, timeout: float, spin: bool = False) -> dict[Any, int]:
        """As `Sockets.wait`."""
        return self.sockets.wait(0 if self._unread or self._crash else min(timeout, _WATCH_SECONDS), spin)

    def receive(self, timeout: float) -> list[Any]:
        """Data, credits and replies. What arrived before a crash is returned before the crash is raised."""
        self._check_interrupt()
        if self._crash:
            raise self._crash
        messages, self._unread = self._unread, []
        arrived, now = self.sockets.receive(0 if messages else min(timeout, _WATCH_SECONDS)), time.monotonic()
        for message in arrived:
            if isinstance(message, Heartbeat):
                process = self._processes[message.process]
                process.moved_at, process.progress = now - message.stalled_for, message.progress
                self.usage.update(message.usage)
            elif isinstance(message, FileEvent):
                self.file_events.append(message)
            elif isinstance(message, Fatal):
                label = self._processes[message.process].label
                if message.failure.mixes_rows:
                    self._crash = WrongResultsError(f"{label} failed a check while it ran: {message.failure.text}")
                    raise self._crash  # At once, so that no more of its results are used.
                self._crash = WorkerFault(f"{label}: {message.failure.text}", message.failure.out_of_memory)
            else:
                messages.append(message)
        if now - self._watched_at >= _WATCH_SECONDS:
            self._watch(now)
        return messages

    def close(self) -> None:
        try:
            if self._fork_server.is_alive:
                self._fork_server.call("stop_workers")
                self._fork_server.exits()
        except Crash:
            pass  # The fork server died, and its workers with it.
        finally:
            self.sockets.close()
            os.close(self._turns_file)

    def _watch(self, now: float) -> None:
        # If this process was itself suspended, the heartbeats may not have been read yet.
        was_watching = now - self._watched_at < 10 * _WATCH_SECONDS
        self._watched_at = now
        try:
            for name, code in self._fork_server.exits():
                raise self._death(self._processes[name].label, code)
            for process in self._processes.values() if was_watching else ():
                if now - process.moved_at > max(process.timeout, _START_UP_SILENCE * self.is_starting) + 0.5:
                    raise WorkerFault(
                        f"{process.label}: its worker made no progress within its timeout, {process.timeout:g} s"
                    )
        except Crash as crash:
            self._crash = self._crash or crash

    def _death(self, label: str, code: int) -> Crash:
        # The kernel counts a kill for memory before it sends the signal.
        if code == -signal.SIGKILL and cgroups.oom_kills() > self._oom_kills:
            return MemoryKill(f"{label}: its worker was killed for lack of memory")
        if code < 0:
            return Crash(f"{label}: its worker was killed by {signal.strsignal(-code)} (signal {-code})")
        return Crash(f"{label}: its worker exited with status {code}")
