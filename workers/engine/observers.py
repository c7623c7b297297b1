"""What `profile` and `verify` attach to an engine, to see inside it."""

import fcntl
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import Activity, EngineConfig, Recording
from stepline.ipc.fan_out import Outlet
from stepline.ipc.messages import DataMessage
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.scheduler import Batch, Scheduler
from stepline.workers.torch_internals import spin_gpu

# About a third of a millisecond: enough for the host to plan a batch and launch its graph.
_HEAD_START_CYCLES = 600_000
_ANCHOR_TRIES = 5


class InputRecorder:
    """Keeps what a stage receives, so that `verify` can judge each stage on the input that it really had."""

    def __init__(self, table: RequestTable) -> None:
        self._table = table
        self._received: list[tuple[list[int | None], DataMessage, Tensor]] = []

    def copy(self, message: DataMessage, block: Tensor) -> None:
        """The copy stays on the device. Waiting for it here would hide the races that `verify` is there to find."""
        table = self._table
        keys = [table.key.item(request) if table.is_open[request] else None for request in message.requests.tolist()]
        self._received.append((keys, message, block.clone()))

    def rows(self) -> dict[int | None, np.ndarray]:
        """Each request's input as `uint8[T, row_bytes]`, by its key."""
        pieces = defaultdict(list)
        for keys, message, block in self._received:
            rows = block.cpu().numpy()[slice(None) if message.positions is None else message.positions]
            for key, piece in zip(keys, np.split(rows, message.counts.cumsum()), strict=False):
                pieces[key].append(piece)
        return {key: np.concatenate(parts) for key, parts in pieces.items()}


class Profiler:
    """Records when a stage's device worked, and why it did not.

    Times are those of `time.monotonic`, which all of a machine's processes share. On a GPU they are taken as events in
    the stream, and one event whose time on the host is known places all the others.
    """

    def __init__(
        self,
        stream: torch.cuda.Stream | None,
        scheduler: Scheduler,
        config: EngineConfig,
        burst: int,
        turns: Path | None,
    ) -> None:
        """Given `turns`, a lock file, only one stage computes at a time."""
        self._stream, self._scheduler, self._config, self._turns = stream, scheduler, config, turns
        self._room_needed = config.chunk * burst
        self._steps_before = scheduler.steps, scheduler.slot_steps
        self._launches: list[tuple[float, float, int]] = []
        self._stamps: list[Any] = []
        self._changes = [(0.0, Activity.STARVED)]
        if stream is not None:
            _, *self._anchor = min((self._pin() for _ in range(_ANCHOR_TRIES)), key=lambda pin: pin[0])

    @contextmanager
    def timing(self, batch: Batch) -> Iterator[None]:
        with ExitStack() as turn:
            if self._turns is not None:
                fcntl.flock(turn.enter_context(self._turns.open()), fcntl.LOCK_EX)
                if self._stream is not None:
                    # An idle GPU would pass the first stamp at once, and then be timed waiting for the launch.
                    spin_gpu(_HEAD_START_CYCLES)
                    turn.callback(self._stream.synchronize)
            launched, start = time.monotonic(), self._stamp()
            yield
            self._stamps += start, self._stamp()
            self._launches.append((launched, time.monotonic(), len(batch.requests)))
        self._note(launched, Activity.OVERHEAD)

    def note_idle(self, sender: Outlet, table: RequestTable, could_launch: bool) -> None:
        """No batch was launched. Unless `could_launch`, the ring is full or the device has enough work."""
        if could_launch:
            lacks_room = sender.consumer_is_fed or (table.running & (sender.room < self._room_needed)).any()
            self._note(time.monotonic(), Activity.BLOCKED if lacks_room else Activity.STARVED)
        else:
            self._note(time.monotonic(), Activity.OVERHEAD if sender.has_entry else Activity.BLOCKED)

    def recording(self) -> Recording:
        launched, returned, rows = np.array(self._launches).reshape(-1, 3).T
        times = self._stamps
        if self._stream is not None:
            self._stream.synchronize()
            anchor_time, anchor = self._anchor
            times = [anchor_time + anchor.elapsed_time(event) / 1000 for event in times]
        starts, ends = np.array(times).reshape(-1, 2).T
        return Recording(
            launched=launched,
            starts=starts,
            ends=ends,
            rows=rows.astype(int),
            # A stage by itself plans one batch while the last one runs, so the slower of the two sets its pace.
            work_seconds=float(np.maximum(ends - starts, returned - launched).sum()),
            changes=self._changes,
            waits_on_device=any(self._config.rings_on_gpu),
            steps=self._scheduler.steps - self._steps_before[0],
            slot_steps=self._scheduler.slot_steps - self._steps_before[1],
        )

    def _stamp(self) -> Any:
        if self._stream is None:
            return time.monotonic()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def _pin(self) -> tuple[float, Any, Any]:
        """An event that passed between two readings of the host's clock: their distance, their middle, and itself."""
        before, event = time.monotonic(), self._stamp()
        event.synchronize()
        after = time.monotonic()
        return after - before, (before + after) / 2, event

    def _note(self, when: float, activity: Activity) -> None:
        if activity != self._changes[-1][1]:
            self._changes.append((when, activity))
