"""The HTTP processes. Parsing and writing JSON cost more than a GPU's steps do, so several share the port."""

import asyncio
import ctypes
import gc
import os
import signal
import socket
import time
from collections.abc import Sequence
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from typing import Any

from aiohttp import web

from stepline.config import Config
from stepline.errors import SetupError
from stepline.serve.access import Access
from stepline.serve.channel import Channel
from stepline.serve.metrics import Counters
from stepline.serve.openai import OpenAIRoutes
from stepline.serve.routes import Routes
from stepline.serve.tracker import RequestTracker
from stepline.serve.wire import Records, explain_refusals
from stepline.supervisor.children import die_with, job_signals_blocked

CLOSE_SECONDS = 1
_LISTEN_BACKLOG = 4096
_TIDY_SECONDS = 2


class Frontends:
    """Forked, which takes no time and little memory. So make them before the supervisor has threads."""

    def __init__(self, config: Config, access: Access, counters: Counters, max_streams: int) -> None:
        self._config, self._access, self._counters, self._max_streams = config, access, counters, max_streams
        self.channels: list[Channel] = []
        self._processes: list[BaseProcess] = []

    def start(self, count: int, host: str, port: int) -> str:
        """Returns the server's URL. It accepts connections from now on."""
        try:
            addresses = asyncio.run(_free_addresses(host, port))
            for row in range(count):
                options: dict[str, Any] = {"backlog": _LISTEN_BACKLOG, "reuse_port": True}
                self._fork(row, [socket.create_server(each, family=family, **options) for family, each in addresses])
        except OSError as error:
            raise SetupError(
                f"cannot listen on {host}, port {port}: {error.strerror}; choose another --host or --port"
            ) from None
        host, port = addresses[0][1][:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def close(self, seconds: float) -> None:
        """Give them this long to end by themselves."""
        deadline = time.monotonic() + seconds
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()

    def _fork(self, row: int, listeners: Sequence[socket.socket]) -> None:
        ours, theirs = socket.socketpair()
        self.channels.append(Channel(ours))
        process = get_context("fork").Process(target=self._main, args=(os.getpid(), row, theirs, listeners))
        with job_signals_blocked():  # For good: the supervisor decides what they mean.
            process.start()
            self._processes.append(process)
        for each in (theirs, *listeners):
            each.close()

    def _main(self, parent: int, row: int, end: socket.socket, listeners: Sequence[socket.socket]) -> None:
        die_with(parent, signal.SIGKILL)
        gc.freeze()  # A collection would copy the pages that it shares with the others, and stall its clients.
        self._counters.use_row(row)
        asyncio.run(self.serve(Channel(end), listeners))

    async def serve(self, channel: Channel, listeners: Sequence[socket.socket]) -> None:
        """What each process does, until the supervisor says `stop`."""
        tracker = RequestTracker(channel, self._counters, self._max_streams)
        app = web.Application(middlewares=[explain_refusals, self._access.guard])
        routes = Routes(tracker, records := Records(self._config))
        app.add_routes([*routes.table(), *OpenAIRoutes(tracker, records.fields).table()])
        app.on_response_prepare.append(routes.count_response)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=CLOSE_SECONDS)
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=_LISTEN_BACKLOG).start()
        while not tracker.stopped.done():
            await asyncio.wait([tracker.stopped], timeout=_TIDY_SECONDS)
            tracker.cut_off_stalled()
            ctypes.CDLL(None).malloc_trim(0)  # Read buffers fragment the heap, and glibc would keep the holes.
        await runner.cleanup()


async def _free_addresses(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """Bind without sharing, which fails if another server has the port. Sharing would take half of its clients."""
    async with await asyncio.get_running_loop().create_server(asyncio.Protocol, host, port) as server:
        return [(each.family, each.getsockname()) for each in server.sockets]
