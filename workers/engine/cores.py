"""Lending cores between the CPU stages of a pipeline, whose work no division at start-up can foresee."""

import math
import mmap
import time
from pathlib import Path

import torch

from stepline.ipc.control import CoreShares

# Threads that outnumber the cores spin while they wait for each other, which costs more than a short loan gains.
_IDLE_SECONDS = 0.5


class SharedCores:
    """Run each batch inside `with cores:`. It gets the process's own threads, and a part of the idle processes'."""

    def __init__(self, folder: Path, shares: CoreShares) -> None:
        """The processes meet in a file in `folder`, where each writes until when it counts as busy."""
        self._shares, self._threads = shares, shares.threads[shares.own]
        with (folder / "cores").open("a+b") as file:
            file.truncate(8 * len(shares.threads))
            self._busy_until = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def __enter__(self) -> None:
        (threads, own, most), now = self._shares, time.monotonic()
        self._busy_until[own] = math.inf
        idle = [count for count, until in zip(threads, self._busy_until, strict=True) if until < now]
        self._use(min(most, threads[own] + sum(idle) // (len(threads) - len(idle))))

    def __exit__(self, *_: object) -> None:
        self._busy_until[self._shares.own] = time.monotonic() + _IDLE_SECONDS

    def give_back(self) -> None:
        """Keep to the process's own threads until the next `with`."""
        self._use(self._shares.threads[self._shares.own])

    def _use(self, threads: int) -> None:
        if threads != self._threads:  # Each call empties oneDNN's caches.
            torch.set_num_threads(threads)
            self._threads = threads
