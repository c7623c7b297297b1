"""Where a live step's time goes: each process stamps the calls on the step's way, with a clock that all share."""

import mmap
import pkgutil
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

_MOST_STAMPS = 2**20
_SOCKETS = ("ipc.sockets:Sockets.send", "ipc.sockets:unpack")
CALLER = (
    "runtime.thread:RuntimeThread.feed",
    "runtime.source:Source.send",
    "runtime.runtime:Runtime.poll",
    "runtime.sink:Sink.receive",
    "api.results:_StreamEvents.deliver",
    "api.results:to_tensors",
    *_SOCKETS,
)
WORKER = (
    "workers.engine.engine:Engine.receive",
    "workers.engine.input_buffer:WindowBuffer.accept",
    "workers.engine.engine:Engine._schedule",
    "workers.engine.runner:StepRunner.run",
    "workers.engine.runner:StepRunner.execute",
    "workers.engine.runner:StepRunner._plan",
    "workers.cuda.device:Gpu.copy",
    "workers.cuda.device:Gpu.fence",
    "ipc.cuda:CudaReader.read",
    "ipc.cuda:CudaReader.release",
    "ipc.link:Sender.load",
    "workers.engine.engine:Engine._announce",
    *_SOCKETS,
)
_CALLS = sorted({*CALLER, *WORKER})


def stamp(calls: tuple[str, ...], path: str) -> None:
    """From now on, this process writes the number, the start and the end of each such call to a file."""
    with Path(path).open("w+b") as file:
        file.truncate(_MOST_STAMPS * 24)
        stamps, places = memoryview(mmap.mmap(file.fileno(), 0)).cast("q"), count(0, 3)

    def stamped(function: Callable[..., Any], number: int) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*args, **options)
            at = next(places) % len(stamps)
            stamps[at], stamps[at + 1], stamps[at + 2] = number, start, time.perf_counter_ns()
            return result

        return call

    for name in calls:
        module, _, inner = name.partition(":")
        owner, _, attribute = inner.rpartition(".")
        target = pkgutil.resolve_name(f"stepline.{module}:{owner}")
        setattr(target, attribute, stamped(getattr(target, attribute), _CALLS.index(name)))


def show(folder: Path, steps: np.ndarray) -> None:
    """Print the calls that most steps make. `steps` has the start and the end of each, in nanoseconds."""
    spans = defaultdict[tuple[str, int, int], list[tuple[int, int]]](list)
    for path in folder.iterdir():
        stamps, seen = np.fromfile(path, np.int64).reshape(-1, 3), defaultdict[tuple[int, int], int](int)
        stamps = stamps[(steps[0, 0] <= stamps[:, 1]) & (stamps[:, 1] < steps[-1, 1])]
        for number, start, end in stamps[stamps[:, 1].argsort()].tolist():
            step = int(steps[:, 0].searchsorted(start, "right")) - 1
            seen[step, number] += 1
            spans[path.name, number, seen[step, number]].append((start - steps[step, 0], end - start))
    usual = [(*np.median(times, 0) / 1e3, *key[:2]) for key, times in spans.items() if 2 * len(times) > len(steps)]
    print(f"{'at, us':>8}{'lasts':>8}")
    for start, length, process, number in sorted(usual):
        print(f"{start:8.0f}{length:8.0f}  {process:9}{_CALLS[number].partition(':')[2]}")
