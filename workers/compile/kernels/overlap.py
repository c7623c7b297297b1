"""Decides when a cell may read its state before the previous kernel has ended.

Each of our kernels lets the next one start only once its own predecessors have ended. So when a kernel depends on one
of ours and on nothing else, all that it reads is final, except that kernel's outputs. In a stack of cells that is only
x, and the state's part of the product overlaps the layer below.

While a graph is captured, the driver lists what the next kernel will depend on, whoever launched that work. Outside a
capture nothing does, so the cell waits, which is always right.
"""

from ctypes import POINTER, byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

from stepline.ipc import driver

_CAPTURE_ACTIVE = 1


class Overlap:
    """Remembers our last kernel in a graph that is being captured, and the memory that it writes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._node: tuple[int, int] | None = None
        self._written: list[range] = []

    def note_launch(self, outputs: tuple[Tensor, ...]) -> None:
        """Record the kernel that was just launched on the current stream. Its outputs are contiguous."""
        self._node, self._written = self._only_dependency(), [_addresses(output) for output in outputs]

    def is_settled(self, state: tuple[Tensor, ...]) -> bool:
        """Whether this contiguous state will be final when a kernel that is launched now starts."""
        if self._node is None or self._node != self._only_dependency():
            return False
        reads = map(_addresses, state)
        return all(read.stop <= write.start or write.stop <= read.start for read in reads for write in self._written)

    def _only_dependency(self) -> tuple[int, int] | None:
        """The capture's id and the graph node that the stream's next kernel will follow, if there is exactly one."""
        stream = c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        status, capture, nodes, count = c_int(), c_uint64(), POINTER(c_void_p)(), c_size_t()
        try:
            results = byref(status), byref(capture), None, byref(nodes), byref(count)
            driver.call("cuStreamGetCaptureInfo_v2", stream, *results)
        except driver.DriverError:  # It refuses to list a dependency of a special type, which is none of ours.
            return None
        return (capture.value, nodes[0]) if status.value == _CAPTURE_ACTIVE and count.value == 1 else None


def _addresses(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
