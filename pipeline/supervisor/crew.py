"""One set of worker processes. Every wait on them also watches for their death."""

import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepline.errors import SetupError
from stepline.ipc.link import Peer
from stepline.ipc.mailbox import Mailbox
from stepline.supervisor.gpus import VISIBLE
from stepline.supervisor.keeper import Crash, Keeper, MemoryKill, Spawn, WorkerFault
from stepline.workers import cgroups
from stepline.workers.file_versions import FileEvent
from stepline.workers.plans import SUPERVISOR, Fatal, Heartbeat, Reply, Request, Usage

_WATCH_SECONDS = 0.05
# An import can hold the interpreter for seconds, and the heartbeat with it.
_START_UP_SILENCE = 15.0


@dataclass
class _Member:
    label: str
    timeout: float
    moved_at: float


class Crew:
    """Starts workers through the keeper, sends them requests, and raises `Crash` once any of them fails."""

    def __init__(self, keeper: Keeper, mailboxes: Path, wake: int, check_interrupt: Callable[[], None]) -> None:
        mailboxes.mkdir()
        self.mailbox = Mailbox(mailboxes, SUPERVISOR, wake_on=[wake])
        self._turns_file = os.memfd_create("stepline-turns")
        os.fchmod(self._turns_file, 0o600)
        self.turns = Path(f"/proc/{os.getpid()}/fd/{self._turns_file}")
        """A lock file for the workers. It is in memory, because TMPDIR's file system may have no locks."""
        self.usage: dict[str, Usage] = {}
        self.file_events: list[FileEvent] = []
        """What the workers have reported of the models' files, for the runtime to take."""
        self.is_starting = True
        self._keeper, self._mailboxes, self._check_interrupt = keeper, mailboxes, check_interrupt
        self._members: dict[str, _Member] = {}
        self._numbers = itertools.count()
        self._unread: list[Any] = []
        self._crash: Crash | None = None
        self._watched_at = time.monotonic()
        self._oom_kills = cgroups.oom_kills()

    def spawn(
        self, name: str, label: str, timeout: float, folder: Path, environment: dict[str, str], threads: int
    ) -> None:
        on_gpu = environment.get(VISIBLE) != ""
        path = [str(Path(entry).absolute()) for entry in sys.path]
        self._keeper.call("spawn", Spawn(name, self._mailboxes, folder, path, environment, threads, on_gpu))
        self._members[name] = _Member(label, timeout, time.monotonic())

    def ask(self, peer: Peer, method: str, *args: Any) -> int:
        """Returns the number that the `Reply` will bear."""
        number = next(self._numbers)
        self.mailbox.send(peer.mailbox, Request(number, peer.name, method, args))
        return number

    def replies(self, numbers: Sequence[int], timeout: float = math.inf) -> list[Reply]:
        """Wait for all of them, or for the first error, which is then returned alone."""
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
                if failed := [reply for reply in found.values() if reply.error is not None]:
                    return failed[:1]
        finally:
            self._unread = others
        return [found[number] for number in numbers]

    def gather(self, asked: dict[int, str], timeout: float = math.inf) -> list[Any]:
        """The answers to some requests, given with the label of the stage that each went to."""
        replies = self.replies(list(asked), timeout)
        for reply in replies:
            if reply.error is not None:
                message = f"{asked[reply.number]}: {reply.error}"
                raise Crash(message, out_of_memory=True) if reply.out_of_memory else SetupError(message)
        return [reply.value for reply in replies]

    def wait(self, timeout: float) -> None:
        if not self._unread and not self._crash:
            self.mailbox.wait(min(timeout, _WATCH_SECONDS))

    def receive(self, timeout: float) -> list[Any]:
        """Parcels, credits and replies. What arrived before a crash is returned before the crash is raised."""
        self._check_interrupt()
        if self._crash:
            raise self._crash
        self.wait(timeout)
        messages, self._unread = self._unread, []
        now = time.monotonic()
        for message in self.mailbox.receive(0):
            if isinstance(message, Heartbeat):
                self._members[message.mailbox].moved_at = now - message.stalled_for
                self.usage.update(message.usage)
            elif isinstance(message, FileEvent):
                self.file_events.append(message)
            elif isinstance(message, Fatal):
                label = self._members[message.mailbox].label
                self._crash = WorkerFault(f"{label}: {message.error}", message.out_of_memory)
            else:
                messages.append(message)
        if now - self._watched_at >= _WATCH_SECONDS:
            self._watch(now)
        return messages

    def close(self) -> None:
        try:
            if self._keeper.is_alive:
                self._keeper.call("stop_workers")
                self._keeper.exits()
        except Crash:
            pass  # The keeper died, and its workers with it.
        finally:
            self.mailbox.close()
            os.close(self._turns_file)

    def _watch(self, now: float) -> None:
        # If this process was itself suspended, the heartbeats may not have been read yet.
        was_watching = now - self._watched_at < 10 * _WATCH_SECONDS
        self._watched_at = now
        try:
            for name, code in self._keeper.exits():
                raise self._death(self._members[name].label, code)
            for member in self._members.values() if was_watching else ():
                if now - member.moved_at > max(member.timeout, _START_UP_SILENCE * self.is_starting) + 0.5:
                    raise WorkerFault(
                        f"{member.label}: its worker made no progress within its timeout, {member.timeout:g} s"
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
