"""Threads for copies that hold no GIL."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

_THREADS = 4


class Copiers:
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, while others may still use a pipeline."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._jobs: queue.SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, copy: Callable[[], None]) -> Future[None]:
        if len(self._threads) < _THREADS:
            self._threads.append(threading.Thread(target=self._run, name="stepline-copier", daemon=True))
            self._threads[-1].start()
        self._jobs.put((future := Future[None](), copy))
        return future

    def close(self) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job[0].set_result(job[1]())
            except Exception as error:
                job[0].set_exception(error)
            del job  # It holds outputs, which their owner may want to free.
            self._wake()
