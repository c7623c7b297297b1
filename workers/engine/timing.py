"""Timing a stage's batches at several widths, on idle rows. The supervisor chooses `slots` and `chunk` from that."""

import fcntl
import hashlib
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, TypeAdapter
from torch import nn

from stepline.ipc.costs import Timing
from stepline.workers.disk_cache import cache_folder
from stepline.workers.engine.runner import StepRunner
from stepline.workers.models.kinds import Model
from stepline.workers.torch_internals import spin_gpu

_Seconds = Annotated[float, Field(ge=0, lt=3600)]
_FILE = TypeAdapter(dict[int, tuple[_Seconds, Annotated[_Seconds, Field(gt=0)]]])
_SETTINGS_THAT_MATTER = {"args", "dtype", "state", "per", "context", "generate", "keep"}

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

    def __init__(self, runner: StepRunner, chunk: int, stream: torch.cuda.Stream | None, turns: Path) -> None:
        """Stages take turns on a GPU through the lock file `turns`, so that each is timed alone."""
        self._runner, self._chunk, self._stream, self._turns = runner, chunk, stream, turns

    def timing(self, width: int) -> Timing:
        self._runner.store.reset(width)
        self._runner.use_graphs([width])
        one = self._seconds(self._runner.idle_plan(width, 1))
        if one > self._chunk * _SLOW_STEP_SECONDS:
            return Timing(width, 0.0, one)
        whole = self._seconds(self._runner.idle_plan(width, self._chunk))
        # Noise must not make a step look free, or its surroundings negative.
        step = float(np.clip((whole - one) / (self._chunk - 1), whole / self._chunk / 4, whole / self._chunk))
        return Timing(width, whole - self._chunk * step, step)

    def _seconds(self, plan: np.ndarray) -> float:
        runner = self._runner
        if self._stream is None:
            times = [_on_host(runner, plan), _on_host(runner, plan)]
            return min(times if times[-1] > _SLOW_STEP_SECONDS else [*times, _on_host(runner, plan)])
        runner.execute(plan)  # It compiles and captures, which needs no turn.
        self._stream.synchronize()
        with self._turns.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return min(_on_gpu(runner, plan) for _ in range(_REPEATS))


def _on_host(runner: StepRunner, plan: np.ndarray) -> float:
    """A busy machine must not make a step look slow for good, so a run that was pre-empted counts its CPU time."""
    before, start, cpu_start = _preemptions(), time.perf_counter(), time.thread_time()
    runner.execute(plan)
    seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
    return seconds if _preemptions() == before else cpu_seconds


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def _on_gpu(runner: StepRunner, plan: np.ndarray) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    spin_gpu(_HEAD_START_CYCLES)
    start.record()
    runner.execute(plan)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


class TimingCache:
    """Timings kept on disk, a file for each model and device. They choose only sizes, so losing one costs only time."""

    def __init__(self, model: Model, *circumstances: Any) -> None:
        """`circumstances` is whatever else, beside the model and its device, affects a step's time."""
        name = hashlib.sha256(repr((_describe(model), circumstances)).encode()).hexdigest()[:32]
        self._path = cache_folder() / f"{name}.json"
        self._known: dict[int, tuple[float, float]] = {}
        with suppress(OSError, ValueError):
            self._known = _FILE.validate_json(self._path.read_bytes())

    def timing(self, width: int, measure: Callable[[int], Timing]) -> Timing:
        if width not in self._known:
            self._known[width] = measure(width)[1:]
            with suppress(OSError):
                self._save()
        return Timing(width, *self._known[width])

    def _save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._path.parent, suffix=".partial", delete=False) as file:
            try:
                file.write(_FILE.dump_json(self._known))
                file.flush()
                Path(file.name).replace(self._path)
            finally:
                Path(file.name).unlink(missing_ok=True)


def _describe(model: Model) -> tuple[Any, ...]:
    """The weights' values are left out: they hardly affect the time, and each new checkpoint would be timed again."""
    module, settings = model.module, model.settings
    layers, tensors = [getattr(module, "__qualname__", "")], []
    if isinstance(module, nn.Module):
        layers = [type(layer).__qualname__ for layer in module.modules()]
        tensors = [(tuple(tensor.shape), tensor.dtype) for tensor in (*module.parameters(), *module.buffers())]
    versions = [str(torch.__version__)]
    for package in ("stepline", "triton"):
        with suppress(PackageNotFoundError):
            versions.append(version(package))
    chosen = settings.model_dump(include=_SETTINGS_THAT_MATTER)
    return layers, tensors, chosen, model.fuser is not None, model.device.describe(), versions
