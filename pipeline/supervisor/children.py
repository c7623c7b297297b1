"""Starts child processes that end with their parent, and that leave it to the parent to handle signals."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import get_native_id

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""What schedulers send ahead of a job's time limit."""
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNING_SIGNALS)
"""These may reach every process of a job at once, as under Slurm. Only the supervisor decides what they mean."""


class Child:
    """A new Python process that runs `module.main(connection, parent_pid)`, with `JOB_SIGNALS` blocked.

    Unlike multiprocessing's spawn, it does not import the user's main module again.
    """

    def __init__(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        code = (
            f"from multiprocessing.connection import Connection; from {module} import main; "
            f"main(Connection({theirs.fileno()}), {os.getpid()})"
        )
        with theirs, job_signals_blocked():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Neither the terminal nor a kill of this process's group reaches it.
            )
        self.connection = Connection(ours.detach())

    def send(self, message: object) -> None:
        """If the child is dead, this does nothing, and the next `recv` raises EOFError or OSError."""
        with suppress(ConnectionError):
            self.connection.send(message)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


@contextmanager
def job_signals_blocked() -> Iterator[None]:
    """Block `JOB_SIGNALS`. A process that starts meanwhile inherits that, so none kills it before it has handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with(parent: int, how: signal.Signals) -> None:
    """Have the kernel send this process `how` when its parent dies.

    It does so when the thread that started this process ends, so that must be the parent's main thread.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:  # It never comes for a parent that is dead already.
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that this process can wait for it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def retire(pool: ThreadPoolExecutor) -> None:
    """End a pool's one thread before a fork.

    A join returns before the thread's native destructors have run. MKL's takes a lock, and a child that inherits it
    spins for ever at its first product.
    """
    task = Path(f"/proc/self/task/{pool.submit(get_native_id).result()}")
    pool.shutdown()
    while task.exists():
        time.sleep(0.001)
