"""A ring in the reader's GPU memory, shared through CUDA IPC. Every call acts on the current stream.

Each entry has two events. The writer waits for `read`, copies, records `written`, and only then announces the
entry. The reader waits for `written`, copies out, records `read`, and only then returns the entry. So an event is
always recorded before the other side asks for it, and neither host ever waits for a GPU.

The unfenced pair has no events: each side hands an entry over only once its own copies are done. That suits a reader
that must outlive its writer, as a wait for a dead process's event can block a stream for ever.

The memory comes from the driver, not from torch's allocator, which cannot share it under every
PYTORCH_CUDA_ALLOC_CONF and keeps reference counts in files that outlive a killed process.
"""

import os
from ctypes import c_size_t, c_uint64, c_void_p
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from stepline.ipc import driver
from stepline.ipc.host import HostOffer, HostWriter
from stepline.ipc.ring import CudaOffer, RingShape

_ENABLE_PEER_ACCESS = 1
# A process cannot open its own handles, as `placement: streams` would have it do.
_OWN_EVENTS: dict[bytes, torch.cuda.Event] = {}


def _export_events(count: int) -> tuple[list[torch.cuda.Event], list[bytes]]:
    events = [torch.cuda.Event(interprocess=True) for _ in range(count)]
    for event in events:
        event.record()
    handles = [bytes(event.ipc_handle()) for event in events]
    _OWN_EVENTS.update(zip(handles, events, strict=True))
    return events, handles


def _import_events(handles: list[bytes]) -> list[torch.cuda.Event]:
    device = torch.device("cuda", torch.cuda.current_device())
    return [_OWN_EVENTS.get(handle) or torch.cuda.Event.from_ipc_handle(device, handle) for handle in handles]


def _copy(address: int, block: Tensor, stream: torch.cuda.Stream) -> None:
    source, size = c_uint64(block.data_ptr()), c_size_t(block.nbytes)
    driver.call("cuMemcpyAsync", c_uint64(address), source, size, c_void_p(stream.cuda_stream))


class UnfencedReader:
    """Owns the memory, until `close` or the end of its process."""

    def __init__(self, shape: RingShape) -> None:
        self._shape = shape
        torch.cuda.current_stream().query()  # Gives this thread the device's context.
        self._address = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(shape.total_bytes))
        interface = {
            "shape": (shape.total_bytes,),
            "typestr": "|u1",
            "data": (self._address.value, False),
            "version": 2,
        }
        self._block = shape.blocks(torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface)))

    def offer(self) -> CudaOffer:
        handle = driver.fetch(driver.MemoryHandle, "cuIpcGetMemHandle", self._address)
        return CudaOffer(self._shape, os.getpid(), self._address.value, bytes(handle), [])

    def accept(self, answer: Any) -> bool:
        pattern = torch.from_numpy(self._shape.pattern())
        return torch.equal(self.read(0, len(pattern)).cpu(), pattern)

    def read(self, entry: int, size: int) -> Tensor:
        return self._block(entry, size)

    def release(self, entry: int) -> None:
        pass

    def close(self) -> None:
        """Call once the writer has closed or died."""
        torch.cuda.synchronize()
        driver.call("cuMemFree_v2", self._address)


class CudaReader(UnfencedReader):
    def __init__(self, shape: RingShape) -> None:
        super().__init__(shape)
        self._stream = torch.cuda.current_stream()
        self._read, self._read_handles = _export_events(shape.depth)
        self._written: list[torch.cuda.Event] = []

    def offer(self) -> CudaOffer:
        return replace(super().offer(), read=self._read_handles)

    def accept(self, answer: list[bytes]) -> bool:
        self._written = _import_events(answer)
        return super().accept(answer)

    def read(self, entry: int, size: int) -> Tensor:
        self._stream.wait_event(self._written[entry])
        return super().read(entry, size)

    def release(self, entry: int) -> None:
        self._read[entry].record(self._stream)


class UnfencedWriter:
    """Copies into the ring: within one GPU, or as a peer copy between two."""

    fenced = False

    def __init__(self, offer: CudaOffer) -> None:
        self._shape = offer.shape
        self._stream = torch.cuda.current_stream()
        self._mapped = offer.pid != os.getpid()
        self._address = offer.address
        if self._mapped:
            handle = driver.MemoryHandle.from_buffer_copy(offer.handle)
            self._address = driver.fetch(c_uint64, "cuIpcOpenMemHandle_v2", handle, _ENABLE_PEER_ACCESS).value

    def answer(self) -> Any:
        # Peer copies can corrupt in silence on boards that advertise them, so the reader checks this one.
        self.write(0, torch.from_numpy(self._shape.pattern()).cuda())
        self._stream.synchronize()

    def write(self, entry: int, block: Tensor) -> None:
        _copy(self._address + entry * self._shape.entry_bytes, block, self._stream)

    def publish(self, entry: int) -> None:
        pass

    def close(self) -> None:
        self._stream.synchronize()
        if self._mapped:
            driver.call("cuIpcCloseMemHandle", c_uint64(self._address))


class CudaWriter(UnfencedWriter):
    fenced = True

    def __init__(self, offer: CudaOffer) -> None:
        super().__init__(offer)
        self._read = _import_events(offer.read)
        self._written, self._written_handles = _export_events(offer.shape.depth)

    def answer(self) -> list[bytes]:
        super().answer()
        return self._written_handles

    def write(self, entry: int, block: Tensor) -> None:
        self._stream.wait_event(self._read[entry])
        super().write(entry, block)
        self._written[entry].record(self._stream)


class StagedWriter(HostWriter):
    """Takes rows from a GPU to a ring in shared memory, through pinned memory."""

    def __init__(self, offer: HostOffer) -> None:
        super().__init__(offer)
        self._stream = torch.cuda.current_stream()
        pinned = torch.empty(offer.shape.total_bytes, dtype=torch.uint8, pin_memory=True)
        self._pinned, self._address = offer.shape.blocks(pinned.numpy()), pinned.data_ptr()
        self._entry_bytes, self._sizes = offer.shape.entry_bytes, dict[int, int]()

    def write(self, entry: int, block: Tensor) -> None:
        _copy(self._address + entry * self._entry_bytes, block, self._stream)
        self._sizes[entry] = block.shape[0]

    def publish(self, entry: int) -> None:
        super().write(entry, self._pinned(entry, self._sizes.pop(entry)))
