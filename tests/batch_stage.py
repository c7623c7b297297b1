"""A `per: batch` stage's checks, scheduler and runner in this process, which is quick enough for many models."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from nn.taped_gpu import Tape

from stepline import Stage
from stepline.ipc.control import EngineConfig
from stepline.ipc.layout import Layout
from stepline.ipc.link import LinkConfig
from stepline.ipc.ring import RingShape
from stepline.workers.checks.probe import Prober
from stepline.workers.compile.fuse import Fuser
from stepline.workers.cuda import graphs
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.scheduler import Phase
from stepline.workers.engine.whole_inputs import WholeInputRunner, WholeInputScheduler
from stepline.workers.models.load import as_model
from stepline.workers.values import each, pack, tensors, unpack

REQUESTS = 512


class _Tape(Tape):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Only indexing with a mask waits for the GPU.
        if func is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1]):
            func = torch.ops.aten._unsafe_index.Tensor
        return super().__torch_dispatch__(func, types, args, kwargs)


def taped_cpu(monkeypatch):
    """A CPU that has graphs. As on a GPU, they replay operations and no Python, and cannot read a value."""

    def capture(work, stream, pool):
        with monkeypatch.context() as patch, _Tape() as tape:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            return tape, work()

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    device = Cpu()
    device.stream = object()
    return device


class BatchStage:
    """`device` is "cpu", "cuda" or a `taped_cpu`."""

    @torch.no_grad()
    def __init__(self, module, takes, device="cpu", **settings):
        self._device = Cpu() if device == "cpu" else Gpu() if device == "cuda" else device
        if isinstance(module, torch.nn.Module):
            module.eval()
        self.model = as_model(module, Stage("unused.py:model", per="batch", **settings).settings, self._device)
        with self._on_its_stream():
            fuser = Fuser(self._device.torch_device) if device == "cuda" else None
            self.probed = Prober(self.model).probe(Layout.parse(takes), fuser)
            link = LinkConfig((), (), REQUESTS, RingShape(4, 2**20, self.probed.spec.takes.row_bytes), None, 1, 0, 0)
            config = EngineConfig(0, settings.get("slots", 64), 1, link, link, (False,), checks_tokens=True)
            self._table = RequestTable(REQUESTS)
            self.runner = WholeInputRunner(self.model, self.probed, config, self._table)
        self._scheduler = WholeInputScheduler(self._table, self.runner, None)
        self.batches = []
        """The lengths in each batch that has run."""

    @torch.no_grad()
    def capture_ahead(self):
        with self._on_its_stream():
            return self.runner.capture_ahead()

    @torch.no_grad()
    def run(self, queries):
        """Each query's `[T, ...]` on the CPU, or the reason why it failed."""
        table, scheduler, spec = self._table, self._scheduler, self.probed.spec
        requests, lengths = np.arange(len(queries)), np.array([len(tensors(query)[0]) for query in queries])
        joined = each(lambda *parts: torch.cat(parts), *queries)
        rows, outputs = pack(joined, spec.takes, (int(lengths.sum()),)).numpy(), {}
        table.open(requests, [], [])
        table.received[requests], table.ended[requests] = lengths, True
        with self._on_its_stream():
            message = SimpleNamespace(requests=requests, counts=lengths, positions=None)
            self.runner.inputs.accept(message, rows, table.running[requests])
            while batch := scheduler.schedule(SimpleNamespace(room=np.full(REQUESTS, 2**40)), busy=False):
                output = self.runner.run(batch)
                scheduler.advance(batch)
                if batch.phase is Phase.SEND:
                    outputs |= zip(
                        batch.requests.tolist(), output.block.cpu().split(batch.counts.tolist()), strict=True
                    )
                    continue
                if isinstance(self._device, Gpu):
                    self._device.stream.synchronize()
                scheduler.update(batch.requests, output.counts, output.report[:, -1])
                self.batches.append(batch.counts.tolist())
        scheduler.release(requests)
        failed, table.failed = dict(table.failed), []
        table.close(requests)
        blocks = [outputs.get(i, torch.empty(0, spec.gives.row_bytes, dtype=torch.uint8)) for i in range(len(queries))]
        return [failed.get(i) or unpack(block, spec.gives, (len(block),)) for i, block in enumerate(blocks)]

    @contextmanager
    def _on_its_stream(self):
        if not isinstance(self._device, Gpu):
            yield
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(self._device.stream), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
