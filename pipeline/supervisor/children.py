"""Starting child processes that end with their parent, and that leave signals for the whole job to it."""

import ctypes
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import get_native_id

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""What schedulers send ahead of a job's time limit."""
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNING_SIGNALS)
"""These may reach every process of a job at once, as under Slurm. Only the supervisor decides what they mean."""


@contextmanager
def job_signals_blocked() -> Iterator[None]:
    """A process that is started inside inherits the block, so none of them kills it before it has set its handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with(parent: int, how: signal.Signals) -> None:
    """Call in a new child. The signal comes when the parent's forking thread ends, so that must be its main one."""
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
