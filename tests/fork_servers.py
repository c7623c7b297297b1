"""Fork servers that pass from one test's pipeline to the next one's.

A new fork server imports torch, which takes longer than most tests do. Each pipeline still forks workers of its own.
"""

import os
import shutil
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

from stepline.supervisor import fork_server
from stepline.supervisor.fork_server import ForkServer
from stepline.workers.disk_cache import FOLDER_VARIABLE

# A compiler in the background would only take a core from other tests.
_NO_BACKGROUND_COMPILER = "stepline.workers.compile import step; step._SECONDS_BEFORE_COMPILING = 1e9; from "
_TRANSFORMERS = "stepline.workers.hf import kinds; from "
_idle = defaultdict(list)


class ReusableForkServer(ForkServer):
    def __init__(self, check_interrupt, with_transformers):
        # The name goes into the new process's `from NAME import main`, so other statements can go before it.
        main = _NO_BACKGROUND_COMPILER + _TRANSFORMERS * with_transformers + fork_server._MAIN
        with patch.object(fork_server, "_MAIN", main):
            super().__init__(check_interrupt)
        self._kind = _environment(), with_transformers

    def close(self):
        """Its workers have been stopped by now."""
        if self.is_alive and self._is_ready:
            self.call("stop_mps")
            for folder in filter(Path.is_dir, self.folder.iterdir()):
                shutil.rmtree(folder)
            del self._check_interrupt  # It would keep the closed pipeline alive.
            _idle[self._kind].append(self)
        else:
            super().close()


def borrow(check_interrupt, with_transformers=False):
    """An idle fork server that was started with the present environment variables, or else a new one."""
    idle = _idle[_environment(), with_transformers]
    server = idle.pop() if idle else ReusableForkServer(check_interrupt, with_transformers)
    server._check_interrupt = check_interrupt
    return server


def close_idle():
    for servers in _idle.values():
        while servers:
            ForkServer.close(servers.pop())


def _environment():
    """Without the cache's folder, which each worker is told as it starts."""
    return frozenset(item for item in os.environ.items() if item[0] not in ("PYTEST_CURRENT_TEST", FOLDER_VARIABLE))
