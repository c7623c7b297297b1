"""Lending cores between the CPU stages of a pipeline, whose work no division at start-up can foresee."""

import math
import mmap
import time
from pathlib import Path

import torch

from stepline.ipc.control import CoreShares

# Threads that outnumber the cores spin while they wait for each other. So a process lends its cores only once it has
# rested for this many times as long as it has worked, or for so many seconds.
_REST, _LONGEST_REST_SECONDS = 4, 1.0


class SharedCores:
    """Run each batch inside `with cores:`. It gets the process's own threads, and a part of the idle processes'."""

    def __init__(self, folder: Path, shares: CoreShares) -> None:
        """The processes meet in a file in `folder`, where each writes until when it counts as busy."""
        self._shares, self._threads = shares, shares.threads[shares.own]
        with (folder / "cores").open("a+b") as file:
            file.truncate(8 * len(shares.threads))
            self._busy_until = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._began = self._rested_at = 0.0

    def __enter__(self) -> None:
        (threads, own, most), self._began = self._shares, time.monotonic()
        self._busy_until[own] = math.inf
        idle = [count for count, until in zip(threads, self._busy_until, strict=True) if until < self._began]
        self._use(min(most, threads[own] + sum(idle) // (len(threads) - len(idle))))

    def __exit__(self, *_: object) -> None:
        now = time.monotonic()
        rested_at = max(self._rested_at, self._began) + (1 + _REST) * (now - self._began)
        self._busy_until[self._shares.own] = self._rested_at = min(rested_at, now + _LONGEST_REST_SECONDS)

    def give_back(self) -> None:
        """Keep to the process's own threads until the next `with`."""
        self._use(self._shares.threads[self._shares.own])

    def _use(self, threads: int) -> None:
        if threads != self._threads:  # Each call empties oneDNN's caches.
            torch.set_num_threads(threads)
            self._threads = threads
