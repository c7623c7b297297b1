"""The part of torch.cuda that a worker uses, on top of the mock driver. Tensors stay on the CPU.

The real `Gpu` and the real rings of ipc/cuda.py run on it. CUDA graphs and fused kernels do not.
"""

import ctypes
import os
import uuid
from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from stepline.workers.cuda.device import Gpu
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.engine.runner import StepRunner
from stepline.workers.engine.whole_inputs import WholeInputRunner


class Event:
    def __init__(self, interprocess=False):
        self._handle = os.getpid().to_bytes(4) + uuid.uuid4().bytes

    @classmethod
    def from_ipc_handle(cls, device, handle):
        if handle[:4] == os.getpid().to_bytes(4):
            raise RuntimeError("CUDA error: a process cannot open its own event")
        return cls()

    def ipc_handle(self):
        return self._handle

    def record(self, stream=None):
        pass

    def query(self):
        return True


class Stream:
    cuda_stream = 0

    def __init__(self, device=None):
        self.device = device

    def record_event(self):
        return Event()

    def query(self):
        return True

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


def install(driver):
    def set_device(index):
        if driver.gpus is None and (status := driver.cuInit(0)):
            raise RuntimeError(f"CUDA error {status} at initialization")
        if index >= len(driver.gpus):
            raise RuntimeError("CUDA error: invalid device ordinal")
        driver.current = index

    def card_of(name):
        """For models in tests: the GPU on which `torch.zeros(1, device=name)` would land."""
        index = torch.device(name).index
        return driver.gpus[driver.current if index is None else index]

    def start_gpu(self, *args, start=Gpu.__init__):
        start(self, *args)
        driver.log("load", gpu=card_of(self.torch_device), under_mps=driver.under_mps)
        self.torch_device = torch.device("cpu")

    def as_tensor(data, *args, convert=torch.as_tensor, **options):
        if interface := getattr(data, "__cuda_array_interface__", None):
            memory = (ctypes.c_ubyte * interface["shape"][0]).from_address(interface["data"][0])
            return torch.frombuffer(memory, dtype=torch.uint8)
        return convert(data, *args, **options)

    def refuse_capture(self):
        raise CaptureError("the driver is a mock")

    empty = torch.empty
    torch.as_tensor, torch.empty = as_tensor, lambda *args, pin_memory=False, **options: empty(*args, **options)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        card_of=card_of,
        set_device=set_device,
        set_stream=lambda stream: set_device(stream.device.index),
        current_device=lambda: driver.current,
        current_stream=Stream,
        get_rng_state=lambda: torch.zeros(16, dtype=torch.uint8),
        mem_get_info=lambda: (2**33, 2**33),
        memory_reserved=lambda device: 0,
    )
    Gpu.__init__ = start_gpu
    StepRunner.capture_ahead = WholeInputRunner.capture_ahead = refuse_capture


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*args, **kwargs)


def in_the_caller(driver):
    """For a process that uses a GPU itself, as a training loop does. Inside the returned mode, it may name GPUs."""
    install(driver)
    driver.cuInit(0)
    vars(torch.cuda).update(
        device_count=lambda: len(driver.gpus),
        device=lambda device: nullcontext(torch.cuda.set_device(device.index)),
        synchronize=lambda: None,
    )
    Stream.wait_stream = torch.Tensor.record_stream = lambda self, stream: None
    return _OnTheCpu()
