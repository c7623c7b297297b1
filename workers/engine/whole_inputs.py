"""The scheduler and the runner of a batch model. It is called on whole inputs, and its outputs leave as room allows."""

import numpy as np
import torch

from stepline.ipc.control import EngineConfig, ModelSpec
from stepline.ipc.link import Sender
from stepline.ipc.send_queue import SendQueue
from stepline.workers.engine.input_buffer import WholeBuffer
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.runner import Output
from stepline.workers.engine.scheduler import BAD_TOKEN, Batch, Phase, Scheduler
from stepline.workers.engine.step_loop import clamp_tokens
from stepline.workers.errors import ModelError
from stepline.workers.models.batch import BatchModel
from stepline.workers.values import pack, tensors, unpack


class WholeInputScheduler(Scheduler):
    """Sends what is waiting before it runs more, so that outputs do not pile up."""

    def __init__(self, table: RequestTable, inputs: WholeBuffer, outputs: SendQueue, chunk: int | None) -> None:
        """`chunk` limits the steps of one request in one hand-off."""
        super().__init__(table, inputs)
        self._outputs, self._chunk = outputs, chunk
        self._has_run = np.zeros_like(table.running)

    def schedule(self, sender: Sender, busy: bool) -> Batch | None:
        requests, counts = self._outputs.choose(sender.room)
        if len(requests):
            return Batch(Phase.SEND, requests, counts.clip(max=self._chunk) if self._chunk else counts)
        table = self._table
        requests = table.choose((table.running & table.ended & ~self._has_run).nonzero()[0], 1)
        return Batch(Phase.FORWARD, requests, table.received[requests]) if len(requests) else None

    def advance(self, batch: Batch) -> None:
        if batch.phase is Phase.FORWARD:
            self._inputs.consume(batch.requests, batch.counts)
            self._has_run[batch.requests] = True
            self.steps = self.slot_steps = self.steps + int(batch.counts.sum())

    def sweep(self) -> None:
        self._table.complete((self._table.running & self._has_run & (self._outputs.waiting == 0)).nonzero()[0])

    def release(self, requests: np.ndarray) -> None:
        self._outputs.drop(requests.tolist())
        self._has_run[requests] = False


class WholeInputRunner:
    def __init__(self, model: BatchModel, spec: ModelSpec, config: EngineConfig) -> None:
        self._model, self._spec = model, spec
        self._bounds = spec.bounds if config.checks_tokens else {}
        self.inputs = WholeBuffer(config.input_link, model.device)
        self.outputs = SendQueue(config.output_link)

    def run(self, batch: Batch) -> Output | None:
        if batch.phase is Phase.SEND:
            return Output(batch.counts, torch.cat(self.outputs.take(batch.requests, batch.counts)))
        model, request = self._model, batch.requests.item()
        rows = self.inputs.whole(request)
        xs = unpack(rows, self._spec.takes, (1, len(rows)))
        if self._bounds and clamp_tokens(xs, self._bounds)[1].any():
            raise ModelError(BAD_TOKEN)
        with model.scope():
            ys = model.forward(xs)
        output = pack(ys, self._spec.gives, (1, tensors(ys)[0].shape[1]))
        # A copy, since the model may answer in a buffer that its next call overwrites.
        self.outputs.add([request], [(output[-1:] if model.settings.keep == "last" else output).clone()])
        return None
