"""Choosing `slots: auto` and `chunk: auto` for one stage, from its timings and what is known of the queries."""

import math
from dataclasses import dataclass

import numpy as np

from stepline.ipc.control import ModelSpec
from stepline.ipc.costs import Costs
from stepline.ipc.settings import StageSettings

GPU_SLOTS, CPU_SLOTS = 1024, 64
"""Without timings."""
WIDEST_GPU, WIDEST_CPU = 4096, 1024

_NARROWEST_TIMED, _TIMED_STEPS = 64, 5
_SHORTEST_CHUNK, _USUAL_CHUNK, _LONGEST_CHUNK = 4, 16, 64
# A chunk of this many operations hides its hand-off. A longer one only adds latency and capture time.
_OPERATIONS_PER_CHUNK = 2048
_CHUNK_BYTES_PER_SLOT, _BATCH_BYTES = 2**18, 2**28
# A job of fewer batched steps than this, at the untimed slots, is over too soon to repay the timing.
_STEPS_WORTH_TIMING = 128
# Smaller batches need less memory and answer sooner, so a larger one must be this much faster.
_TOLERANCE = 1.04
# Outside a job, someone may be waiting. Timings may then lengthen a thin batch and a full one only up to these.
_THIN_BATCH_SECONDS, _FULL_BATCH_SECONDS = 0.002, 0.05
# What the supervisor spends on a query meanwhile, at the least. A stage gains little by being much faster than that.
_SUPERVISOR_SECONDS = 8e-6
# These err on the long side, since a batch of short queries takes fewer steps by itself.
_UNKNOWN_LENGTHS = 64, 1024
_FEWEST_GENERATED = 16


@dataclass(frozen=True)
class Workload:
    """What is known of the queries that a stage will get."""

    lengths: tuple[int, ...] = ()
    """The steps in some of them."""
    count: int | None = None


@dataclass(frozen=True)
class Tuner:
    settings: StageSettings
    spec: ModelSpec
    workload: Workload
    usual_slots: int
    most_slots: int
    free_bytes: int

    @property
    def steps_to_time(self) -> int:
        """A few steps show what each further one costs, unless a chunk's steps run together."""
        return max(2, self._by_rule()[1]) if self._is_layerwise else _TIMED_STEPS

    @property
    def _is_layerwise(self) -> bool:
        return self.spec.layerwise_share > 1 / 2

    @property
    def _is_short_job(self) -> bool:
        count = self.workload.count
        return count is not None and count * self._lengths().mean() < _STEPS_WORTH_TIMING * self.usual_slots

    def widths_to_time(self, gpu_sharers: int = 0) -> list[int]:
        """Empty where the job is too short for timings to pay."""
        if self._is_short_job:
            return []
        if (slots := self.settings.slots) != "auto":
            return [min(slots, self.most_slots)]
        # `Costs` takes a batch on a shared card for a wider one.
        widest = min(WIDEST_GPU, self._fitting_slots(min(self._chunks())) * max(1, gpu_sharers))
        return _powers_of_two(min(_NARROWEST_TIMED, self.most_slots, widest), widest)

    def choose(self, costs: Costs | None) -> tuple[int, int]:
        """The slots and the chunk: the smallest batch whose time for a query is close to the best."""
        if costs is None:
            return self._by_rule()
        seconds_per_query = {
            (slots, chunk): _seconds_per_query(costs, slots, chunk, self._lengths())
            for chunk in self._chunks()
            for slots in self._slots(chunk, costs)
            if self.workload.count is not None or self._answers_promptly(costs, slots, chunk)
        }
        good_enough = _TOLERANCE * min(seconds_per_query.values(), default=0)
        good = [sizes for sizes, seconds in seconds_per_query.items() if seconds <= good_enough]
        if self.workload.count is None and not costs.gpu_sharers:
            # A server's batches may never fill, and on a CPU nothing hides a thin batch's hand-off.
            good = [(slots, chunk) for slots, chunk in good if chunk >= self._by_rule()[1]] or good
        return min(good, key=lambda sizes: (math.prod(sizes), seconds_per_query[sizes]), default=self._by_rule())

    def _answers_promptly(self, costs: Costs, slots: int, chunk: int) -> bool:
        usual_slots, usual_chunk = self._by_rule()
        thin = max(_THIN_BATCH_SECONDS, costs.seconds(1, usual_chunk))
        full = max(_FULL_BATCH_SECONDS, costs.seconds(usual_slots, usual_chunk))
        return costs.seconds(1, chunk) <= thin and costs.seconds(slots, chunk) <= full

    def _by_rule(self) -> tuple[int, int]:
        slots, chunk = self.settings.slots, self.settings.chunk
        if chunk == "auto":
            # A query's last chunk is half empty on average, so a fifth of its length wastes a tenth of the work.
            length = self.settings.max_steps / 2 if self.settings.max_steps else self._lengths().mean()
            # A short job ends before the compiler does, and would only pay for capturing longer chunks.
            operations = max(1, self.spec.operations, self.spec.uncompiled_operations * self._is_short_job)
            by_work = _OPERATIONS_PER_CHUNK / operations
            by_bytes = _CHUNK_BYTES_PER_SLOT / self._step_bytes
            chunk = power_of_two(min(_USUAL_CHUNK, max(_SHORTEST_CHUNK, length / 5), by_work, by_bytes))
        return (min(self.usual_slots, self._fitting_slots(chunk)) if slots == "auto" else slots), chunk

    def _chunks(self) -> list[int]:
        if self.settings.chunk != "auto":
            return [self.settings.chunk]
        by_work = 2 * _OPERATIONS_PER_CHUNK / max(1, self.spec.operations)
        longest = power_of_two(min(_LONGEST_CHUNK, by_work, _CHUNK_BYTES_PER_SLOT / self._step_bytes))
        # Wide batches may hide the host behind a still shorter chunk, but thin ones would not.
        usual = self._by_rule()[1]
        shortest = usual if self._is_layerwise else max(usual // 2, min(usual, _SHORTEST_CHUNK))
        return _powers_of_two(shortest, longest)

    def _slots(self, chunk: int, costs: Costs) -> list[int]:
        if self.settings.slots != "auto":
            return [self.settings.slots]
        return [timing.rows for timing in costs.timings if timing.rows <= self._fitting_slots(chunk)]

    def _fitting_slots(self, chunk: int) -> int:
        # Three requests a slot, each with its state and a window of four chunks, and as much again for work in flight.
        slot_bytes = 6 * (self.spec.state_bytes + 4 * chunk * self._step_bytes)
        slot_bytes += int(2 * self.spec.kv_step_bytes * self._lengths().mean())
        by_batch = max(self.usual_slots, _BATCH_BYTES / (self.spec.state_bytes + chunk * self._step_bytes))
        return min(self.most_slots, power_of_two(min(self.free_bytes / 2 / slot_bytes, by_batch)))

    def _lengths(self) -> np.ndarray:
        """Where they are unknown, each order of magnitude counts alike."""
        if limit := self.settings.max_steps:
            return np.geomspace(min(_FEWEST_GENERATED, limit), limit)
        return np.array(self.workload.lengths) if self.workload.lengths else np.geomspace(*_UNKNOWN_LENGTHS)

    @property
    def _step_bytes(self) -> int:
        return self.spec.takes.row_bytes + self.spec.burst * self.spec.gives.row_bytes


def _seconds_per_query(costs: Costs, slots: int, chunk: int, lengths: np.ndarray) -> float:
    batches = np.ceil(lengths / chunk).mean()  # A query's last chunk costs as much as a full one.
    return math.hypot(batches * costs.seconds(slots, chunk) / slots, _SUPERVISOR_SECONDS)


def power_of_two(most: float) -> int:
    return 1 << max(1, int(most)).bit_length() - 1


def _powers_of_two(least: int, most: int) -> list[int]:
    """From `least`, doubling."""
    return [least << doublings for doublings in range((most // least).bit_length())]
