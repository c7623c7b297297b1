"""Fork servers that pass from one test's pipeline to the next one's.

A new fork server imports torch, which takes longer than most tests do. Each pipeline still forks workers of its own.
"""

import os
import shutil
from collections import defaultdict
from pathlib import Path

from stepline.supervisor.fork_server import ForkServer

_idle = defaultdict(list)


class ReusableForkServer(ForkServer):
    def __init__(self, check_interrupt):
        super().__init__(check_interrupt)
        self._environment = _environment()

    def close(self):
        """Its workers have been stopped by now. An MPS daemon would last, so a server that has one is not kept."""
        if self.is_alive and self._is_ready and not (self.folder / "mps").exists():
            for sockets in filter(Path.is_dir, self.folder.iterdir()):
                shutil.rmtree(sockets)
            del self._check_interrupt  # It would keep the closed pipeline alive.
            _idle[self._environment].append(self)
        else:
            super().close()


def borrow(check_interrupt):
    """An idle fork server that was started with the present environment variables, or else a new one."""
    idle = _idle[_environment()]
    server = idle.pop() if idle else ReusableForkServer(check_interrupt)
    server._check_interrupt = check_interrupt
    return server


def close_idle():
    for servers in _idle.values():
        while servers:
            ForkServer.close(servers.pop())


def _environment():
    return frozenset(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")
