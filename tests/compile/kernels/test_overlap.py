"""When a cell may start early, against a driver that answers as CUDA's documents say. test_fuse.py uses a real one."""

from ctypes import POINTER, c_void_p, cast
from types import SimpleNamespace

import pytest
import torch

from stepline.ipc import driver
from stepline.workers.compile.kernels.overlap import Overlap


class Stream:
    """A stream that is being captured, and has one kernel in its graph."""

    def __init__(self):
        self.status, self.capture, self.nodes, self.error = 1, 7, [0x1000], False

    def call(self, name, stream, status, capture, graph, nodes, count):
        assert name == "cuStreamGetCaptureInfo_v2"
        if self.error:
            raise driver.DriverError("lossy query")
        self.array = (c_void_p * len(self.nodes))(*self.nodes)
        status._obj.value, capture._obj.value, count._obj.value = self.status, self.capture, len(self.nodes)
        cast(nodes, POINTER(POINTER(c_void_p)))[0] = self.array


@pytest.fixture
def stream(monkeypatch):
    stream = Stream()
    monkeypatch.setattr(driver, "call", stream.call)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=1))
    return stream


def after_a_launch(output):
    overlap = Overlap(torch.device("cuda"))
    overlap.note_launch((output,))
    return overlap


def test_only_memory_that_the_last_kernel_does_not_write_is_settled(stream):
    rows = torch.zeros(6, 4)
    overlap = after_a_launch(rows[2:4])
    assert overlap.is_settled((rows[:2], rows[4:]))
    assert not overlap.is_settled((rows[:2], rows[3:5]))
    assert not overlap.is_settled((torch.from_numpy(rows.numpy()[1:3]),))


@pytest.mark.parametrize(
    "change",
    [{"nodes": [0x2000]}, {"nodes": [0x1000, 0x2000]}, {"nodes": []}, {"capture": 8}, {"status": 0}, {"error": True}],
    ids=["another kernel", "a joined stream", "no kernel", "another capture", "no capture", "a driver error"],
)
def test_nothing_is_settled_unless_our_kernel_is_the_only_dependency(stream, change):
    output, state = torch.zeros(2, 4)
    overlap = after_a_launch(output)
    vars(stream).update(change)
    assert not overlap.is_settled((state,))


def test_nothing_is_settled_outside_a_capture(stream):
    output, state = torch.zeros(2, 4)
    stream.status = 0
    assert not after_a_launch(output).is_settled((state,))
