"""Timing a stage's batches at several widths, on idle rows."""

import fcntl
import resource
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from stepline.workers.costs import Timing
from stepline.workers.engine.runner import EagerRunner, GraphRunner
from stepline.workers.engine.stepping import StepBatcher

_REPEATS = 3
# A step this long gains nothing from more rows. The limit also bounds the search's time and memory.
_SLOW_STEP_SECONDS = 0.01
# A row must get this much cheaper over two doublings for a third to be tried. One alone may just miss a tile's size.
_WORTHWHILE = 0.9
# Keeps the GPU busy while the host queues the work to be timed, about a millisecond.
_HEAD_START_CYCLES = 2_000_000


def search(widths: Sequence[int], timing_at: Callable[[int], Timing]) -> tuple[Timing, ...]:
    """Go through `widths`, which rise, until a wider batch is no cheaper a row."""
    timings: list[Timing] = []
    # A width that fails here is never chosen. If the model is at fault, building its stage will say so.
    with suppress(Exception):
        for width in widths:
            timings.append(timing_at(width))
            per_row = [timing.step / timing.rows for timing in timings]
            has_levelled = len(timings) > 2 and min(per_row[-2:]) > _WORTHWHILE * per_row[-3]
            if has_levelled or timings[-1].fixed + timings[-1].step > _SLOW_STEP_SECONDS:
                break
    return tuple(timings)


class Stopwatch:
    """Times a batch of one step and one of a whole chunk, which tells the steps from the work around them."""

    def __init__(self, batcher: StepBatcher, chunk: int, stream: torch.cuda.Stream | None, turns: Path) -> None:
        """Stages take turns on a GPU through the lock file `turns`, so that each is timed alone."""
        self._batcher, self._chunk, self._stream, self._turns = batcher, chunk, stream, turns

    def timing(self, width: int) -> Timing:
        plan = self._batcher.idle_plan().repeat(width, 1)
        runner = self._batcher.runner
        if self._stream is not None:
            runner = GraphRunner(
                self._batcher.work, self._batcher.warm_up, self._stream, self._batcher.idle_plan(), width
            )
        one = self._seconds(runner, plan[: len(plan) - self._chunk + 1])
        if one > self._chunk * _SLOW_STEP_SECONDS:
            return Timing(width, 0.0, one)
        whole = self._seconds(runner, plan)
        # Noise must not make a step look free, or its surroundings negative.
        step = float(np.clip((whole - one) / (self._chunk - 1), whole / self._chunk / 4, whole / self._chunk))
        return Timing(width, whole - self._chunk * step, step)

    def _seconds(self, runner: EagerRunner | GraphRunner, plan: np.ndarray) -> float:
        if self._stream is None:
            times = [_on_host(runner, plan), _on_host(runner, plan)]
            return min(times if times[-1] > _SLOW_STEP_SECONDS else [*times, _on_host(runner, plan)])
        runner.run(plan, False)  # Compiles and captures, which needs no turn.
        self._stream.synchronize()
        with self._turns.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return min(_on_gpu(runner, plan) for _ in range(_REPEATS))


def _on_host(runner: EagerRunner | GraphRunner, plan: np.ndarray) -> float:
    """A busy machine must not make a step look slow for good, so a run that was pre-empted counts its CPU time."""
    before, start, cpu_start = _preemptions(), time.perf_counter(), time.thread_time()
    runner.run(plan, False)
    seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
    return seconds if _preemptions() == before else cpu_seconds


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def _on_gpu(runner: EagerRunner | GraphRunner, plan: np.ndarray) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    runner.run(plan, False)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
