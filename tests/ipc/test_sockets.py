import shutil
import time
from contextlib import ExitStack, closing

import pytest

from stepline.ipc.sockets import Sockets
from stepline.supervisor import private_folder


@pytest.fixture
def sockets():
    folder = private_folder.make()
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(closing(Sockets(folder, name)))
    shutil.rmtree(folder)


def received(receiver, count):
    messages, deadline = [], time.monotonic() + 30
    while len(messages) < count and time.monotonic() < deadline:
        messages += receiver.receive(1)
    return messages


def test_messages_of_any_size_keep_their_order_though_nobody_reads_yet(sockets):
    sender, receiver = sockets("a"), sockets("b")
    sizes = [*[3] * 2000, 2**16 - 40, 2**16, 5, 2**23, 0, *[50_000] * 20, 7]
    messages = [[number, bytes([number % 256]) * size] for number, size in enumerate(sizes)]
    for _ in range(2):
        for message in messages:
            sender.send("b", message)
        assert received(receiver, len(messages)) == messages


def test_messages_wait_for_a_peer_that_has_yet_to_start(sockets):
    senders = [sockets(name) for name in "ab"]
    for number in range(6):
        senders[number % 2].send("late", number)
    assert sorted(received(sockets("late"), 6), key=lambda number: number % 2) == [0, 2, 4, 1, 3, 5]


def test_a_peer_that_is_gone_or_never_reads_holds_up_neither_sending_nor_closing(sockets):
    sender, gone, _, reader = map(sockets, ["sender", "gone", "deaf", "reader"])
    sender.send("gone", 1)
    gone.close()
    for name in ("gone", "deaf", "absent", "reader"):
        sender.send(name, 2)
        sender.send(name, bytes(2**20) if name != "reader" else 3)
    sender.close()
    assert received(reader, 2) == [2, 3]
    assert not reader.receive(0) and not reader.wait(0)  # The closed connection is forgotten, and wakes nobody.
