"""Benchmark cases that warm up side by side, each in its own process, and are then timed one at a time."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

Case = Callable[[Callable[[], None]], None]
"""It warms up, calls its argument, which returns when the machine is idle, and then times and prints."""


def take_turns(cases: Iterable[Case]) -> None:
    """A case that fails prints its traceback. The others go on, and the exit status is then 1."""
    context, started = multiprocessing.get_context("spawn"), []
    for case in cases:
        ours, theirs = context.Pipe()
        process = context.Process(target=_run, args=(case, theirs))
        process.start()
        theirs.close()
        started.append((process, ours))
    for _, pipe in started:
        with suppress(EOFError):
            pipe.recv()
    for _, pipe in started:
        with suppress(EOFError, OSError):
            pipe.send("go")
            pipe.recv()
    for _, pipe in started:  # Only now, because a process that ends disturbs the GPU.
        pipe.close()
    for process, _ in started:
        process.join()
    if any(process.exitcode for process, _ in started):
        sys.exit(1)


def _run(case: Case, pipe: Connection) -> None:
    def wait() -> None:
        sys.stdout.flush()
        pipe.send("idle")
        pipe.recv()

    case(wait)
    with suppress(EOFError):
        wait()
