"""Runs the server: it listens, loads the models, answers queries, and drains after a signal."""

import ctypes
import os
import resource
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from stepline.config import Config
from stepline.errors import Interrupted
from stepline.formats import read_queries
from stepline.formats.paths import is_on_disk
from stepline.runtime import Runtime
from stepline.serve.access import TOKEN_VARIABLE, Access
from stepline.serve.backend import Backend
from stepline.serve.frontend import CLOSE_SECONDS, Frontends
from stepline.serve.metrics import Counters
from stepline.serve.openai import with_request_options
from stepline.signals import Signals
from stepline.supervisor.placement import usable_cores

# Kubernetes and Slurm kill a process 30 s after asking it to stop.
_DRAIN_SECONDS = 20
# More than this would outrun the supervisor, through which every query passes.
_MOST_PROCESSES = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _KEPT_BYTES = -1, -3, 2**24


class Server:
    """`stepline serve`. It listens before the models load, so that `/health` can say that it is starting."""

    def __init__(self, config: Config, notify: Callable[[str], None], max_streams: int, processes: int | None) -> None:
        self._config, self._notify, self._max_streams = with_request_options(config), notify, max_streams
        self._processes = processes or max(1, min(usable_cores() // 2, _MOST_PROCESSES))
        self._counters = Counters(self._processes)
        # Taken out of the environment, which the models inherit.
        self._token = os.environ.pop(TOKEN_VARIABLE, "")

    def run(self, host: str, port: int, signals: Signals) -> None:
        """Ends only by raising: `Interrupted` after a signal, or else what failed."""
        # The usual limit of 1024 open files is less than one GPU's batch of clients.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # glibc would give each answer's memory back at once, and the page faults cost as much as the copies do.
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, _KEPT_BYTES)
        frontends, grace = Frontends(self._config, Access(host, self._token), self._counters, self._max_streams), 0
        try:
            self._notify(f"Listening on {frontends.start(self._processes, host, port)}, and loading the models.")
            backend, grace = Backend(frontends.channels, self._counters), 3 * CLOSE_SECONDS
            self._answer(backend, signals)
        finally:
            frontends.close(grace)

    def _answer(self, backend: Backend, signals: Signals) -> None:
        reason = "the pipeline is closed"
        with closing(
            Runtime(self._config, self._notify, self._max_streams, wake_on=[backend.poller.fileno()])
        ) as runtime:
            try:
                with signals.calling(partial(self._drain, backend, runtime)), suppress(Interrupted):
                    self._start(runtime)
                    backend.run(runtime, partial(self._notify, "Ready."))
            except Exception as error:
                reason = str(error) or reason
                raise
            finally:
                backend.stop(reason, CLOSE_SECONDS)

    def _start(self, runtime: Runtime) -> None:
        """A server needs no input file. If the config has one, it shows the type and length of the queries."""
        queries = read_queries(self._config) if is_on_disk(self._config) else []
        runtime.start(queries or None)
        if runtime.pipeline is None:
            self._notify("The first query will set the input's type. To check the models at start, set `takes`.")

    def _drain(self, backend: Backend, runtime: Runtime) -> None:
        """The signal's handler. A thread keeps the time, as this one may be busy replacing workers."""

        def wait() -> None:
            self._notify(f"Finishing the open requests ({open_requests:.0f}), for {_DRAIN_SECONDS} s at most.")
            time.sleep(_DRAIN_SECONDS)
            runtime.interrupt()

        backend.drain()
        if open_requests := self._counters.total("requests"):
            threading.Thread(target=wait, daemon=True).start()
        else:
            runtime.interrupt()
