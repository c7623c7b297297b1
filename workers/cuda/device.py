"""Where a stage computes. The engine is the same on both kinds; only these calls and the ring memory differ."""

from contextlib import AbstractContextManager, nullcontext
from ctypes import c_size_t, c_uint64, c_void_p, memmove
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from stepline.ipc import driver
from stepline.ipc.cuda import CudaWriter, StagedWriter, UnfencedWriter
from stepline.ipc.host import HostWriter
from stepline.ipc.ring import CudaOffer, Writer
from stepline.workers import cgroups

# CUDA puts a copy of up to this size into the stream itself, and returns at once.
_INLINE_BYTES = 2**16


def _sendable(array: np.ndarray) -> Tensor:
    """`array`, ready for a non-blocking copy to a GPU, after which it may be changed.

    A larger copy from pageable memory may wait for the stream. torch reuses pinned memory only once its copy has run.
    """
    tensor = torch.from_numpy(array)
    return tensor if array.nbytes <= _INLINE_BYTES else tensor.pin_memory()


class Fence(Protocol):
    def query(self) -> bool:
        """Whether the work queued before the fence is done. Never waits."""


class _Passed:
    def query(self) -> bool:
        return True


class Cpu:
    """The host, where all work is done by the time its call returns."""

    torch_device = torch.device("cpu")
    stream: torch.cuda.Stream | None = None

    def activate(self) -> None:
        """Send the calls that follow to this stage's stream."""

    def factories(self) -> AbstractContextManager[Any]:
        """Inside, a model's `torch.zeros(n)` lands on this device."""
        return nullcontext()

    def upload(self, data: np.ndarray | Tensor) -> Tensor:
        """`data` on the device. It may share memory with `data`."""
        return torch.as_tensor(data)

    def copy(self, target: Tensor, data: np.ndarray | Tensor, offset: int = 0) -> None:
        """Copy to `offset` bytes into `target`, on this stage's stream. Tensors must be contiguous, and on the device.

        For a live step's few bytes, torch's slicing and copying would take several times as long.
        """
        source = np.ascontiguousarray(data)
        memmove(target.data_ptr() + offset, source.__array_interface__["data"][0], source.nbytes)

    def download(self, tensor: Tensor) -> np.ndarray:
        """An array that holds the values once the next fence has passed."""
        return tensor.numpy()

    def fence(self) -> Fence:
        return _Passed()

    def writer(self, offer: Any) -> Writer:
        return HostWriter(offer)

    def rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def free_bytes(self, sharers: int) -> int:
        """This stage's share of the memory that is left."""
        kilobytes = int(_line("/proc/meminfo", "MemAvailable").split()[1])
        return int(min(kilobytes * 1024, cgroups.memory_left())) // (2 * sharers)

    def held_bytes(self) -> int:
        return 1024 * sum(map(int, _line("/proc/self/status", "VmRSS").split()[1:2]))

    def under_mps(self) -> bool:
        return False

    def architecture(self) -> str:
        """What compiled code depends on. That for a GPU has a part for the host."""
        return _line("/proc/cpuinfo", "flags", "Features")

    def describe(self) -> str:
        """What sets this device's speed apart from another's."""
        name = _line("/proc/cpuinfo", "model name", "CPU part")
        return f"{name} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


class Gpu(Cpu):
    """A stream on the worker's GPU. That GPU becomes the current one, so a model's plain `cuda` means it too."""

    stream: torch.cuda.Stream
    _active: ClassVar["Gpu | None"] = None

    def __init__(self, index: int = 0) -> None:
        self._index, self.torch_device = index, torch.device("cuda", index)
        torch.cuda.set_device(index)
        self.stream = torch.cuda.Stream(self.torch_device)
        self._handle = c_void_p(self.stream.cuda_stream)

    def activate(self) -> None:
        if Gpu._active is not self:
            torch.cuda.set_stream(self.stream)
            Gpu._active = self

    def factories(self) -> AbstractContextManager[Any]:
        return self.torch_device

    def upload(self, data: np.ndarray | Tensor) -> Tensor:
        if isinstance(data, Tensor):
            return data
        return _sendable(data).to(self.torch_device, non_blocking=True)

    def copy(self, target: Tensor, data: np.ndarray | Tensor, offset: int = 0) -> None:
        place, size = c_uint64(target.data_ptr() + offset), c_size_t(data.nbytes)
        if not isinstance(data, np.ndarray):
            driver.call("cuMemcpyDtoDAsync_v2", place, c_uint64(data.data_ptr()), size, self._handle)
        elif size.value <= _INLINE_BYTES:
            driver.call("cuMemcpyHtoDAsync_v2", place, data.tobytes(), size, self._handle)
        else:
            part = target.view(-1).view(torch.uint8)[offset : offset + size.value]
            part.copy_(_sendable(data.ravel().view(np.uint8)), non_blocking=True)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.to("cpu", non_blocking=True).numpy()

    def fence(self) -> Fence:
        return self.stream.record_event()

    def writer(self, offer: Any) -> Writer:
        if not isinstance(offer, CudaOffer):
            return StagedWriter(offer)
        return CudaWriter(offer) if offer.read else UnfencedWriter(offer)

    def rng_state(self) -> Tensor:
        return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()])

    def free_bytes(self, sharers: int) -> int:
        return int(0.8 * torch.cuda.mem_get_info()[0]) // sharers

    def held_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._index)  # The heartbeat's thread has no current device of its own.

    def under_mps(self) -> bool:
        return driver.under_mps(self._index)

    def architecture(self) -> str:
        return super().architecture() + self.describe()

    def describe(self) -> str:
        card = torch.cuda.get_device_properties(self.torch_device)
        return f"{card.name}, {card.multi_processor_count} processors"


Device = Cpu
"""Either kind, in annotations. `Gpu` has all the same methods."""


def _line(file: str, *starts: str) -> str:
    with open(file) as lines:  # noqa: PTH123
        return next((line for line in lines if line.startswith(starts)), "")
