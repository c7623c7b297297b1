"""The scheduler and the runner of a batch model.

Queries whose input is complete run in padded batches of like length; under `per: query`, in batches of one. Once the
device is past a batch and the lengths of its outputs are known, those wait in a queue, and leave as room allows.
"""

from collections import deque
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import EngineConfig
from stepline.ipc.fan_out import Outlet
from stepline.ipc.send_queue import SendQueue
from stepline.workers.checks.probe import ProbedBatches
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.watch import CheckTimer, OutcomeWatch
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.engine.batch_shapes import BatchGraphs, BatchShapes, Shape
from stepline.workers.engine.input_buffer import WholeBuffer
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.runner import Output
from stepline.workers.engine.scheduler import BAD_TOKEN, Batch, Phase, Scheduler
from stepline.workers.engine.step_loop import clamp_tokens
from stepline.workers.errors import ModelError
from stepline.workers.models.batch import BatchModel, is_real, mix
from stepline.workers.models.kinds import Call
from stepline.workers.values import assemble, pack, tensors, unpack

# One batch runs while the next waits behind it. Queries that come meanwhile gather, and make fuller batches.
_QUEUED_BATCHES = 2
# It stands in the place of an output's length.
_HAS_BAD_TOKEN = -(2**62)
# On a CPU padding costs as much as real steps do, and a smaller batch costs little.
_CPU_PADDING = 1 / 64


class WholeInputRunner:
    """Owns a batch model's input buffer, graphs and waiting outputs, and runs batches over them."""

    def __init__(self, model: BatchModel, probed: ProbedBatches, config: EngineConfig, table: RequestTable) -> None:
        self._model, self._spec, self._check, self._table = model, probed.spec, probed.check, table
        self._device, self._bounds = model.device, probed.spec.bounds if config.checks_tokens else {}
        self.inputs = WholeBuffer(config.input_link, model.device)
        self.outputs = SendQueue(config.output_link)
        self.launched: deque[tuple[np.ndarray, Tensor]] = deque()
        """The requests and the padded outputs of the batches that the device may not have finished."""
        self._timer, self.shapes = CheckTimer(), BatchShapes()
        self._graphs: BatchGraphs | None = None
        self._comparer, self._watch = probed.comparer, OutcomeWatch()
        self._is_watched = model.is_watched and not (probed.check and probed.check.structure.is_row_wise)
        if check := probed.check:
            steps = probed.spec.batch_steps
            padding = check.pads * int(steps * (1 if model.device.stream else _CPU_PADDING))
            fills_slots = model.settings.slots != "auto"
            self.shapes = BatchShapes(config.slots, steps, fills_slots, padding, check.shortest, check.longest)
            check.in_a_wide_batch(min(config.slots, steps // (4 * check.longest)))

    def run(self, batch: Batch) -> Output | None:
        requests, lengths = batch.requests, batch.counts
        if batch.phase is Phase.SEND:
            return Output(lengths, torch.cat(self.outputs.take(requests, lengths)))
        rows, n = self.inputs.joined(requests), len(requests)
        # A query that was in a batch that raised runs just as in the plain loop.
        shape = None if self._table.solo[requests[0]] else self.shapes.for_graph(lengths)
        # Padding to a graph's shape needs checking as much as a second query does.
        if self._check and self._timer.is_due(n + bool(shape)):
            with self._timer.timed():
                self._check.while_running(self._as_call(rows, lengths, shape.steps if shape else lengths.item(0)))
        block, counts = self.execute(rows, lengths, shape)
        self.shapes.longest = max(self.shapes.longest, lengths.item(0))
        # A copy, since the next batch overwrites a graph's output, and perhaps a buffer in which the model answers.
        self.launched.append((requests, block[:n].clone()))
        output = Output(np.zeros(n, np.int64), None, report=self._device.download(counts[:n, None]))
        if self._is_watched:
            self._check_if_new(rows, lengths)
        return output

    def execute(self, rows: Tensor, lengths: np.ndarray, shape: Shape | None) -> tuple[Tensor, Tensor]:
        """Replay the graph of this shape, or run the queries eagerly. `rows` holds their steps end to end."""
        if shape and self._graphs:
            # The fused kernels are compiled for each size of batch, which pays only for full ones.
            forward = partial(self._forward, fused=2 * shape.queries * shape.steps > self.shapes.full_steps)
            if result := self._graphs.replay(forward, *self._pad(rows, lengths, shape)):
                return result
        if self._check is None:
            return self._forward(rows[None], None)
        padded = self._pad(rows, lengths, Shape(len(lengths), lengths.item(0)))
        return self._forward(*padded, is_watched=self._is_watched)

    def queue_outputs(self, requests: np.ndarray, lengths: np.ndarray) -> None:
        """The device is past the oldest batch. `requests` are those of it that are still wanted."""
        launched, block = self.launched.popleft()
        rows, width = dict(zip(launched.tolist(), block.unbind(), strict=True)), block.shape[1]
        keeps_last, good, pieces = self._model.settings.keep == "last", [], []
        for request, length in zip(requests.tolist(), lengths.tolist(), strict=True):
            if length == _HAS_BAD_TOKEN:
                self._table.fail(request, BAD_TOKEN)
            elif not 0 <= length <= width:
                self._table.fail(request, f"it gave the length {length} for an output of {width} steps")
            elif length:
                good.append(request)
                pieces.append(rows[request][length - 1 if keeps_last else 0 : length])
        self.outputs.add(good, pieces)

    def capture_ahead(self) -> bool:
        """Turn graphs on if a full batch's graph gives the eager results. Returns whether graphs apply at all."""
        check, shapes, stream = self._check, self.shapes, self._device.stream
        if not (check and check.pads and stream and check.longest <= shapes.full_steps):
            return False
        if reason := check.structure.against_graphs:
            raise CaptureError(reason)
        n = min(shapes.slots, shapes.full_steps // check.longest)
        lengths = np.sort(np.resize(check.mixed_lengths(), n))[::-1].copy()
        sample = check.sample([int(lengths.sum())])
        rows, shape = pack(sample.x, self._spec.takes, (1, int(lengths.sum()))), Shape(n, check.longest)
        self._graphs = graphs = BatchGraphs(self._model.module, stream)
        self.execute(rows, lengths, shape)
        if shape in graphs.failures:
            raise CaptureError(graphs.failures[shape])
        # Other values show up anything that the capture took for a constant. A near tie may differ in a few queries.
        found, expected = (self._unpacked(*self.execute(rows.flip(0), lengths, each)) for each in (shape, None))
        if row_distances(found, expected).median() > tolerance(coarsest(self._model.dtype, *(y.dtype for y in found))):
            raise CaptureError("its graph gives other results than the model itself")
        shapes.has_graphs = True
        return True

    def _pad(self, rows: Tensor, lengths: np.ndarray, shape: Shape) -> tuple[Tensor, Tensor]:
        """The queries padded with zeros, and their lengths. Copies of the last one fill the batch."""
        places = np.stack([lengths.cumsum() - lengths, lengths])
        starts, counts = self._device.upload(places.take(np.arange(shape.queries), axis=1, mode="clip"))
        steps = torch.arange(shape.steps, device=rows.device)
        index = torch.where(steps < counts[:, None], starts[:, None] + steps, len(rows))
        with_zeros = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
        return with_zeros.index_select(0, index.flatten()).view(*shape, rows.shape[1]), counts

    def _forward(
        self, padded: Tensor, lengths: Tensor | None, fused: bool = False, is_watched: bool = False
    ) -> tuple[Tensor, Tensor]:
        """All the device's work on a batch, which is what a graph holds."""
        model, spec, bad = self._model, self._spec, None
        xs = unpack(padded.flatten(0, 1), spec.takes, padded.shape[:2])
        if self._bounds:
            parts, bad = clamp_tokens(xs, self._bounds)
            xs = assemble(spec.takes, parts)
        with model.scope(fused), self._watch(len(padded), tensors(xs)) if is_watched else nullcontext():
            result = model.forward(xs, lengths)
        if model.takes_batches and spec.gives_one != (result.lengths is None):
            raise ModelError("it should return lengths from every call, or from none")
        n, width = shape = result.shape
        counts = torch.full((n,), width, device=padded.device) if result.lengths is None else result.lengths
        block = pack(result.ys, spec.gives, shape).view(n, width, spec.gives.row_bytes)
        return block, counts if bad is None else counts.masked_fill(bad.any(1), _HAS_BAD_TOKEN)

    def _check_if_new(self, rows: Tensor, lengths: np.ndarray) -> None:
        """Check the batch that has just run, if it had a new outcome or has changed the model's Python state."""
        has_changed, is_new = self._comparer.history.has_changed(), self._watch.found_new()
        if has_changed:
            self._watch.forget()
        if has_changed or is_new:
            self._comparer.check_history(call := self._as_call(rows, lengths, lengths.item(0)))
            if len(lengths) > 1:
                self._comparer.check_all_rows(call)

    def _as_call(self, rows: Tensor, lengths: np.ndarray, steps: int) -> Call:
        shape = Shape(len(lengths), steps)
        xs = unpack(self._pad(rows, lengths, shape)[0].flatten(0, 1), self._spec.takes, shape)
        return Call(assemble(self._spec.takes, clamp_tokens(xs, self._bounds)[0]), {}, lengths=lengths.tolist())

    def _unpacked(self, block: Tensor, counts: Tensor) -> list[Tensor]:
        ys = unpack(block.flatten(0, 1), self._spec.gives, block.shape[:2])
        return [*tensors(mix(is_real(counts, block.shape[1]), ys)), counts.clone()]


class WholeInputScheduler(Scheduler):
    """Works in rounds: it takes all the requests that are ready, sorts them by length, and runs them all.

    So batches have little padding, and no request waits for ever for others of its length. Outputs that are waiting
    leave before more batches run, so that they do not pile up.
    """

    def __init__(self, table: RequestTable, runner: WholeInputRunner, chunk: int | None) -> None:
        """`chunk` limits the steps of one request in one hand-off."""
        super().__init__(table, runner.inputs)
        self._runner, self._outputs, self._chunk = runner, runner.outputs, chunk
        self._round = np.zeros(0, np.int64)
        self._in_round, self._is_launched, self._has_output = np.zeros((3, len(table.running)), bool)

    def schedule(self, sender: Outlet, busy: bool) -> Batch | None:
        requests, counts = self._outputs.choose(sender.room)
        if len(requests):
            return Batch(Phase.SEND, requests, counts.clip(max=self._chunk) if self._chunk else counts)
        if len(self._runner.launched) >= _QUEUED_BATCHES:
            return None
        if not len(requests := self._round[self._in_round[self._round]]) and not len(requests := self._new_round()):
            return None
        lengths = self._table.received[requests]
        count = self._runner.shapes.count(lengths) if len(requests) > 1 else 1
        self._round = requests[count:]
        return Batch(Phase.FORWARD, requests[:count], lengths[:count])

    def advance(self, batch: Batch) -> None:
        if batch.phase is Phase.FORWARD:
            self._inputs.consume(batch.requests, batch.counts)
            self._is_launched[batch.requests] = True
            self.steps += int(batch.counts.sum())
            self.slot_steps += len(batch.counts) * batch.counts.item(0)

    def update(self, requests: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        """A batch model reports the length of each output in the place of a status."""
        self._runner.queue_outputs(requests, statuses)
        self._has_output[requests] = True

    def sweep(self) -> None:
        self._table.complete((self._table.running & self._has_output & (self._outputs.waiting == 0)).nonzero()[0])

    def release(self, requests: np.ndarray) -> None:
        self._outputs.drop(requests.tolist())
        self._in_round[requests] = self._is_launched[requests] = self._has_output[requests] = False

    def _new_round(self) -> np.ndarray:
        """With batches of one there is nothing to sort for, so the requests run in the order they came."""
        table = self._table
        ready = (table.running & table.ended & ~self._is_launched).nonzero()[0]
        requests = table.choose(ready, len(ready) if self._runner.shapes.slots > 1 else 1)
        self._in_round[requests] = True
        return requests[(-table.received[requests]).argsort(kind="stable")]
