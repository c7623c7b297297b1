"""The end of a segment: it copies rows out of the last ring, into each request's output."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np

from stepline.ipc.control import MAX_QUERY_BYTES
from stepline.ipc.host import HostReader
from stepline.ipc.layout import Layout
from stepline.ipc.link import Receiver
from stepline.ipc.messages import DataMessage

# A large block is copied in another thread. Most of its cost is the first touch of each page of the outputs.
_LARGE_BYTES = 2**19
_COPY_THREADS = 4
_SMALL_OUTPUT_BYTES = 2**13

Split = Callable[[Any, list[int]], Sequence[Any]]
"""Cuts a new array `[T, ...]` into sequences of these lengths, in the form that a client wants."""


def split_array(steps: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    return [steps[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


class CopyThreads:
    """Threads for copies and writes, which hold no GIL.

    A `ThreadPoolExecutor` refuses work once the main thread has ended, while others may still use a pipeline.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, copy: Callable[[], Any]) -> Future[Any]:
        if len(self._threads) < _COPY_THREADS:
            self._threads.append(threading.Thread(target=self._run, name="stepline-copier", daemon=True))
            self._threads[-1].start()
        self._jobs.put((future := Future[Any](), copy))
        return future

    def close(self) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job[0].set_result(job[1]())
            except Exception as error:
                job[0].set_exception(error)
            del job  # It holds outputs, which their owner may want to free.
            self._wake()


class OutputBuffers:
    """Each request's output as it grows, by its index. Sizes are in bytes.

    Places are addresses, so that a block takes no Python object for each of its requests. A small output lies in its
    index's row of one array, and is copied out at its end. A larger one gets an array of its own.
    """

    def __init__(self, max_requests: int, row_bytes: int) -> None:
        rows = _SMALL_OUTPUT_BYTES // row_bytes
        self._small_rows = np.empty((max_requests * rows, row_bytes), np.uint8)
        self._small = self._small_rows.reshape(max_requests, rows * row_bytes)
        self._small_address = self._small.ctypes.data + np.arange(max_requests) * self._small.shape[1]
        self._large: dict[int, np.ndarray] = {}
        self._address, self._capacity = self._small_address.copy(), np.full(max_requests, self._small.shape[1])
        self.size, self.expected = np.zeros((2, max_requests), np.int64)
        """With a right guess in `expected`, each byte of a large output is copied once."""

    def would_move(self, indices: np.ndarray, sizes: np.ndarray) -> bool:
        """Whether `extend` would move an output, whose earlier places must then have been filled."""
        filled = self.size[indices]
        return bool(filled[np.maximum(filled + sizes, self.expected[indices]) > self._capacity[indices]].any())

    def extend(self, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The place for each request's next bytes. It is valid until the output moves or is taken."""
        filled = self.size[indices]
        self.size[indices] = filled + sizes
        needed = np.maximum(filled + sizes, self.expected[indices])
        if (short := needed > self._capacity[indices]).any():
            for index, kept, size in np.array([indices, filled, needed])[:, short].T.tolist():
                larger = np.empty(max(size, min(2 * kept, MAX_QUERY_BYTES)), np.uint8)
                if kept:
                    larger[:kept] = self._large.get(index, self._small[index])[:kept]
                self._large[index], self._capacity[index] = larger, len(larger)
                self._address[index] = larger.__array_interface__["data"][0]
        return self._address[indices] + filled

    def join(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One array in which these outputs will lie end to end, and their sizes, which must be just as `expected`."""
        sizes = self._capacity[indices] = self.expected[indices]
        joined = np.empty(sizes.sum(), np.uint8)
        self._address[indices] = joined.ctypes.data + sizes.cumsum() - sizes
        self._large.update(dict.fromkeys(indices.tolist(), joined))  # It must outlive the copies, even if cancelled.
        return joined, sizes

    def reset(self, indices: Any) -> None:
        """Leave the indices ready for the next requests."""
        where = np.asarray(indices, np.int64)
        self.size[where] = self.expected[where] = 0
        self._address[where], self._capacity[where] = self._small_address[where], self._small.shape[1]
        deque(map(self._large.pop, where.tolist(), repeat(None)), maxlen=0)

    def take(self, indices: list[int]) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
        """The outputs in groups, each as its indices, their bytes end to end, and their sizes.

        The small ones are one group, and each other is its own.
        """
        where = np.array(indices)
        sizes, is_small = self.size[where], self._address[where] == self._small_address[where]
        for index, size in zip(where[~is_small].tolist(), sizes[~is_small, None], strict=True):
            yield [index], self._large[index][: size.item()], size
        if is_small.any():
            where, sizes, row_bytes = where[is_small], sizes[is_small], self._small_rows.shape[1]
            counts = sizes // row_bytes
            firsts = where * (len(self._small_rows) // len(self._small)) - (counts.cumsum() - counts)
            yield where.tolist(), self._small_rows.take(firsts.repeat(counts) + np.arange(counts.sum()), 0), sizes


class Sink:
    """Takes the last stage's messages, and passes each on once its rows have been copied."""

    def __init__(
        self, receiver: Receiver, gives: Layout, threads: CopyThreads, on_rows: Callable[[int, np.ndarray], None]
    ) -> None:
        """`on_rows` gets the index and the new rows of each request that is listened to."""
        self.receiver, self._gives, self._threads, self._on_rows = receiver, gives, threads, on_rows
        self._outputs = OutputBuffers(receiver.config.max_requests, gives.row_bytes)
        self._discarded: set[int] = set()
        self._listened: set[int] = set()
        self._paused: set[int] = set()
        self._arriving: deque[tuple[DataMessage, Future[None] | None]] = deque()

    def expect(self, indices: Any, sizes: np.ndarray) -> None:
        self._outputs.expected[indices] = np.minimum(sizes, MAX_QUERY_BYTES)

    def listen(self, index: int, keep: bool) -> None:
        """Report the request's rows as they come. Unless `keep`, they are not gathered as well."""
        self._listened.add(index)
        if not keep:
            self._discarded.add(index)

    def mute(self, index: int) -> None:
        """Drop whatever still arrives for the request."""
        self._listened.discard(index)
        self._discarded.add(index)
        self.pause(index, False)

    def pause(self, index: int, paused: bool) -> None:
        """Hold the request's rows back in the stage, or let them flow again."""
        if paused != (index in self._paused):
            self._paused ^= {index}
            self.receiver.pause(index, paused)

    def join(self, indices: np.ndarray, split: Split) -> Iterable[Any]:
        """The outputs of indices whose sizes are known. Read them once all have been released.

        They arrive in one array, and whoever reads them cuts it up, which leaves this thread free to feed the stages.
        """
        return self._cut(*self._outputs.join(indices), split)

    def take(self, indices: list[int], split: Split) -> list[tuple[int, Any]]:
        """Each index with its output, in any order. The requests' last markers must have been passed on."""
        taken: list[tuple[int, Any]] = []
        for group, rows, sizes in self._outputs.take(indices) if indices else ():
            taken += zip(group, self._cut(rows, sizes, split), strict=True)
        return taken

    def release(self, indices: list[int]) -> None:
        self._listened.difference_update(indices)
        self._discarded.difference_update(indices)
        self._outputs.reset(indices)
        for index in self._paused.intersection(indices) if self._paused else ():
            self.pause(index, False)

    def _cut(self, rows: np.ndarray, sizes: np.ndarray, split: Split) -> Iterator[Any]:
        steps, lengths = self._gives.unpack(rows), (sizes // self._gives.row_bytes).tolist()
        if isinstance(steps, dict):
            parts = zip(*(split(part, lengths) for part in steps.values()), strict=True)
            yield from (dict(zip(steps, each, strict=True)) for each in parts)
        else:
            yield from split(steps, lengths)

    def receive(self, message: DataMessage) -> list[int]:
        """Returns the requests whose output has passed the limit. They are muted."""
        if not message.size:
            self._arriving.append((message, None))
            return []
        reader, entry = self.receiver.claim(message)
        if self._listened:
            self._report_rows(message, reader.read(entry, message.size))
            if self._discarded.issuperset(message.requests.tolist()):
                self._arriving.append((message, None))
                return []
        sizes = self._outputs.size[message.requests] + message.counts * self._gives.row_bytes
        too_large = message.requests[sizes > MAX_QUERY_BYTES].tolist()
        self._discarded.update(too_large)
        kept = message
        if self._discarded:
            kept = _only(message, np.array([index not in self._discarded for index in message.requests.tolist()], bool))
        self._arriving.append((message, self._copy(kept, reader, entry) if len(kept.requests) else None))
        return too_large

    def arrived(self) -> Iterator[DataMessage]:
        while self._arriving:
            message, copy = self._arriving[0]
            if copy and not copy.done():
                return
            if copy:
                copy.result()
            self._arriving.popleft()
            if message.size:
                self.receiver.release(message)
            yield message

    def _copy(self, message: DataMessage, reader: HostReader, entry: int) -> Future[None] | None:
        row_bytes = self._gives.row_bytes
        sizes, copies = message.counts * row_bytes, [copy for _, copy in self._arriving if copy]
        if copies and self._outputs.would_move(message.requests, sizes):
            wait(copies)
        stretches = _stretches(message, self._outputs.extend(message.requests, sizes), row_bytes)

        def copy(_: OutputBuffers = self._outputs) -> None:  # The places must outlive it, even if the sink does not.
            reader.scatter(entry, *stretches)

        if message.size * row_bytes >= _LARGE_BYTES:
            return self._threads.start(copy)
        copy()
        return None

    def _report_rows(self, message: DataMessage, block: np.ndarray) -> None:
        end, positions = 0, message.positions
        for index, count in zip(message.requests.tolist(), message.counts.tolist(), strict=True):
            start, end = end, end + count
            if index in self._listened:
                self._on_rows(index, block[start:end].copy() if positions is None else block[positions[start:end]])


def _stretches(message: DataMessage, places: np.ndarray, row_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each run of one request's adjacent rows starts in the entry, its size, and its place in the output."""
    counts, positions = message.counts, message.positions
    ends = counts.cumsum()
    firsts = ends - counts
    starts = firsts if positions is None else positions[firsts]
    if positions is None or (positions[ends - 1] - starts < counts).all():
        return starts * row_bytes, counts * row_bytes, places
    # An `emit` mask has left holes among a request's rows.
    begins = np.diff(positions, prepend=0) != 1
    begins[firsts] = True
    cuts = begins.nonzero()[0]
    owners = ends.searchsorted(cuts, "right")
    sizes = np.diff(cuts, append=ends[-1]) * row_bytes
    return positions[cuts] * row_bytes, sizes, places[owners] + (cuts - firsts[owners]) * row_bytes


def _only(message: DataMessage, kept: np.ndarray) -> DataMessage:
    positions = np.arange(message.size) if message.positions is None else message.positions
    positions = positions[kept.repeat(message.counts)]
    return message._replace(requests=message.requests[kept], counts=message.counts[kept], positions=positions)
