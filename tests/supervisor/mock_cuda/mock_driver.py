"""A stand-in for libcuda.so.1, which follows NVIDIA's driver API reference and its MPS and MIG guides.

$MOCK_CUDA is a folder. Its machine.json describes the GPUs and their faults (see `Machine` in conftest.py), and each
process appends what it does to events.jsonl. Device memory is a memfd, and every copy is complete when it returns.
"""

import ctypes
import json
import mmap
import os
import signal
import struct
import time
import uuid
from pathlib import Path

INVALID_VALUE, NO_DEVICE, INVALID_CONTEXT, NO_PEER_ACCESS, LAUNCH_FAILED, MPS_FAILED = 1, 100, 201, 217, 719, 805
MPS_ENABLED = 133
ERRORS = {
    NO_PEER_ACCESS: b"peer access is not supported between these two devices",
    LAUNCH_FAILED: b"unspecified launch failure",
    803: b"system has unsupported display driver / cuda driver combination",
}
HANDLE = struct.Struct("iiq40s")  # the owner's process, its file, the size, and the GPU


def select(gpus, variable):
    """CUDA_VISIBLE_DEVICES: numbers or the beginnings of UUIDs, up to the first that matches nothing."""
    if variable is None:
        return gpus
    chosen = []
    for entry in variable.split(","):
        matches = [gpu for i, gpu in enumerate(gpus) if entry == str(i) or (len(entry) > 4 and gpu.startswith(entry))]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def hang():
    """Inside the driver, Python's signal handlers do not run."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGRTMIN, signal.SIG_IGN)
    time.sleep(300)


class RuntimeThread:
    """Output arguments come from `ctypes.byref`, whose `_obj` is the value to fill."""

    def __init__(self):
        self.gpus, self.current, self.under_mps = None, 0, False
        self._memory, self._peer_copies = {}, 0

    def log(self, kind, **facts):
        with Path(os.environ["MOCK_CUDA"], "events.jsonl").open("a") as file:
            file.write(json.dumps({"kind": kind, **facts}) + "\n")

    def cuInit(self, flags):
        machine = self._machine = json.loads(Path(os.environ["MOCK_CUDA"], "machine.json").read_text())
        if machine["init"] == "hangs":
            hang()
        if machine["init"]:
            return machine["init"]
        gpus, pipes = machine["gpus"], Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent"))
        if (pipes / "control").exists():
            if not machine["mps_server_starts"]:
                return MPS_FAILED
            # A client sees only the daemon's GPUs, renumbered from 0.
            gpus, self.under_mps = select(gpus, (pipes / "control").read_text().strip() or None), True
            (pipes / f"client-{os.getpid()}").touch()
        self.gpus = select(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
        if machine["version"] < 12080 and (instances := [gpu for gpu in self.gpus if gpu.startswith("MIG-")]):
            self.gpus = instances[:1]  # Before R570, a process sees one MIG instance and nothing else.
        return 0 if self.gpus else NO_DEVICE

    def cuGetErrorString(self, status, text):
        text._obj.value = ERRORS.get(status)
        return 0 if status in ERRORS else INVALID_VALUE

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.gpus)

    def cuDeviceGetUuid_v2(self, result, device):
        result._obj[:] = uuid.UUID(self.gpus[device][4:]).bytes

    def cuDeviceGetName(self, name, size, device):
        name._obj.value = b"NVIDIA H100 PCIe" + b" MIG 1g.10gb" * self.gpus[device].startswith("MIG-")

    def cuDeviceGetAttribute(self, result, attribute, device):
        if attribute != MPS_ENABLED or self._machine["version"] < 12030:
            return INVALID_VALUE
        result._obj.value = self.under_mps
        return 0

    def cuDeviceCanAccessPeer(self, result, device, peer):
        result._obj.value = device != peer and self._machine["peer_access"]

    def cuMemAlloc_v2(self, address, size):
        file = os.memfd_create("device")
        os.ftruncate(file, size.value)
        address._obj.value = self._map(file, size.value, self.gpus[self.current])

    def cuMemFree_v2(self, address):
        del self._memory[address.value]

    def cuIpcGetMemHandle(self, handle, address):
        _, file, size, gpu = self._memory[address.value]
        ctypes.memmove(handle, HANDLE.pack(os.getpid(), file, size, gpu.encode()), HANDLE.size)

    def cuIpcOpenMemHandle_v2(self, address, handle, flags):
        owner, file, size, gpu = HANDLE.unpack_from(bytes(handle))
        if owner == os.getpid():
            return INVALID_CONTEXT
        if (gpu := gpu.decode()) != self.gpus[self.current]:
            is_reachable = self._machine["peer_access"] and gpu in self.gpus and gpu.startswith("GPU-")
            if not (flags and is_reachable):
                return NO_PEER_ACCESS
        address._obj.value = self._map(os.open(f"/proc/{owner}/fd/{file}", os.O_RDWR), size, gpu)
        return 0

    def cuIpcCloseMemHandle(self, address):
        del self._memory[address.value]

    def cuMemcpyAsync(self, target, source, size, stream):
        here = self.gpus[self.current]
        there = next((gpu for at, (_, _, n, gpu) in self._memory.items() if at <= target.value < at + n), "host")
        self.log("copy", source=here, target=there)
        fault = None
        if there not in (here, "host"):
            self._peer_copies += 1
            fault = self._machine["peer_fault"] if self._peer_copies > self._machine["good_peer_copies"] else None
        if fault == "hangs":
            hang()
        if fault == "raises":
            return LAUNCH_FAILED
        ctypes.memmove(target.value, source.value, size.value // 2 if fault == "corrupts" else size.value)
        return 0

    def cuMemcpyHtoDAsync_v2(self, target, data, size, stream):
        ctypes.memmove(target.value, data, size.value)

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        ctypes.memmove(target.value, source.value, size.value)

    def _map(self, file, size, gpu):
        memory = mmap.mmap(file, size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._memory[address] = memory, file, size, gpu
        return address
