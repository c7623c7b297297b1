"""Every CUDA call that Branches and Shared make. Tests swap in a stand-in, and so run the rest on a CPU."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from stepline.workers.cuda import graphs

T = TypeVar("T")

MEMORY_SHARE = 1 / 8
_MOMENT = 1e-4


class Graph(Protocol):
    def replay(self) -> None: ...


class Streams:
    """Private streams on one GPU: number 0, and those that fork from it. They are made as they are asked for.

    Graphs captured here share the streams' cuBLAS workspaces, so they must not overlap. `with streams:` takes
    a turn: it locks out other threads, and orders the caller's stream after that of the turn before.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self.budget = int(MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory)
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._lock = threading.RLock()
        self._devices_before: list[int] = []
        self._seen: dict[int, torch.cuda.Stream] = {}
        self._last = self.current()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._devices_before.append(torch.cuda._exchange_device(self._index))
        if (stream := self.current()) is not self._last:
            stream.wait_stream(self._last)
            self._last = stream

    def __exit__(self, *_: object) -> None:
        torch.cuda._maybe_exchange_device(self._devices_before.pop())
        self._lock.release()

    def current(self) -> torch.cuda.Stream:
        """`torch.cuda.current_stream`, but cheap, and always the same object for a stream."""
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        return self._seen.get(handle) or self._seen.setdefault(handle, torch.cuda.current_stream(self.device))

    def run(self, work: Callable[[], T]) -> T:
        """Do `work` in a turn on stream 0, and block until the GPU has done it, also if it raises."""
        with self._lock:
            device, caller, own = torch.cuda._exchange_device(self._index), self.current(), self._stream(0)
            torch.cuda.set_stream(own)
            try:
                with self:
                    return work()
            finally:
                torch.cuda.set_stream(caller)
                torch.cuda._maybe_exchange_device(device)
                own.synchronize()

    def follow(self, number: int) -> None:
        """The current stream goes on after this one's work so far."""
        self.current().wait_stream(self._stream(number))

    def on(self, number: int) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream(number))

    @contextmanager
    def forked(self, numbers: range) -> Iterator[None]:
        """These streams start after the current one's work so far, and the current one goes on after theirs."""
        current, others = torch.cuda.current_stream(self.device), [self._stream(number) for number in numbers]
        for stream in others:
            stream.wait_stream(current)
        try:
            yield
        finally:
            for stream in others:
                current.wait_stream(stream)

    def prepare(self, count: int) -> None:
        """Ready the first `count` streams for this thread's captures."""
        for number in range(count):
            graphs.pin_workspace(self._stream(number))

    def capture(self, work: Callable[[], T], *, pure: bool, pool: Any = None) -> tuple[Graph, T]:
        """Record `work` on stream 0. It is `pure` if it draws no random numbers and calls no backward."""
        return (graphs.capture_without_draws if pure else graphs.capture)(work, self._stream(0), pool)

    def new_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def wait(self) -> Any:
        """Block until the current stream's work is done, and return that stream."""
        stream = self.current()
        stream.synchronize()
        return stream

    def busy(self, streams: Iterable[torch.cuda.Stream]) -> list[torch.cuda.Stream]:
        """Those whose work so far takes more than a moment. One that threads share is seldom quite idle."""
        distinct = {id(stream): stream for stream in streams}.values()
        pending = [(stream, stream.record_event()) for stream in distinct if not stream.query()]
        deadline = time.perf_counter() + _MOMENT
        while (busy := [stream for stream, event in pending if not event.query()]) and time.perf_counter() < deadline:
            pass
        return busy

    def hand_over(self, tensors: Iterable[Tensor], streams: Iterable[torch.cuda.Stream]) -> None:
        """Keep the memory of each tensor, made on a private stream, for as long as its new stream may be using it."""
        for tensor, stream in zip(tensors, streams, strict=True):
            tensor.record_stream(stream)

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def capturing(self) -> bool:
        """Whether the caller is capturing a graph of its own."""
        return torch._C._cuda_isCurrentStreamCapturing()

    def tidy(self) -> None:
        """Hand back what warm-ups left cached on the private streams, where nobody else could use it."""
        torch.cuda.empty_cache()

    def seconds(self, work: Callable[[], object]) -> float:
        """What one of many calls in a row costs, on the host or the GPU, whichever is slower."""

        def mean_of(calls: int) -> float:
            self.wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            self.wait()
            return (time.perf_counter() - start) / calls

        calls = min(8, 1 + int(0.004 / mean_of(1)))
        return min(mean_of(calls) for _ in range(3))

    def _stream(self, number: int) -> torch.cuda.Stream:
        if number not in self._streams:
            self._streams[number] = graphs.private_stream(self.device)
        return self._streams[number]


def streams_on(device: torch.device) -> Streams | None:
    return Streams(device) if device.type == "cuda" else None


def settings(device: torch.device) -> tuple[Any, ...]:
    """The switches, beside grad mode, that decide which kernels a call runs. The first is autocast's dtype or None."""
    return (
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_cudnn_enabled(),
        wants_repeatability(),
    )


def wants_repeatability() -> bool:
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast without its cache of cast weights, whose copies a graph would go on reading after an update."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
