"""The link by itself: real sockets and shared memory, and no models. Each row is a seat's number and a step's."""

import random
import tempfile
import time
from collections import defaultdict, deque
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from stepline.ipc.host import HostReader, HostWriter
from stepline.ipc.link import Inlet, LinkPlan, Outlet, Peer, used_lanes
from stepline.ipc.mailbox import Mailbox
from stepline.ipc.messages import Ending, Outcome, Terms
from stepline.ipc.ring import NoRing, RingShape
from stepline.ipc.spool import Spool

ROW_BYTES = 8


def rows(seat, stop, start=0):
    return np.array([(seat, step) for step in range(start, stop)], np.int32).reshape(-1, 2).view(np.uint8)


class CountingMailbox(Mailbox):
    """Knows how many messages are on their way to it, so that a test can show that nothing was sent without waiting."""

    def __init__(self, folder, name, in_transit):
        super().__init__(folder, name)
        self.name, self.in_transit = name, in_transit

    def send(self, name, message):
        self.in_transit[name] += 1
        super().send(name, message)

    def everything(self):
        messages, deadline = [], time.monotonic() + 30
        while len(messages) < self.in_transit[self.name]:
            assert time.monotonic() < deadline, "a message was lost"
            messages += self.receive(1)
        self.in_transit[self.name] = 0
        return messages


class Producer:
    def __init__(self, plan, replica, mailbox, offers):
        writers = [NoRing() if offer is None else HostWriter(offer) for offer in offers]
        self.mailbox, self.outlet, self.spool = mailbox, Outlet(plan, replica, mailbox, writers), Spool(plan)
        self.unfinished = []

    def start(self, seat, length):
        self.outlet.open([seat], [1000 + seat], [])
        self.spool.add(seat, rows(seat, length))
        self.unfinished.append(seat)

    def send(self):
        """Send all that the credits allow, and end the queries that have nothing left."""
        for credit in self.mailbox.everything():
            self.outlet.credit(credit)
        while self.outlet.has_entry and (taken := self.spool.take(self.outlet.room)):
            seats, counts, pieces = taken
            self.outlet.spend(seats, counts)
            self.outlet.load(np.concatenate(pieces), seats)
            self.outlet.announce(seats, counts, None)
        self.outlet.complete([seat for seat in self.unfinished if not self.spool.waiting[seat]])
        self.unfinished = [seat for seat in self.unfinished if self.spool.waiting[seat]]
        self.outlet.flush()


class Consumer:
    def __init__(self, plan, replica, mailbox):
        lanes = range(len(plan.producers))
        self.readers = [HostReader(plan.ring) if plan.joins(lane, replica) else NoRing() for lane in lanes]
        self.mailbox, self.inlet = mailbox, Inlet(plan, replica, mailbox, self.readers)
        self.seen = defaultdict(list)
        """By seat: its steps' numbers and its markers, in the order of their arrival."""
        self.unconsumed = defaultdict(int)

    def receive(self):
        parcels = self.mailbox.everything()
        for parcel in parcels:
            for seat, key in zip(parcel.opened, parcel.keys, strict=True):
                self.seen[seat].append(f"open {key}")
            if parcel.size:
                self._copy_out(parcel)
            for seat in parcel.done:
                self.seen[seat].append("done")
            for seat, outcome, *_ in parcel.endings:
                self.seen[seat].append(Outcome(outcome).name)
        self.inlet.flush()
        return parcels

    def consume(self, seat, count):
        self.unconsumed[seat] -= count
        self.inlet.consumed(np.array([seat]), np.array([count]))
        self.inlet.flush()

    def _copy_out(self, parcel):
        reader, entry = self.inlet.claim(parcel)
        block = reader.read(entry, parcel.size).view(np.int32)
        real = block if parcel.positions is None else block[parcel.positions]
        assert real[:, 0].tolist() == parcel.seats.repeat(parcel.counts).tolist()
        for seat, step in real.tolist():
            self.seen[seat].append(step)
            self.unconsumed[seat] += 1
        self.inlet.release(parcel)


@pytest.fixture
def link():
    """Makes the producers and the consumers of a new link."""
    with ExitStack() as stack:

        def make(producers=1, consumers=1, seats=12, depth=4, entry_rows=8, window=None, least_credit=1):
            folder, in_transit = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))), defaultdict(int)
            ends = [
                tuple(Peer(f"{side}{i}", f"{side}{i}") for i in range(count))
                for side, count in (("producer", producers), ("consumer", consumers))
            ]
            plan = LinkPlan(*ends, seats, RingShape(depth, entry_rows, ROW_BYTES), window, least_credit, 2, 2)
            senders, receivers = (
                [stack.enter_context(closing(CountingMailbox(folder, peer.mailbox, in_transit))) for peer in peers]
                for peers in ends
            )
            downstream = [Consumer(plan, i, mailbox) for i, mailbox in enumerate(receivers)]
            offers = [consumer.inlet.offers() for consumer in downstream]
            return *(Producer(plan, i, box, [made[i] for made in offers]) for i, box in enumerate(senders)), *downstream

        yield make


def whole(seat, length):
    return [f"open {1000 + seat}", *range(length), "done"]


def test_a_producer_stops_at_a_full_ring_and_overwrites_nothing(link):
    producer, consumer = link(depth=4, entry_rows=8)
    producer.start(3, 50)
    producer.send()
    producer.send()
    assert len(consumer.receive()) == 4 and consumer.seen[3] == whole(3, 32)[:-1]
    producer.send()
    consumer.receive()
    assert consumer.seen[3] == whole(3, 50)


def test_entries_go_back_a_quarter_of_the_ring_at_a_time(link):
    producer, consumer = link(depth=12)
    returned = []
    for seat in range(6):
        producer.start(seat, 1)
        producer.send()
        consumer.receive()
        returned.append([credit.entries for credit in producer.mailbox.everything()])
    assert returned == [[], [], [3], [], [], [3]]


def test_a_query_stays_within_its_window_and_holds_up_no_other(link):
    producer, consumer = link(window=6)
    producer.start(0, 100)
    producer.start(1, 100)
    for _ in range(40):
        producer.send()
        consumer.receive()
        consumer.consume(1, consumer.unconsumed[1])
    assert consumer.seen == {0: whole(0, 6)[:-1], 1: whole(1, 100)}


def test_steps_are_credited_only_once_they_are_worth_a_message(link):
    producer, consumer = link(depth=32, window=16, entry_rows=16, least_credit=4)
    producer.start(0, 16)
    producer.send()
    consumer.receive()
    consumer.consume(0, 3)
    producer.send()
    assert producer.outlet.room[0] == 0
    consumer.consume(0, 1)
    producer.send()
    assert producer.outlet.room[0] == 4


def test_a_consumer_is_fed_once_a_full_batch_waits_for_it(link):
    producer, consumer = link(window=6)
    fed = []
    for seat, length in enumerate([2, 1, 2]):  # A batch is two seats of two steps.
        producer.start(seat, length)
        producer.send()
        fed.append(producer.outlet.consumer_is_fed)
    consumer.receive()
    consumer.consume(0, 2)
    producer.send()
    assert [*fed, producer.outlet.consumer_is_fed] == [False, False, True, False]


def test_markers_need_no_credit_and_do_not_overtake_rows(link):
    producer, consumer = link(depth=4, entry_rows=1)
    producer.start(0, 9)
    producer.send()
    assert not producer.outlet.has_entry
    producer.outlet.end(Ending(0, Outcome.CANCELLED))
    producer.start(1, 0)
    producer.send()
    consumer.receive()
    assert consumer.seen == {0: [*whole(0, 4)[:-1], "CANCELLED"], 1: whole(1, 0)}


def test_terms_and_reasons_reach_only_the_seat_s_consumer(link):
    producer, even, odd = link(consumers=2)
    terms, ending = Terms(5, 7, True, {1: {"speaker": b"\0\xff"}}), Ending(5, Outcome.FAILED, "née", refused=True)
    producer.outlet.open([5], [2**63 - 1], [terms])
    producer.outlet.end(ending)
    producer.outlet.flush()
    (parcel,) = odd.receive()
    assert (parcel.keys, Terms(*parcel.terms[0]), Ending(*parcel.endings[0])) == ([2**63 - 1], terms, ending)
    assert even.receive() == []


def test_padding_is_skipped_in_every_lane(link):
    producer, even, odd = link(consumers=2)
    seats = np.array([4, 1, 2])
    producer.outlet.load(np.concatenate([rows(4, 2), rows(1, 1), rows(99, 2), rows(2, 1)]), seats)
    producer.outlet.announce(seats, np.array([2, 1, 1]), np.array([0, 1, 2, 5]))
    even.receive()
    odd.receive()
    assert (even.seen, odd.seen) == ({4: [0, 1], 2: [0]}, {1: [0]})


def test_a_block_is_not_copied_to_a_lane_that_has_none_of_its_seats(link):
    producer, even, odd = link(consumers=2)
    producer.start(2, 100)
    for _ in range(4):
        producer.send()
        even.receive()
    assert even.seen[2] == whole(2, 100)
    assert odd.receive() == [] and not any(odd.readers[0].read(entry, 8).any() for entry in range(4))


def test_an_end_in_one_lane_leaves_with_a_block_for_another(link):
    producer, _, odd = link(consumers=2)
    producer.outlet.load(rows(0, 1), np.array([0]))
    producer.outlet.complete([1])
    producer.outlet.announce(np.array([0]), np.array([1]), None)
    odd.receive()
    assert odd.seen == {1: ["done"]}


def test_replicas_are_joined_only_where_they_share_a_seat():
    assert used_lanes(2, 2) == {(0, 0), (1, 1)}
    assert used_lanes(2, 4) == {(0, 0), (1, 1), (0, 2), (1, 3)}
    assert len(used_lanes(2, 3)) == 6


def test_a_long_sequence_shares_the_ring_with_a_later_one(link):
    producer, consumer = link(depth=2, entry_rows=8)
    producer.start(0, 1000)
    producer.start(1, 3)
    producer.send()
    consumer.receive()
    assert consumer.seen[1] == whole(1, 3)


@pytest.mark.parametrize("window", [None, 2])
def test_joined_rows_are_cut_apart_only_where_they_do_not_fit(link, window):
    producer, consumer = link(window=window)
    joined = np.concatenate([rows(7, 3), rows(2, 1)])
    producer.spool.add_joined(np.array([7, 2]), np.array([3, 1]), joined)
    producer.send()
    (parcel,) = consumer.receive()
    assert parcel.seats.tolist() == ([2, 7] if window else [7, 2])
    assert consumer.seen == {7: [0, 1] if window else [0, 1, 2], 2: [0]}


def test_dropping_a_seat_keeps_the_rows_that_were_joined_to_its_own(link):
    producer, consumer = link()
    producer.spool.add_joined(np.array([7, 2]), np.array([3, 2]), np.concatenate([rows(7, 3), rows(2, 2)]))
    producer.spool.drop(7)
    producer.send()
    consumer.receive()
    assert consumer.seen == {2: [0, 1]}


@pytest.mark.parametrize("seed", range(25))
def test_any_schedule_delivers_every_query_in_order_and_within_its_window(link, seed):
    rng = random.Random(seed)
    count, seats = rng.randint(1, 3), rng.randint(1, 9)
    window = rng.choice([None, 4, 9, 32])
    ends = link(count, rng.randint(1, 4), seats, rng.randint(1, 9), rng.randint(1, 12), window, (window or 4) // 4)
    producers, consumers = ends[:count], ends[count:]
    lengths, running = deque(rng.choice([0, 1, 5, 40]) for _ in range(30)), {}
    for _ in range(20_000):
        seat = rng.randrange(seats)
        producer, consumer = producers[seat % len(producers)], consumers[seat % len(consumers)]
        match rng.choice(["start", "send", "receive", "consume"]):
            case "start" if lengths and seat not in running:
                running[seat] = lengths.popleft()
                producer.start(seat, running[seat])
            case "send":
                producer.send()
            case "receive":
                consumer.receive()
                assert not window or max(consumer.unconsumed.values(), default=0) <= window
            case "consume":
                consumer.consume(seat, min(consumer.unconsumed[seat], rng.randint(1, 20)))
                if "done" in consumer.seen[seat] and not consumer.unconsumed[seat]:
                    assert consumer.seen.pop(seat) == whole(seat, running.pop(seat))
        if not lengths and not running:
            return
    pytest.fail(f"the link stalled, with seats {list(running)} unfinished")
