"""A fake GPU, so that the CPU runs all the code above `stepline.nn.gpu`.

A tape is as unforgiving as a CUDA graph: it repeats the recorded operations on the recorded memory, and no Python.
"""

import threading
from contextlib import contextmanager, nullcontext

import torch

from stepline.nn import gpu
from stepline.nn.capture_check import address
from stepline.workers.cuda.graphs import CaptureError, GraphCache
from stepline.workers.torch_internals import DispatchMode, tree_leaves, tree_map_only, written_tensors

_local = threading.local()


class Tape(DispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            raise CaptureError("it waits for the GPU")
        self.overwritten += [(pin(x), x.clone()) for x in written_tensors(func, args, kwargs)]
        result = func(*args, **kwargs)
        self.steps.append((func, *tree_map_only(torch.Tensor, pin, (args, kwargs, result))))
        return result

    def replay(self):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.steps:
                for target, value in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(target, torch.Tensor) and address(target) != address(value):
                        target.copy_(value)


def pin(tensor):
    """The tensor's memory, without its identity, history or version."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class TapedStreams(gpu.Streams):
    def __init__(self, device):
        self.device, self.budget, self._lock = device, 2**30, threading.RLock()

    def __enter__(self):
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()

    def on(self, number):
        return nullcontext()

    forked = on

    def capture(self, work, *, pure):
        with _capturing(), torch.random.fork_rng([]), Tape() as tape:
            result = work()
        with torch.inference_mode():
            for tensor, value in reversed(tape.overwritten):
                tensor.copy_(value)
        return tape, result

    def graph_cache(self):
        return GraphCache(None, lambda work, stream, pool: self.capture(work, pure=True))

    def is_capturing(self):
        return getattr(_local, "capturing", False)

    def generator(self):
        return torch.default_generator

    def pin_workspaces(self, *_):
        pass

    current = wait_for = synchronize = record_streams = empty_cache = pin_workspaces

    def busy(self, streams):
        return []

    def run(self, work):
        with self:
            return work()


@contextmanager
def _capturing():
    _local.capturing = True
    try:
        yield
    finally:
        _local.capturing = False
