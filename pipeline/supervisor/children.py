"""Making children safely."""

import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import get_native_id

_PR_SET_PDEATHSIG = 1


def die_with(parent: int, how: signal.Signals) -> None:
    """Call in a new child. The signal comes when the parent's forking thread ends, so that must be its main one."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:  # It never comes for a parent that is dead already.
        os._exit(1)


def retire(pool: ThreadPoolExecutor) -> None:
    """End a pool's one thread before a fork.

    A join returns before the thread's native destructors have run. MKL's takes a lock, and a child that inherits it
    spins for ever at its first product.
    """
    task = Path(f"/proc/self/task/{pool.submit(get_native_id).result()}")
    pool.shutdown()
    while task.exists():
        time.sleep(0.001)
