"""This process's connection to Ray."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack

import ray

from stepline.cluster import local
from stepline.errors import SetupError

_CONNECT_SECONDS = 60
_DISCONNECT_SECONDS = 10


class Connection:
    """A connection to Ray, which a thread of its own opens and holds.

    In the main thread, Ray would take SIGTERM from the job, and retry a wrong address for many minutes. The thread
    lasts as long as the connection, because the processes that Ray starts die with the thread that started them.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._opened = Future[None]()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._hold, name="stepline-ray", daemon=True)

    def open(self, check_interrupt: Callable[[], None]) -> None:
        atexit.unregister(ray.shutdown)  # It would wait for a connection that is still being tried.
        self._thread.start()
        deadline = time.monotonic() + _CONNECT_SECONDS
        while not wait([self._opened], 0.05).done and time.monotonic() < deadline:
            check_interrupt()
        reason = self._opened.exception() if self._opened.done() else f"no answer in {_CONNECT_SECONDS} s"
        if reason and self._address == local.ADDRESS:
            raise SetupError(f"Ray did not start on this machine: {reason}")
        if reason:
            raise SetupError(
                f"cannot join Ray at {self._address}: {reason}\n"
                "Run this on a node of the cluster, with the address that `ray start` printed, or use --ray local."
            )

    def close(self) -> None:
        self._closing.set()
        if self._opened.done() or (self._address == local.ADDRESS and self._thread.is_alive()):
            self._thread.join(_DISCONNECT_SECONDS)

    def _hold(self) -> None:
        with ExitStack() as stack:
            try:
                options = stack.enter_context(local.options()) if self._address == local.ADDRESS else {}
                stack.callback(ray.shutdown)
                ray.init(self._address, logging_level=logging.ERROR, **options)
            except Exception as error:
                self._opened.set_exception(error)
            else:
                self._opened.set_result(None)
                self._closing.wait()
