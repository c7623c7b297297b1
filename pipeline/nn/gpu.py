"""Every CUDA call that Branches and Shared make, and the helpers with which both hand out a graph's results.

Tests replace `Streams` with a fake, and so run all the other code on a CPU.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepline.workers import torch_internals
from stepline.workers.cuda import graphs

T = TypeVar("T")
Rebuild = Callable[[Sequence[Any]], Any]

MEMORY_SHARE = 1 / 8
_BUSY_SECONDS = 1e-4


class Streams:
    """Private streams on one GPU, by number. Captures run on stream 0, and the others fork from it.

    Graphs captured here share the streams' cuBLAS workspaces, so they must not overlap. `with streams:` ensures that:
    it locks out other threads, and orders the caller's stream after that of the previous holder.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self.budget = int(MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)
        """The bytes that one module's graphs may hold."""
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._lock = threading.RLock()
        self._previous_devices: list[int] = []
        self._by_handle: dict[int, torch.cuda.Stream] = {}
        self._last = self.current()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._previous_devices.append(torch_internals.exchange_device(self._index))
        if (stream := self.current()) is not self._last:
            stream.wait_stream(self._last)
            self._last = stream

    def __exit__(self, *_: object) -> None:
        torch_internals.restore_device(self._previous_devices.pop())
        self._lock.release()

    def current(self) -> torch.cuda.Stream:
        """`torch.cuda.current_stream`, but cheap, and always the same object for a stream."""
        handle = torch_internals.current_stream_handle(self._index)
        return self._by_handle.get(handle) or self._by_handle.setdefault(handle, torch.cuda.current_stream(self.device))

    def run(self, work: Callable[[], T]) -> T:
        """Hold the streams, do `work` on stream 0, and block until the GPU has done it, also if it raises."""
        with self._lock:
            device, caller, own = torch_internals.exchange_device(self._index), self.current(), self._stream(0)
            torch.cuda.set_stream(own)
            try:
                with self:
                    return work()
            finally:
                torch.cuda.set_stream(caller)
                torch_internals.restore_device(device)
                own.synchronize()

    def on(self, number: int) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream(number))

    def wait_for(self, number: int) -> None:
        """Make the current stream wait for this one's work so far."""
        self.current().wait_stream(self._stream(number))

    @contextmanager
    def forked(self, numbers: range) -> Iterator[None]:
        """Make these streams wait for the current one on entry, and the current one for them on exit."""
        current, others = torch.cuda.current_stream(self.device), [self._stream(number) for number in numbers]
        for stream in others:
            stream.wait_stream(current)
        try:
            yield
        finally:
            for stream in others:
                current.wait_stream(stream)

    def pin_workspaces(self, count: int) -> None:
        """Prepare the first `count` streams for this thread's captures."""
        for number in range(count):
            graphs.pin_workspace(self._stream(number))

    def capture(self, work: Callable[[], T], *, pure: bool) -> tuple[graphs.Replayable, T]:
        """Record `work` on stream 0. It is `pure` if it draws no random numbers and calls no backward."""
        return (graphs.capture_without_draws if pure else graphs.capture)(work, self._stream(0))

    def graph_cache(self) -> graphs.GraphCache[Any]:
        """An empty cache, which records pure work on stream 0."""
        return graphs.GraphCache(self._stream(0), graphs.capture_without_draws)

    def how_many_fit(self, sizes: Iterable[int], most: int) -> int:
        """How many graphs of these sizes in bytes can be kept, taken in order."""
        return min(most, sum(total <= self.budget for total in accumulate(sizes)))

    def synchronize(self) -> Any:
        """Block until the current stream's work is done, and return that stream."""
        stream = self.current()
        stream.synchronize()
        return stream

    def busy(self, streams: Iterable[torch.cuda.Stream]) -> list[torch.cuda.Stream]:
        """The streams that do not finish their work so far in a short wait. A shared stream is seldom quite idle."""
        distinct = {id(stream): stream for stream in streams}.values()
        pending = [(stream, stream.record_event()) for stream in distinct if not stream.query()]
        deadline = time.perf_counter() + _BUSY_SECONDS
        while (busy := [stream for stream, event in pending if not event.query()]) and time.perf_counter() < deadline:
            pass
        return busy

    def record_streams(self, tensors: Iterable[Tensor], streams: Iterable[torch.cuda.Stream]) -> None:
        """Keep the memory of each tensor, made on a private stream, for as long as its new stream may be using it."""
        for tensor, stream in zip(tensors, streams, strict=True):
            tensor.record_stream(stream)

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a graph of its own."""
        return torch.cuda.is_current_stream_capturing()

    def empty_cache(self) -> None:
        """Free what warm-up runs left cached on the private streams, where nobody else could use it."""
        torch.cuda.empty_cache()

    def seconds(self, work: Callable[[], object]) -> float:
        """What one of many calls in a row costs, on the host or the GPU, whichever is slower."""

        def mean_of(calls: int) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            self.synchronize()
            return (time.perf_counter() - start) / calls

        calls = min(8, 1 + int(0.004 / mean_of(1)))
        return min(mean_of(calls) for _ in range(3))

    def _stream(self, number: int) -> torch.cuda.Stream:
        if number not in self._streams:
            self._streams[number] = graphs.private_stream(self.device)
        return self._streams[number]


def streams_on(device: torch.device) -> Streams | None:
    return Streams(device) if device.type == "cuda" else None


def backend_settings() -> tuple[Any, ...]:
    """The global switches that decide which kernels a call runs."""
    precision = torch_internals.float32_precision
    return (
        precision("cuda", "matmul"),
        precision("cuda", "conv"),
        torch_internals.is_cudnn_enabled(),
        is_deterministic(),
    )


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch_internals.is_cudnn_deterministic()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast without its cache of cast weights, whose copies a graph would go on reading after an update."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def flatten(result: Any) -> tuple[list[Any], Rebuild]:
    """The result's leaves, and a function that puts others in their places. It is quickest for the usual results."""
    leaves, nest = torch_internals.tree_flatten(result)
    if nest.is_leaf():
        return leaves, itemgetter(0)
    if type(result) is tuple and all(isinstance(item, Tensor) for item in result):
        return leaves, tuple
    return leaves, nest.unflatten


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each tensor, all made by one kernel where torch can."""
    if len(tensors) > 1 and all(map(Tensor.is_floating_point, tensors)):
        return list(torch_internals.foreach_multiply(tuple(tensors), 1))
    return [tensor.clone() for tensor in tensors]
