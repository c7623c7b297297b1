"""A function that runs in a process of its own, because a thread would take the GIL from the job's loop."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from stepline.supervisor.children import die_with

_PIPE_BYTES = 1 << 20


class Line(NamedTuple):
    """One process's ends of two pipes. When the other process is dead, `incoming` raises one of `HUNG_UP`."""

    incoming: Connection
    outgoing: Connection

    def tell(self, message: Any) -> None:
        with suppress(BrokenPipeError):
            self.outgoing.send(message)


HUNG_UP = (EOFError, OSError)


@contextmanager
def aside(function: Callable[..., None], *arguments: Any) -> Iterator[Line]:
    """Calls `function(line, *arguments)`. Its process ends with the block, or with this process."""
    (their_in, our_out), (our_in, their_out) = Pipe(duplex=False), Pipe(duplex=False)
    with our_in, our_out:
        with their_in, their_out:
            with suppress(PermissionError):  # The user's pipes have reached their quota.
                fcntl.fcntl(our_in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            fds = their_in.fileno(), their_out.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as aside; aside.main{(*fds, os.getpid())}"],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,  # Ctrl-C is for the job to handle.
            )
        try:
            line = Line(our_in, our_out)
            line.tell((function, arguments))
            yield line
        finally:
            process.kill()
            process.wait()


def main(incoming: int, outgoing: int, parent: int) -> None:
    die_with(parent, signal.SIGKILL)
    line = Line(Connection(incoming, writable=False), Connection(outgoing, readable=False))
    with suppress(*HUNG_UP):
        function, arguments = line.incoming.recv()
        function(line, *arguments)
