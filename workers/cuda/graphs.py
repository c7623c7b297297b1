"""Capturing a function as a CUDA graph, without disturbing other threads or other graphs."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_ulonglong, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from stepline.ipc import driver
from stepline.workers import torch_internals

T = TypeVar("T")

_NON_BLOCKING = 1
_RELAXED = 2  # The capture mode that forbids nothing to other threads, or to a garbage collection in this one.
_ACTIVE = 1

_one_at_a_time = threading.Lock()
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class CaptureError(Exception):
    """The function runs, but not in a graph: it reads a value on the host, say."""


def capture(work: Callable[[], T], stream: torch.cuda.Stream, pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
    """Record `work` on `stream`, and return the graph with the tensors that each replay overwrites.

    Nothing is executed. Run `work` once on `stream` beforehand, so that lazy set-up stays out of the graph.
    """
    graph = torch.cuda.CUDAGraph()
    with _one_at_a_time, _failures(), torch.cuda.stream(origin := _origin(stream.device)):
        origin.wait_stream(stream)
        with torch.inference_mode(False):  # The generator keeps the tensors made here, and writes to them later.
            graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            result = _fork(work, origin, stream)
        except BaseException:
            # torch cannot end an invalidated capture, and its generator and allocator stay stuck. Give it a valid one.
            _abandon(origin)
            _begin(origin)
            with suppress(RuntimeError):
                torch.zeros(1, device=stream.device)
            if pool is not None:
                _failed_graphs.append(graph)  # A pool that has lost its last graph cannot be used again.
            raise
        finally:
            graph.capture_end()
        origin.synchronize()  # capture_begin queued writes to the generator's tensors, which replays also write.
    return graph, result


class Replayable(Protocol):
    def replay(self) -> None: ...


@dataclass(frozen=True)
class Graph(Generic[T]):
    """A captured function, with the memory that it reads and writes."""

    graph: Replayable
    input: Any
    output: T

    def replay(self, data: Tensor) -> T:
        """Run a function of one tensor. The output is valid until the next replay of any graph in the same cache."""
        self.input.copy_(data)
        self.graph.replay()
        return self.output


class GraphCache(dict[Any, Graph[T]]):
    """Graphs of one model at several sizes. They run one at a time, so they share their memory.

    Capture the largest first, so that the others fit in its memory.
    """

    def __init__(self, stream: torch.cuda.Stream, record: Callable[..., tuple[Replayable, T]] | None = None) -> None:
        """`record` takes the place of `capture`, as `capture_without_draws` may."""
        super().__init__()
        self._stream, self._pool, self._record = stream, torch.cuda.graph_pool_handle(), record or capture

    def capture(self, key: Hashable, work: Callable[[Any], T], example: Any) -> Graph[T]:
        """`work` must have run once before, on this stream. The graph keeps `example` as its input."""
        graph, output = self._record(lambda: work(example), self._stream, self._pool)
        self[key] = Graph(graph, example, output)
        return self[key]

    def fitting(self, size: int) -> Graph[T]:
        """The smallest graph that holds `size`, in a cache whose keys are sizes."""
        return self[min(key for key in self if key >= size)]


class DriverGraph:
    """A graph captured through the CUDA driver, not through torch. Replay it while its device is the current one."""

    def __init__(self, device: int, pool: Any) -> None:
        self._device = device
        self.handle = c_void_p()
        weakref.finalize(self, _destroy, self.handle, device, pool).atexit = False

    def replay(self) -> None:
        driver.call("cuGraphLaunch", self.handle, c_void_p(torch_internals.current_stream_handle(self._device)))


def capture_without_draws(work: Callable[[], T], stream: torch.cuda.Stream, pool: Any = None) -> tuple[DriverGraph, T]:
    """As `capture`, for work that draws no random numbers and calls no backward.

    While torch 2.11 captures, a draw on the GPU raises in every other thread. This leaves the generator alone.
    """
    device, pool = stream.device_index, pool or torch.cuda.graph_pool_handle()
    with (
        _one_at_a_time,
        _failures(),
        torch.cuda.stream(origin := _origin(stream.device)),
        _allocating(device, pool),
    ):
        graph = DriverGraph(device, pool)
        _begin(origin)
        try:
            result = _fork(work, origin, stream)
        except BaseException:
            _abandon(origin)
            raise
        nodes = _end(origin)
        try:
            graph.handle.value = driver.fetch(c_void_p, "cuGraphInstantiateWithFlags", nodes, c_ulonglong(0)).value
        finally:
            driver.call("cuGraphDestroy", nodes)
    return graph, result


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that lasts as long as the process, and that nobody else holds.

    `torch.cuda.Stream()` hands out the same 32 in turn, so another thread's work could end up in a capture.
    """
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # Gives this thread the device's context.
        return torch.cuda.ExternalStream(driver.fetch(c_void_p, "cuStreamCreate", _NON_BLOCKING).value, device)


def pin_workspace(stream: torch.cuda.Stream) -> None:
    """Put this thread's cuBLAS workspace for `stream` in memory that is never freed. Call it before warming up.

    Graphs keep the workspace's address, and `torch.compile` drops every workspace when it captures.
    """
    with _one_at_a_time, torch.cuda.stream(stream):
        square = torch.ones(16, 16, device=stream.device)
        with _allocating(stream.device_index, _workspace_pool()):
            torch.mm(square, square)
            torch.addmm(square[0], square, square)  # cuBLASLt may have a workspace of its own.


@cache
def _workspace_pool() -> Any:
    return torch.cuda.graph_pool_handle()


@cache
def _origin(device: torch.device) -> torch.cuda.Stream:
    # Dropping a graph frees the cuBLAS workspace of the stream it began on, so begin on one that computes nothing.
    return private_stream(device)


def _fork(work: Callable[[], T], origin: torch.cuda.Stream, stream: torch.cuda.Stream) -> T:
    stream.wait_stream(origin)
    try:
        with torch.cuda.stream(stream):
            result = work()
    finally:
        with suppress(RuntimeError):  # In an invalidated capture this fails too, and would hide the cause.
            origin.wait_stream(stream)
    status = c_int()
    driver.call("cuStreamIsCapturing", c_void_p(origin.cuda_stream), byref(status))
    if status.value != _ACTIVE:
        raise CaptureError("something waited for the GPU during the capture")
    return result


def _begin(origin: torch.cuda.Stream) -> None:
    driver.call("cuStreamBeginCapture_v2", c_void_p(origin.cuda_stream), _RELAXED)


def _end(origin: torch.cuda.Stream) -> c_void_p:
    nodes = c_void_p()
    driver.call("cuStreamEndCapture", c_void_p(origin.cuda_stream), byref(nodes))
    return nodes


def _abandon(origin: torch.cuda.Stream) -> None:
    with suppress(driver.DriverError):  # An invalidated capture ends with an error and no graph.
        driver.call("cuGraphDestroy", _end(origin))


def _destroy(handle: c_void_p, device: int, pool: Any) -> None:
    if handle:
        driver.call("cuGraphExecDestroy", handle)
    torch_internals.release_pool(device, pool)


@contextmanager
def _allocating(device: int, pool: Any) -> Iterator[None]:
    """Allocate this thread's memory from `pool`, whose reference count rises by one."""
    torch_internals.begin_allocating_to_pool(device, pool)
    try:
        yield
    finally:
        torch_internals.end_allocating_to_pool(device, pool)


@contextmanager
def _failures() -> Iterator[None]:
    """Turn the error of a failed capture into a `CaptureError` of one line."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if "not permitted when stream is capturing" in reason:
            reason = "it waits for the GPU, as .item() or a branch on a value does"
        raise CaptureError(reason) from error
