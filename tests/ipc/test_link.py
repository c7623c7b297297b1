"""The link by itself: real sockets and shared memory, and no models. A row is a request's index and a step's."""

import random
import tempfile
import time
from collections import defaultdict, deque
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from stepline.ipc.host import HostReader, HostWriter
from stepline.ipc.link import Address, LinkConfig, Receiver, Sender, used_channels
from stepline.ipc.messages import EndMarker, Outcome, RequestParams
from stepline.ipc.ring import NoRing, RingShape
from stepline.ipc.send_queue import SendQueue
from stepline.ipc.sockets import Sockets

ROW_BYTES = 8


def rows(request, stop, start=0):
    return np.array([(request, step) for step in range(start, stop)], np.int32).reshape(-1, 2).view(np.uint8)


class CountingMailbox(Sockets):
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
    def __init__(self, plan, replica, sockets, offers):
        writers = [NoRing() if offer is None else HostWriter(offer) for offer in offers]
        self.sockets, self.sender, self.queue = sockets, Sender(plan, replica, sockets, writers), SendQueue(plan)
        self.unfinished = []

    def start(self, request, length):
        self.sender.open([request], [1000 + request], [])
        self.queue.add([request], [rows(request, length)])
        self.unfinished.append(request)

    def send(self):
        """Send all that the credits allow, and end the queries that have nothing left."""
        for credit in self.sockets.everything():
            self.sender.credit(credit)
        while self.sender.has_entry and len((chosen := self.queue.choose(self.sender.room))[0]):
            requests, counts, pieces = *chosen, self.queue.take(*chosen)
            self.sender.spend(requests, counts)
            self.sender.load(np.concatenate(pieces), requests)
            self.sender.announce(requests, counts, None)
        self.sender.complete([request for request in self.unfinished if not self.queue.waiting[request]])
        self.unfinished = [request for request in self.unfinished if self.queue.waiting[request]]
        self.sender.flush()


class Consumer:
    def __init__(self, plan, replica, sockets):
        channels = range(len(plan.producers))
        self.readers = [HostReader(plan.ring) if plan.joins(channel, replica) else NoRing() for channel in channels]
        self.sockets, self.receiver = sockets, Receiver(plan, replica, sockets, self.readers)
        self.seen = defaultdict(list)
        """By request: its steps' numbers and its markers, in the order of their arrival."""
        self.unconsumed = defaultdict(int)

    def receive(self):
        messages = self.sockets.everything()
        for message in messages:
            for request, key in zip(message.opened, message.keys, strict=True):
                self.seen[request].append(f"open {key}")
            if message.size:
                self._copy_out(message)
            for request in message.done:
                self.seen[request].append("done")
            for request, outcome, *_ in message.endings:
                self.seen[request].append(Outcome(outcome).name)
        self.receiver.flush()
        return messages

    def consume(self, request, count):
        self.unconsumed[request] -= count
        self.receiver.consumed(np.array([request]), np.array([count]))
        self.receiver.flush()

    def _copy_out(self, message):
        reader, entry = self.receiver.claim(message)
        block = reader.read(entry, message.size).view(np.int32)
        real = block if message.positions is None else block[message.positions]
        assert real[:, 0].tolist() == message.requests.repeat(message.counts).tolist()
        for request, step in real.tolist():
            self.seen[request].append(step)
            self.unconsumed[request] += 1
        self.receiver.release(message)


@pytest.fixture
def link():
    """Makes the producers and the consumers of a new link."""
    with ExitStack() as stack:

        def make(producers=1, consumers=1, requests=12, depth=4, entry_rows=8, window=None, least_credit=1):
            folder, in_transit = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))), defaultdict(int)
            ends = [
                tuple(Address(f"{side}{i}", f"{side}{i}") for i in range(count))
                for side, count in (("producer", producers), ("consumer", consumers))
            ]
            plan = LinkConfig(*ends, requests, RingShape(depth, entry_rows, ROW_BYTES), window, least_credit, 2, 2)
            senders, receivers = (
                [
                    stack.enter_context(closing(CountingMailbox(folder, address.process, in_transit)))
                    for address in addresses
                ]
                for addresses in ends
            )
            downstream = [Consumer(plan, i, sockets) for i, sockets in enumerate(receivers)]
            offers = [consumer.receiver.offers() for consumer in downstream]
            return *(Producer(plan, i, box, [made[i] for made in offers]) for i, box in enumerate(senders)), *downstream

        yield make


def whole(request, length):
    return [f"open {1000 + request}", *range(length), "done"]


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
    for request in range(6):
        producer.start(request, 1)
        producer.send()
        consumer.receive()
        returned.append([credit.entries for credit in producer.sockets.everything()])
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
    assert producer.sender.room[0] == 0
    consumer.consume(0, 1)
    producer.send()
    assert producer.sender.room[0] == 4


def test_a_consumer_is_fed_once_a_full_batch_waits_for_it(link):
    producer, consumer = link(window=6)
    fed = []
    for request, length in enumerate([2, 1, 2]):  # A batch is two requests of two steps.
        producer.start(request, length)
        producer.send()
        fed.append(producer.sender.consumer_is_fed)
    consumer.receive()
    consumer.consume(0, 2)
    producer.send()
    assert [*fed, producer.sender.consumer_is_fed] == [False, False, True, False]


def test_markers_need_no_credit_and_do_not_overtake_rows(link):
    producer, consumer = link(depth=4, entry_rows=1)
    producer.start(0, 9)
    producer.send()
    assert not producer.sender.has_entry
    producer.sender.end(EndMarker(0, Outcome.CANCELLED))
    producer.start(1, 0)
    producer.send()
    consumer.receive()
    assert consumer.seen == {0: [*whole(0, 4)[:-1], "CANCELLED"], 1: whole(1, 0)}


def test_params_and_reasons_reach_only_the_request_s_consumer(link):
    producer, even, odd = link(consumers=2)
    params, ending = (
        RequestParams(5, 7, True, {1: {"speaker": b"\0\xff"}}),
        EndMarker(5, Outcome.FAILED, "née", refused=True),
    )
    producer.sender.open([5], [2**63 - 1], [params])
    producer.sender.end(ending)
    producer.sender.flush()
    (message,) = odd.receive()
    assert (message.keys, message.params, message.endings) == ([2**63 - 1], [params], [ending])
    assert even.receive() == []


def test_padding_is_skipped_in_every_lane(link):
    producer, even, odd = link(consumers=2)
    requests = np.array([4, 1, 2])
    producer.sender.load(np.concatenate([rows(4, 2), rows(1, 1), rows(99, 2), rows(2, 1)]), requests)
    producer.sender.announce(requests, np.array([2, 1, 1]), np.array([0, 1, 2, 5]))
    even.receive()
    odd.receive()
    assert (even.seen, odd.seen) == ({4: [0, 1], 2: [0]}, {1: [0]})


def test_a_block_is_not_copied_to_a_lane_that_has_none_of_its_requests(link):
    producer, even, odd = link(consumers=2)
    producer.start(2, 100)
    for _ in range(4):
        producer.send()
        even.receive()
    assert even.seen[2] == whole(2, 100)
    assert odd.receive() == [] and not any(odd.readers[0].read(entry, 8).any() for entry in range(4))


def test_an_end_in_one_lane_leaves_with_a_block_for_another(link):
    producer, _, odd = link(consumers=2)
    producer.sender.load(rows(0, 1), np.array([0]))
    producer.sender.complete([1])
    producer.sender.announce(np.array([0]), np.array([1]), None)
    odd.receive()
    assert odd.seen == {1: ["done"]}


def test_replicas_are_joined_only_where_they_share_a_request():
    assert used_channels(2, 2) == {(0, 0), (1, 1)}
    assert used_channels(2, 4) == {(0, 0), (1, 1), (0, 2), (1, 3)}
    assert len(used_channels(2, 3)) == 6


def test_a_long_sequence_shares_the_ring_with_a_later_one(link):
    producer, consumer = link(depth=2, entry_rows=8)
    producer.start(0, 1000)
    producer.start(1, 3)
    producer.send()
    consumer.receive()
    assert consumer.seen[1] == whole(1, 3)


def test_a_paused_request_sends_nothing_and_holds_up_no_other(link):
    producer, consumer = link(window=None)
    consumer.receiver.pause(7, True)
    producer.queue.add([7, 2], [rows(7, 3), rows(2, 2)])
    producer.send()
    consumer.receive()
    assert consumer.seen == {2: [0, 1]}
    consumer.receiver.pause(7, False)
    producer.send()
    consumer.receive()
    assert consumer.seen == {2: [0, 1], 7: [0, 1, 2]}


@pytest.mark.parametrize("seed", range(25))
def test_any_schedule_delivers_every_query_in_order_and_within_its_window(link, seed):
    rng = random.Random(seed)
    count, requests = rng.randint(1, 3), rng.randint(1, 9)
    window = rng.choice([None, 4, 9, 32])
    ends = link(count, rng.randint(1, 4), requests, rng.randint(1, 9), rng.randint(1, 12), window, (window or 4) // 4)
    producers, consumers = ends[:count], ends[count:]
    lengths, running = deque(rng.choice([0, 1, 5, 40]) for _ in range(30)), {}
    for _ in range(20_000):
        request = rng.randrange(requests)
        producer, consumer = producers[request % len(producers)], consumers[request % len(consumers)]
        match rng.choice(["start", "send", "receive", "consume"]):
            case "start" if lengths and request not in running:
                running[request] = lengths.popleft()
                producer.start(request, running[request])
            case "send":
                producer.send()
            case "receive":
                consumer.receive()
                assert not window or max(consumer.unconsumed.values(), default=0) <= window
            case "consume":
                consumer.consume(request, min(consumer.unconsumed[request], rng.randint(1, 20)))
                if "done" in consumer.seen[request] and not consumer.unconsumed[request]:
                    assert consumer.seen.pop(request) == whole(request, running.pop(request))
        if not lengths and not running:
            return
    pytest.fail(f"the link stalled, with requests {list(running)} unfinished")
