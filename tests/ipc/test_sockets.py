import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from stepline.ipc.settings import Pickled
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


def test_large_arrays_arrive_whole_and_writable_among_small_ones(sockets):
    sender, receiver = sockets("a"), sockets("b")
    wide = np.arange(2**18, dtype=np.float32).reshape(512, -1)
    arrays = [wide, wide[:2], wide.T, wide[::2], wide.view(np.uint8)[1:]]
    for _ in range(2):
        sender.send("b", [*arrays, Pickled("model", wide.tobytes())])
    for *found, pickled in received(receiver, 2):
        assert all(np.array_equal(a, b) and a.flags.writeable for a, b in zip(found, arrays, strict=True))
        assert bytes(pickled.data) == wide.tobytes()


def test_a_message_that_is_sent_as_a_module_loads_does_not_split_a_large_one():
    script = """
import pathlib, sys, tempfile, numpy
from stepline.ipc.sockets import Sockets
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    sender, receiver, found = Sockets(pathlib.Path(folder), "a"), Sockets(pathlib.Path(folder), "b"), []
    sender.connect("b")
    sys.addaudithook(lambda event, _: event == "import" and sender.send("b", "a file was read"))
    sender.send("b", numpy.arange(2**16))
    while not found or isinstance(found[-1], str):
        found += receiver.receive(1)
    print(found[0], found[-1].sum())
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert output.stdout == f"a file was read {sum(range(2**16))}\n", output.stderr
