"""The protocol between one stage and the next.

Each pair of a producer and a consumer has a lane: a ring, with parcels going down and credits coming back.
Seat s belongs to replica `s % replicas` of every stage, and a block is copied only to the lanes of its seats.
Two kinds of credit keep a link moving and bounded:

- Ring entries. The consumer copies each entry out at once, whether or not it can use the rows yet. Holding an
  entry for a query that must wait would block the queries behind it. Entries go back up to a quarter of the
  ring at a time, which saves messages and cannot block.
- Steps. A query may have at most `window` steps sent and not yet consumed, so a slow consumer's memory stays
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

from stepline.ipc.mailbox import Mailbox
from stepline.ipc.messages import NO_ROWS, Credit, Ending, Parcel, Terms
from stepline.ipc.ring import Reader, RingShape, Writer

_UNBOUNDED = 2**62


class Peer(NamedTuple):
    """One end of a lane: a replica of a stage, the source or the sink."""

    name: str
    mailbox: str


@dataclass(frozen=True)
class LinkPlan:
    """The ends and sizes of a link, on which both sides agree."""

    producers: tuple[Peer, ...]
    consumers: tuple[Peer, ...]
    seats: int
    ring: RingShape
    window: int | None
    least_credit: int
    """Steps that a seat consumes before credit is worth a message. The window must have this much to spare."""
    consumer_slots: int
    consumer_chunk: int

    def joins(self, producer: int, consumer: int) -> bool:
        return (producer, consumer) in used_lanes(len(self.producers), len(self.consumers))


def used_lanes(producers: int, consumers: int) -> set[tuple[int, int]]:
    """The pairs of replicas that share a seat. With as many on each side, each feeds only its counterpart."""
    return {(seat % producers, seat % consumers) for seat in range(math.lcm(producers, consumers))}


class _Markers(NamedTuple):
    """The last fields of a lane's next parcel."""

    opened: list[int]
    keys: list[int]
    terms: list[Terms]
    done: list[int]
    endings: list[Ending]


class Outlet:
    """A producer's side of a link. Blocks are loaded, and later announced in the same order."""

    def __init__(self, plan: LinkPlan, replica: int, mailbox: Mailbox, writers: Sequence[Writer]) -> None:
        self.plan = plan
        self.room = np.full(plan.seats, plan.window or _UNBOUNDED)
        """The steps that each seat may still send."""
        self.fenced = all(writer.fenced for writer in writers)
        self._replica, self._mailbox, self._writers = replica, mailbox, writers
        self._next_entry, self._free_entries = [0] * len(writers), [plan.ring.depth] * len(writers)
        self._unannounced: deque[tuple[dict[int, int], int]] = deque()
        """For each block, its entry in each lane that got it, and its rows."""
        self._markers = [_Markers([], [], [], [], []) for _ in writers]
        for peer in plan.consumers:
            mailbox.connect(peer.mailbox)

    @property
    def has_entry(self) -> bool:
        """Whether every lane can take another block."""
        return all(self._free_entries)

    @property
    def consumer_is_fed(self) -> bool:
        """Whether the consumer has a full batch waiting, so that more credit is sure to come."""
        plan = self.plan
        if plan.window is None:
            return False
        waiting = np.count_nonzero(self.room <= plan.window - plan.consumer_chunk)
        return bool(waiting >= plan.consumer_slots * len(plan.consumers))

    def spend(self, seats: np.ndarray, counts: np.ndarray) -> None:
        """Take room before making rows. Negative counts give back what was not used."""
        if self.plan.window is not None:
            self.room[seats] -= counts

    def credit(self, credit: Credit) -> None:
        self._free_entries[credit.lane] += credit.entries
        if len(credit.seats):
            self.room[credit.seats] += credit.counts

    def open(self, seats: list[int], keys: list[int], terms: Sequence[Terms]) -> None:
        lanes = self._markers
        for lane, markers in enumerate(lanes):
            markers.opened.extend(self._in_lane(lane, seats, seats))
            markers.keys.extend(self._in_lane(lane, seats, keys))
        for each in terms:
            lanes[each.seat % len(lanes)].terms.append(each)

    def complete(self, seats: list[int]) -> None:
        for lane, markers in enumerate(self._markers):
            markers.done.extend(self._in_lane(lane, seats, seats))

    def end(self, ending: Ending) -> None:
        self._markers[ending.seat % len(self._markers)].endings.append(ending)

    def load(self, block: Any, seats: np.ndarray) -> None:
        """Start copying a block, which holds rows of `seats`, to the consumers of those seats."""
        lanes, entries = len(self._writers), {}
        for lane in (0,) if lanes == 1 else np.bincount(seats % lanes).nonzero()[0].tolist():
            entry = entries[lane] = self._next_entry[lane]
            self._writers[lane].write(entry, block)
            self._next_entry[lane] = (entry + 1) % self.plan.ring.depth
            self._free_entries[lane] -= 1
        self._unannounced.append((entries, block.shape[0]))

    def announce(self, seats: np.ndarray, counts: np.ndarray, positions: np.ndarray | None) -> None:
        """Hand on the oldest loaded block, with the markers queued so far."""
        entries, size = self._unannounced.popleft()
        lanes = len(self._writers)
        for lane, entry in entries.items():
            self._writers[lane].publish(entry)
            if lanes == 1:
                self._send(lane, size, seats, counts, positions)
            else:
                mine = seats % lanes == lane
                rows = np.arange(size) if positions is None else positions
                self._send(lane, size, seats[mine], counts[mine], rows[np.repeat(mine, counts)])
        if len(entries) < lanes:
            self.flush()

    def flush(self) -> None:
        """Send the endings that found no block to travel with."""
        for lane, markers in enumerate(self._markers):
            if markers.done or markers.endings:
                self._send(lane, 0, NO_ROWS, NO_ROWS, None)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _in_lane(self, lane: int, seats: list[int], values: list[int]) -> list[int]:
        if (lanes := len(self._markers)) == 1:
            return values
        return [value for seat, value in zip(seats, values, strict=True) if seat % lanes == lane]

    def _send(self, lane: int, size: int, seats: np.ndarray, counts: np.ndarray, positions: np.ndarray | None) -> None:
        peer = self.plan.consumers[lane]
        markers, self._markers[lane] = self._markers[lane], _Markers([], [], [], [], [])
        self._mailbox.send(peer.mailbox, Parcel(peer.name, self._replica, size, seats, counts, positions, *markers))


class Inlet:
    """A consumer's side of a link. Credits gather until `flush`."""

    def __init__(self, plan: LinkPlan, replica: int, mailbox: Mailbox, readers: Sequence[Reader]) -> None:
        self.plan = plan
        self._replica, self._mailbox, self._readers = replica, mailbox, readers
        self._claimed, self._released = [0] * len(readers), [0] * len(readers)
        self._owed_entries = [0] * len(readers)
        self._owed_steps = np.zeros(plan.seats, np.int64)
        self._has_consumed = False
        for peer in plan.producers:
            mailbox.connect(peer.mailbox)

    def offers(self) -> list[Any]:
        return [reader.offer() for reader in self._readers]

    def accept(self, answers: Sequence[Any]) -> bool:
        return all([reader.accept(answer) for reader, answer in zip(self._readers, answers, strict=True)])  # noqa: C419

    def claim(self, parcel: Parcel) -> tuple[Any, int]:
        """The reader and the ring entry that hold the parcel's rows."""
        entry = self._claimed[parcel.lane] % self.plan.ring.depth
        self._claimed[parcel.lane] += 1
        return self._readers[parcel.lane], entry

    def release(self, parcel: Parcel) -> None:
        """The rows have been copied out. Parcels are released in the order they were claimed."""
        self._readers[parcel.lane].release(self._released[parcel.lane] % self.plan.ring.depth)
        self._released[parcel.lane] += 1
        self._owed_entries[parcel.lane] += 1

    def consumed(self, seats: np.ndarray, counts: np.ndarray) -> None:
        if self.plan.window is not None:
            self._owed_steps[seats] += counts
            self._has_consumed = True

    def flush(self) -> None:
        is_due = self._has_consumed and self._owed_steps.max() >= self.plan.least_credit
        seats = self._owed_steps.nonzero()[0] if is_due else NO_ROWS
        self._has_consumed, lanes = False, len(self._readers)
        for lane, peer in enumerate(self.plan.producers):
            mine, entries = seats if lanes == 1 else seats[seats % lanes == lane], self._owed_entries[lane]
            if len(mine) or 4 * entries >= self.plan.ring.depth:
                self._mailbox.send(
                    peer.mailbox, Credit(peer.name, self._replica, entries, mine, self._owed_steps[mine])
                )
                self._owed_entries[lane] = self._owed_steps[mine] = 0
