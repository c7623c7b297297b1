"""Recording when a stage's device worked, and why it did not. Only `profile` gives an engine a recorder."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stepline.ipc.link import Outlet
from stepline.workers.engine.batch import Batch, Batcher
from stepline.workers.engine.seats import Seats
from stepline.workers.plans import Activity, Blueprint, Recording

# About a third of a millisecond: enough for the host to plan a chunk and launch its graph.
_HEAD_START_CYCLES = 600_000
_ANCHOR_TRIES = 5


class _HostClock:
    """`time.monotonic`, which all of a machine's processes share."""

    def stamp(self) -> Any:
        return time.monotonic()

    def seconds(self, stamps: list[Any]) -> list[float]:
        return stamps

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        yield


class _GpuClock(_HostClock):
    """A stamp is an event in the stream. One event, whose time on the host is known, places all the others."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        _, self._anchor_time, self._anchor = min((self._pin() for _ in range(_ANCHOR_TRIES)), key=lambda pin: pin[0])

    def stamp(self) -> torch.cuda.Event:
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, stamps: list[Any]) -> list[float]:
        self._stream.synchronize()
        return [self._anchor_time + self._anchor.elapsed_time(event) / 1000 for event in stamps]

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        # An idle GPU would pass the first stamp at once, and then be timed waiting for the launch.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        yield
        self._stream.synchronize()

    def _pin(self) -> tuple[float, float, torch.cuda.Event]:
        """An event that passed between two readings of the host's clock: their distance, their middle, and itself."""
        before, event = time.monotonic(), self.stamp()
        event.synchronize()
        after = time.monotonic()
        return after - before, (before + after) / 2, event


class Recorder:
    """Stands between an engine and its batcher. Given `turns`, a lock file, only one stage computes at a time."""

    def __init__(
        self,
        stream: torch.cuda.Stream | None,
        batcher: Batcher,
        table: Seats,
        plan: Blueprint,
        burst: int,
        turns: Path | None,
    ) -> None:
        self._clock = _HostClock() if stream is None else _GpuClock(stream)
        self._batcher, self._table, self._plan, self._turns = batcher, table, plan, turns
        self._room_needed = plan.chunk * burst
        self._usage_before = batcher.steps, batcher.slot_steps
        self._launches: list[tuple[float, float, int]] = []
        self._stamps: list[Any] = []
        self._changes = [(0.0, Activity.STARVED)]

    def launch(self, outlet: Outlet, busy: bool) -> Batch | None:
        if self._turns is None:
            return self._launch(outlet, busy)
        with self._turns.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with self._clock.exclusively():
                return self._launch(outlet, busy)

    def hold_back(self, outlet: Outlet) -> None:
        """The engine did not try to launch: the ring is full, or the device has enough work."""
        self._note(time.monotonic(), Activity.OVERHEAD if outlet.has_entry else Activity.BLOCKED)

    def recording(self) -> Recording:
        launched, returned, rows = np.array(self._launches).reshape(-1, 3).T
        starts, ends = np.array(self._clock.seconds(self._stamps)).reshape(-1, 2).T
        steps, slot_steps = self._usage_before
        return Recording(
            launched=launched,
            starts=starts,
            ends=ends,
            rows=rows.astype(int),
            # A stage by itself plans one batch while the last one runs, so the slower of the two sets its pace.
            work_seconds=float(np.maximum(ends - starts, returned - launched).sum()),
            changes=self._changes,
            waits_on_device=any(self._plan.gpu_lanes),
            steps=self._batcher.steps - steps,
            slot_steps=self._batcher.slot_steps - slot_steps,
        )

    def _launch(self, outlet: Outlet, busy: bool) -> Batch | None:
        launched, start = time.monotonic(), self._clock.stamp()
        batch = self._batcher.launch(outlet, busy)
        if batch is None:
            lacks_room = outlet.consumer_is_fed or (self._table.running & (outlet.room < self._room_needed)).any()
            self._note(launched, Activity.BLOCKED if lacks_room else Activity.STARVED)
        else:
            self._stamps += start, self._clock.stamp()
            self._launches.append((launched, time.monotonic(), len(batch.seats)))
            self._note(launched, Activity.OVERHEAD)
        return batch

    def _note(self, when: float, activity: Activity) -> None:
        if activity != self._changes[-1][1]:
            self._changes.append((when, activity))
