"""Tying a child's life to its parent's."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def die_with(parent: int, how: signal.Signals) -> None:
    """Call in a new child. The signal comes when the parent's forking thread ends, so that must be its main one."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:  # It never comes for a parent that is dead already.
        os._exit(1)
