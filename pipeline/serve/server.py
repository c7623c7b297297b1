"""Runs the server: it listens, loads the models, answers queries, and drains after a signal."""

import asyncio
import ctypes
import os
import resource
from collections.abc import Callable
from contextlib import closing
from typing import Any

from aiohttp import web

from stepline.config import Config
from stepline.errors import SetupError
from stepline.formats import read_queries
from stepline.formats.paths import is_on_disk
from stepline.runtime import Runtime
from stepline.runtime.thread import RuntimeThread
from stepline.serve.access import TOKEN_VARIABLE, Access
from stepline.serve.routes import Routes
from stepline.serve.tracker import RequestTracker
from stepline.serve.wire import Records, explain_refusals
from stepline.signals import Signals

# Kubernetes and Slurm kill a process 30 s after asking it to stop.
_DRAIN_SECONDS = 20
_CLOSE_SECONDS = 1
_LISTEN_BACKLOG = 4096
_TRIM_SECONDS = 2


class Server:
    """`stepline serve`. It listens before the models load, so that `/health` can say that it is starting."""

    def __init__(self, config: Config, notify: Callable[[str], None], host: str, port: int, max_streams: int) -> None:
        self._config, self._notify, self._host, self._port = config, notify, host, port
        self._max_streams = max_streams
        # Taken out of the environment, which the models inherit.
        self._access = Access(host, os.environ.pop(TOKEN_VARIABLE, ""))

    def run(self, signals: Signals) -> None:
        """Ends only by raising: `Interrupted` after a signal, or else what failed."""
        # The usual limit of 1024 open files is less than one GPU's batch of clients.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        stop = asyncio.Event()
        with closing(Runtime(self._config, self._notify, self._max_streams)) as runtime, asyncio.Runner() as runner:
            loop = runner.get_loop()
            with signals.calling(lambda: loop.call_soon_threadsafe(stop.set)):
                runner.run(self._serve(runtime, asyncio.ensure_future(stop.wait(), loop=loop)))

    async def _serve(self, runtime: Runtime, stop: asyncio.Future[Any]) -> None:
        tracker = RequestTracker(self._max_streams)
        site = await self._listen(tracker)
        _keep_trimming()
        try:
            starting = asyncio.ensure_future(asyncio.to_thread(self._start, runtime))
            await asyncio.wait([starting, stop], return_when=asyncio.FIRST_COMPLETED)
            if stop.done():
                runtime.interrupt()
            await starting
            tracker.thread = RuntimeThread(runtime)
            self._notify("Ready.")
            await self._answer(tracker, tracker.thread, stop)
        finally:
            await site.cleanup()

    async def _listen(self, tracker: RequestTracker) -> web.AppRunner:
        app = web.Application(middlewares=[explain_refusals, self._access.guard])
        app.add_routes((routes := Routes(tracker, Records(self._config))).table())
        app.on_response_prepare.append(routes.count_response)
        site = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_CLOSE_SECONDS)
        await site.setup()
        try:
            await web.TCPSite(site, self._host, self._port, backlog=_LISTEN_BACKLOG).start()
        except OSError as error:
            raise SetupError(
                f"cannot listen on {self._host}, port {self._port}: {error.strerror}; choose another --host or --port"
            ) from None
        host, port = site.addresses[0][:2]
        self._notify(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}, and loading the models.")
        return site

    def _start(self, runtime: Runtime) -> None:
        """A server needs no input file. If the config has one, it shows the type and length of the queries."""
        queries = read_queries(self._config) if is_on_disk(self._config) else []
        runtime.start(queries or None)
        if runtime.pipeline is None:
            self._notify("The first query will set the input's type. To check the models now, give the type as takes:")

    async def _answer(self, tracker: RequestTracker, thread: RuntimeThread, stop: asyncio.Future[Any]) -> None:
        stopped = asyncio.wrap_future(thread.stopped)
        try:
            await asyncio.wait([stopped, stop], return_when=asyncio.FIRST_COMPLETED)
            if stopped.done():
                raise stopped.result()
            self._notify(f"Finishing {len(tracker.contexts)} open requests, for {_DRAIN_SECONDS} s at most.")
            await tracker.drain(_DRAIN_SECONDS)
        finally:
            await asyncio.to_thread(thread.close)
            await tracker.drain(_CLOSE_SECONDS)


def _keep_trimming() -> None:
    """Give free memory back now and then. asyncio's read buffers fragment the heap, and glibc would keep the holes."""
    ctypes.CDLL(None).malloc_trim(0)
    asyncio.get_running_loop().call_later(_TRIM_SECONDS, _keep_trimming)
