"""Scheduling for a model whose `prefill` fills the paged cache."""

import numpy as np

from stepline.ipc.fan_out import Outlet
from stepline.workers.engine.input_buffer import WholeBuffer
from stepline.workers.engine.scheduler import PREFILL_STEPS, Batch, GenerateScheduler, Mode, Phase
from stepline.workers.state.paged import PagedCache


class PromptScheduler(GenerateScheduler):
    """A request starts once the cache has room for its longest output. It skips what the cache has of its prompt."""

    _inputs: WholeBuffer

    @property
    def _cache(self) -> PagedCache:
        assert self._store.cache is not None
        return self._store.cache

    def _narrowed(self, requests: np.ndarray, most_steps: int) -> np.ndarray:
        return self._cache.by_prompt(requests)

    def _batch(self, requests: np.ndarray, most_steps: int) -> Batch:
        batch = super()._batch(requests, most_steps)
        return batch._replace(mode=Mode.SHARED) if self._cache.share(requests) else batch

    def _prefill(self, sender: Outlet) -> Batch | None:
        table, cache, large = self._table, self._cache, self._store.large
        # Those that were swapped out come back before any other starts.
        if not len(waiting := table.in_turn(self._unread())) or not cache.holds_all(self._ready(sender)):
            return None
        admitted = waiting[large.admit(waiting)] if large else waiting
        started, steps = [], 0
        for request in table.choose(admitted, 1 if self.staggers else self._slots).tolist():
            if steps >= PREFILL_STEPS:
                break
            self._set_limit(request)
            length = table.received.item(request)
            most = length + table.max_steps.item(request) - 1
            if not self._fitting(np.array([request]), np.array([0]), np.array([length])).item():
                continue
            if not cache.start(request, length, most, self._inputs.on_host(request)):
                break
            started.append(request)
            steps += length - cache.found.item(request)
        self.is_waiting |= not started
        requests = self._store.reserve(np.array(started, np.int64))
        return Batch(Phase.PREFILL, requests, table.received[requests]) if started else None
