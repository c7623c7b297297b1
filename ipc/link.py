"""The protocol between one stage and the next.

Each pair of a producer and a consumer has a channel: a ring, with data messages going down and credits coming back.
Request i belongs to replica `i % replicas` of every stage, and a block is copied only to the channels of its requests.
Two kinds of credit keep a link moving and bounded:

- Ring entries. The consumer copies each entry out at once, whether or not it can use the rows yet. Holding an
  entry for a request that must wait would block the requests behind it. Entries go back up to a quarter of the
  ring at a time, which saves messages and cannot block.
- Steps. A request may have at most `window` steps sent and not yet consumed, so a slow consumer's memory stays
  flat. The window holds a full chunk of each side, or both could wait for the other. A consumer that needs
  whole inputs has no window.

Markers travel in order with the rows and need no credit.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepline.ipc.arrays import largest
from stepline.ipc.messages import NO_ROWS, CreditMessage, DataMessage, EndMarker, RequestParams
from stepline.ipc.ring import Reader, RingShape, Writer
from stepline.ipc.sockets import Sockets

_UNBOUNDED = 2**62


class Address(NamedTuple):
    """One end of a channel: a replica of a stage, the source or the sink."""

    name: str
    process: str


@dataclass(frozen=True)
class LinkConfig:
    """The ends and sizes of a link, on which both sides agree."""

    producers: tuple[Address, ...]
    consumers: tuple[Address, ...]
    max_requests: int
    ring: RingShape
    window: int | None
    least_credit: int
    """Steps that a request consumes before credit is worth a message. The window must have this much to spare."""
    consumer_slots: int
    consumer_chunk: int

    def joins(self, producer: int, consumer: int) -> bool:
        return (producer, consumer) in used_channels(len(self.producers), len(self.consumers))


def used_channels(producers: int, consumers: int) -> set[tuple[int, int]]:
    """The pairs of replicas that share a request. With as many on each side, each feeds only its counterpart."""
    return {(request % producers, request % consumers) for request in range(math.lcm(producers, consumers))}


class _Markers(NamedTuple):
    """The last fields of a channel's next message."""

    opened: list[int]
    keys: list[int]
    params: list[RequestParams]
    done: list[int]
    truncated: list[int]
    endings: list[EndMarker]


class Sender:
    """A producer's side of a link. Blocks are loaded, and later announced in the same order."""

    def __init__(self, config: LinkConfig, replica: int, sockets: Sockets, writers: Sequence[Writer]) -> None:
        self.config = config
        self.room = np.full(config.max_requests, config.window or _UNBOUNDED)
        """The steps that each request may still send."""
        self.fenced = all(writer.fenced for writer in writers)
        self.replica, self._sockets, self._writers = replica, sockets, writers
        self._next_entry, self._free_entries = [0] * len(writers), [config.ring.depth] * len(writers)
        self._unannounced: deque[tuple[dict[int, int], int]] = deque()
        """For each block, its entry in each channel that got it, and its rows."""
        self._markers = [_Markers([], [], [], [], [], []) for _ in writers]
        for address in config.consumers:
            sockets.connect(address.process)

    @property
    def has_entry(self) -> bool:
        """Whether every channel can take another block."""
        return all(self._free_entries)

    @property
    def consumer_is_fed(self) -> bool:
        """Whether the consumer has a full batch waiting, so that more credit is sure to come."""
        config = self.config
        if config.window is None:
            return False
        waiting = np.count_nonzero(self.room <= config.window - config.consumer_chunk)
        return bool(waiting >= config.consumer_slots * len(config.consumers))

    def spend(self, requests: np.ndarray, counts: np.ndarray) -> None:
        """Take room before making rows. Negative counts give back what was not used."""
        if self.config.window is not None:
            self.room[requests] -= counts

    def credit(self, credit: CreditMessage) -> None:
        self._free_entries[credit.channel] += credit.entries
        if len(credit.requests):
            self.room[credit.requests] += credit.counts

    def open(self, requests: list[int], keys: list[int], params: Sequence[RequestParams]) -> None:
        channels = self._markers
        for channel, markers in enumerate(channels):
            markers.opened.extend(self._in_channel(channel, requests, requests))
            markers.keys.extend(keys and self._in_channel(channel, requests, keys))
        for each in params:
            channels[each.request % len(channels)].params.append(each)

    def complete(self, requests: list[int], truncated: Sequence[int] = ()) -> None:
        for channel, markers in enumerate(self._markers):
            markers.done.extend(self._in_channel(channel, requests, requests))
            markers.truncated.extend(self._in_channel(channel, truncated, truncated))

    def end(self, ending: EndMarker) -> None:
        self._markers[ending.request % len(self._markers)].endings.append(ending)

    def load(self, block: Any, requests: np.ndarray) -> None:
        """Start copying a block, which holds rows of `requests`, to the consumers of those requests."""
        channels, entries = len(self._writers), {}
        for channel in (0,) if channels == 1 else np.bincount(requests % channels).nonzero()[0].tolist():
            entry = entries[channel] = self._next_entry[channel]
            self._writers[channel].write(entry, block)
            self._next_entry[channel] = (entry + 1) % self.config.ring.depth
            self._free_entries[channel] -= 1
        self._unannounced.append((entries, block.shape[0]))

    def announce(self, requests: np.ndarray, counts: np.ndarray, positions: np.ndarray | None) -> None:
        """Hand on the oldest loaded block, with the markers queued so far."""
        entries, size = self._unannounced.popleft()
        channels = len(self._writers)
        for channel, entry in entries.items():
            self._writers[channel].publish(entry)
            if channels == 1:
                self._send(channel, size, requests, counts, positions)
            else:
                mine = requests % channels == channel
                rows = np.arange(size) if positions is None else positions
                self._send(channel, size, requests[mine], counts[mine], rows[np.repeat(mine, counts)])
        if len(entries) < channels:
            self.flush()

    def flush(self) -> None:
        """Send the endings that found no block to travel with."""
        for channel, markers in enumerate(self._markers):
            if markers.done or markers.endings:
                self._send(channel, 0, NO_ROWS, NO_ROWS, None)

    def answers(self) -> list[Any]:
        return [writer.answer() for writer in self._writers]

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _in_channel(self, channel: int, requests: Sequence[int], values: Sequence[int]) -> Sequence[int]:
        if (channels := len(self._markers)) == 1:
            return values
        return [value for request, value in zip(requests, values, strict=True) if request % channels == channel]

    def _send(
        self, channel: int, size: int, requests: np.ndarray, counts: np.ndarray, positions: np.ndarray | None
    ) -> None:
        address = self.config.consumers[channel]
        markers, self._markers[channel] = self._markers[channel], _Markers([], [], [], [], [], [])
        self._sockets.send(
            address.process, DataMessage(address.name, self.replica, size, requests, counts, positions, *markers)
        )


class Receiver:
    """A consumer's side of a link. Credits gather until `flush`."""

    def __init__(self, config: LinkConfig, replica: int, sockets: Sockets, readers: Sequence[Reader]) -> None:
        self.config = config
        self._replica, self._sockets, self._readers = replica, sockets, readers
        self._claimed, self._released = [0] * len(readers), [0] * len(readers)
        self._owed_entries = [0] * len(readers)
        self._owed_steps = np.zeros(config.max_requests, np.int64)
        self._has_consumed = False
        for address in config.producers:
            sockets.connect(address.process)

    def offers(self) -> list[Any]:
        return [reader.offer() for reader in self._readers]

    def accept(self, answers: Sequence[Any]) -> bool:
        return all([reader.accept(answer) for reader, answer in zip(self._readers, answers, strict=True)])  # noqa: C419

    def claim(self, message: DataMessage) -> tuple[Any, int]:
        """The reader and the ring entry that hold the message's rows."""
        entry = self._claimed[message.channel] % self.config.ring.depth
        self._claimed[message.channel] += 1
        return self._readers[message.channel], entry

    def release(self, message: DataMessage) -> None:
        """The rows have been copied out. Messages are released in the order they were claimed."""
        self._readers[message.channel].release(self._released[message.channel] % self.config.ring.depth)
        self._released[message.channel] += 1
        self._owed_entries[message.channel] += 1

    def consumed(self, requests: np.ndarray, counts: np.ndarray) -> None:
        if self.config.window is not None:
            self._owed_steps[requests] += counts
            self._has_consumed = True

    def pause(self, request: int, paused: bool) -> None:
        """On a link without a window, stop a request's rows, or let them flow again. Each pause needs its resume."""
        channel = request % len(self._readers)
        producer, steps = self.config.producers[channel], np.array([-_UNBOUNDED if paused else _UNBOUNDED])
        self._sockets.send(producer.process, CreditMessage(producer.name, self._replica, 0, np.array([request]), steps))

    def flush(self, in_a_hurry: bool = False) -> None:
        """`in_a_hurry` leaves entries for a later call, unless they are half the ring."""
        if not self._has_consumed and (2 if in_a_hurry else 4) * max(self._owed_entries) < self.config.ring.depth:
            return
        is_due = self._has_consumed and largest(self._owed_steps) >= self.config.least_credit
        requests = self._owed_steps.nonzero()[0] if is_due else NO_ROWS
        self._has_consumed, channels = False, len(self._readers)
        for channel, address in enumerate(self.config.producers):
            mine, entries = (
                requests if channels == 1 else requests[requests % channels == channel],
                self._owed_entries[channel],
            )
            if len(mine) or 4 * entries >= self.config.ring.depth:
                self._sockets.send(
                    address.process, CreditMessage(address.name, self._replica, entries, mine, self._owed_steps[mine])
                )
                self._owed_entries[channel] = self._owed_steps[mine] = 0
