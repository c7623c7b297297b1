"""The calls of one Shared on one device: which may merge, which get graphs, and how a batch runs."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepline.errors import SetupError
from stepline.nn import gpu
from stepline.nn.shared.batcher import Batcher, Call, Closed
from stepline.nn.shared.graphs import BatchGraphs, split_result
from stepline.nn.shared.rows import SharedRowCheck
from stepline.nn.shared.signature import Arguments, Forward, refuse_training
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.torch_internals import is_any_autocast_enabled
from stepline.workers.values import dtype_name

_log = logging.getLogger(__name__)

MOST_GRAPHED = 8
WARMUP_CALLS = 16
"""The calls of a signature before it gets graphs. The first signature gets them at once."""
_MOST_SIGNATURES = 1024
_CALLS_ALONE = 3
"""A thread that made this many calls with no other thread's between them is taken to be alone."""
_NOT_READY = object()
"""The result of a call whose stream is still busy. It joins a later batch, and so holds up nobody else."""

_spare_streams: dict[torch.device, list[gpu.Streams]] = defaultdict(list)


class CallSignature:
    """What is known about the calls of one signature, and how a batch of them runs."""

    def __init__(self, forward: Forward, tensors: Sequence[Tensor]) -> None:
        self.forward = forward
        self.title = ", ".join(f"{dtype_name(x.dtype)}[{', '.join(['n', *map(str, x.shape[1:])])}]" for x in tensors)
        self.row_check: SharedRowCheck | None = None
        self.reset()

    def reset(self) -> None:
        """Start again, as when the model has changed."""
        self.calls = 0
        self.merges: bool | None = None
        """Whether its calls may share a batch, or None until the row check could tell."""
        self.wants_graphs = True
        self.graphs: BatchGraphs | None = None
        self.note = "one by one, until it comes again"

    def run(self, columns: Sequence[Any], counts: tuple[int, ...]) -> tuple[list[Any], gpu.Rebuild]:
        """For each leaf of the result, None or a tensor for each call. A column has one argument of every call."""
        check, is_merged = self.row_check, len(counts) > 1
        assert check is not None
        if check.refusal:
            raise SetupError(check.refusal)
        if is_merged:
            check.sample(columns, sum(counts))
        if (graphs := self.graphs) and sum(counts) <= graphs.most_rows:
            result = _copied(*graphs.run(columns, counts))
            if graphs.are_current():  # This is asked afterwards, while the GPU works.
                return result
            self.reset()
        refuse_training(self.forward.model)
        run = check.run_watched if is_merged else self.forward
        return _copied(*split_result(run([torch.cat(column) for column in columns]), counts))


class Dispatcher:
    """Runs each call by itself or in a batch. It checks and captures signatures as they become common."""

    def __init__(self, model: nn.Module, device: torch.device, max_batch: int) -> None:
        self._model, self._device, self._max_batch = model, device, max_batch
        self._streams = streams = _take_streams(device)
        if streams:
            weakref.finalize(self, _spare_streams[device].append, streams)  # Private streams are never destroyed.
        self._batcher = Batcher(partial(_run_batch, streams), max_batch)
        self._signatures: dict[Hashable, CallSignature] = {}
        self._by_lone_tensor: dict[Hashable, CallSignature] = {}
        self._last_thread = self._streak = self._warmup_calls = 0
        self._condition = threading.Condition()
        self._preparing = self._closed = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The callers share one GIL, so the Python that each runs bounds their rate. A lone tensor has a fast path.
        x, fast_key = args[0] if len(args) == 1 and not kwargs else None, None
        if type(x) is Tensor and not (x.requires_grad or x.is_nested or is_any_autocast_enabled()):
            fast_key = (x.shape, x.dtype, x.device, x.layout)
            if (signature := self._by_lone_tensor.get(fast_key)) and signature.graphs:
                signature.calls += 1
                return self._submit(signature, fast_key[0][0], args)

        arguments = Arguments(args, kwargs)
        tensors = arguments.tensors_on(self._device)
        signature = self._signature_of(arguments, tensors) if (rows := arguments.rows()) else None
        if not (signature and signature.merges and rows <= self._max_batch):
            refuse_training(self._model)
            return (signature.forward if signature else Forward(self._model, arguments, self._device))(tensors)
        if fast_key and signature.graphs and tensors[0] is x:
            graphed = {key: known for key, known in self._by_lone_tensor.items() if known.graphs}
            self._by_lone_tensor = graphed | {fast_key: signature}
        return self._submit(signature, rows, tensors)

    def explain(self) -> list[str]:
        return [f"{signature.title}: {signature.note}" for signature in list(self._signatures.values())]

    def close(self) -> None:
        self._batcher.close()
        with self._condition:
            self._closed = True
            self._condition.notify_all()

    def _submit(self, signature: CallSignature, rows: int, tensors: Sequence[Tensor]) -> Any:
        streams = self._streams
        call = Call(signature, rows, tensors, streams and streams.current())
        self._streak, self._last_thread = self._streak + 1 if call.thread == self._last_thread else 0, call.thread
        if self._streak >= _CALLS_ALONE:
            with streams or nullcontext():  # With nobody to wait for, queue the work on the caller's stream.
                return _run_calls([call])[0]
        if (result := self._batcher.submit(call)) is _NOT_READY and streams:
            return self._batcher.submit(Call(signature, rows, tensors, streams.synchronize(), synchronized=True))
        return result

    def _signature_of(self, arguments: Arguments, tensors: list[Tensor]) -> CallSignature:
        """Count the call, and check or capture its signature if that is due."""
        if not (signature := self._signatures.get(key := arguments.key(self._device))):
            with self._condition:
                if len(self._signatures) >= _MOST_SIGNATURES:
                    self._signatures = {key: known for key, known in self._signatures.items() if known.graphs}
                new = CallSignature(Forward(self._model, arguments, self._device), tensors)
                signature = self._signatures.setdefault(key, new)
        signature.calls += 1
        may_be_rare = self._warmup_calls and signature.calls == 1  # A shape that comes once is not worth a check.
        if (signature.merges is None or self._is_due_graphs(signature)) and not may_be_rare:
            self._prepare_in_turn(signature, tensors)
        return signature

    def _is_due_graphs(self, signature: CallSignature) -> bool:
        return bool(signature.merges) and signature.wants_graphs and signature.calls > self._warmup_calls

    def _prepare_in_turn(self, signature: CallSignature, tensors: list[Tensor]) -> None:
        with self._condition:  # A plain lock would not do, because closing has to wake those who wait for it.
            self._condition.wait_for(lambda: self._closed or not self._preparing)
            if self._closed:
                raise Closed
            self._preparing = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._prepare(signature, tensors)
        finally:
            with self._condition:
                self._preparing = False
                self._condition.notify_all()

    def _prepare(self, signature: CallSignature, tensors: list[Tensor]) -> None:
        refuse_training(self._model)
        if signature.merges is None:
            signature.row_check = signature.row_check or SharedRowCheck(signature.forward, tensors, self._max_batch)
            signature.merges = merges = signature.row_check.may_merge(tensors)
            signature.note = "merged, eager" if merges else "one by one, because its rows could not be tested apart"
        if self._is_due_graphs(signature):
            if self._streams:
                self._capture(signature, tensors, self._streams)
            signature.wants_graphs = False
        if signature.merges:
            self._warmup_calls = max(self._warmup_calls, WARMUP_CALLS)

    def _capture(self, signature: CallSignature, tensors: list[Tensor], streams: gpu.Streams) -> None:
        # No batch runs while the streams are held, so other callers wait in the queue and cannot disturb the capture.
        with streams:
            try:
                signature.graphs = BatchGraphs(signature.forward, tensors, streams, self._max_batch)
                signature.note = f"merged, on graphs of up to {signature.graphs.most_rows} rows"
            except (CaptureError, torch.OutOfMemoryError) as error:
                signature.note = f"merged, eager, because {error}".partition("\n")[0]
            _log.info("Shared, %s: %s", signature.title, signature.note)
            self._evict(signature, streams)

    def _evict(self, newest: CallSignature, streams: gpu.Streams) -> None:
        """Drop the graphs of the least used signatures, until the rest fit."""
        others = [known for known in list(self._signatures.values()) if known.graphs and known is not newest]
        ranked = [newest, *sorted(others, key=lambda known: known.calls, reverse=True)]
        kept = streams.how_many_fit([known.graphs.bytes if known.graphs else 0 for known in ranked], MOST_GRAPHED)
        for known in others:
            known.calls = known.calls // 2 + 1  # Past use counts for less and less.
        for known in ranked[kept:]:
            known.reset()
            self._warmup_calls *= 2  # Capture ever more rarely, so that it never costs more than it saves.


def _run_batch(streams: gpu.Streams | None, calls: list[Call]) -> list[Any]:
    """Each call's finished result, or `_NOT_READY`."""
    return streams.run(partial(_run_ready_calls, streams, calls)) if streams else _run_calls(calls)


def _run_ready_calls(streams: gpu.Streams, calls: list[Call]) -> list[Any]:
    busy = streams.busy([call.stream for call in calls if not call.synchronized])
    ready = [call for call in calls if call.synchronized or call.stream not in busy]
    results = dict(zip(ready, _run_calls(ready, streams), strict=True)) if ready else {}
    return [results.get(call, _NOT_READY) for call in calls]


def _run_calls(calls: list[Call], streams: gpu.Streams | None = None) -> list[Any]:
    """Each call's result, queued on the current stream. With `streams`, it is for use on the call's own stream."""
    if torch.is_inference_mode_enabled():  # The graphs keep the views that they make here for other callers.
        with torch.inference_mode(False), torch.no_grad():
            return _run_calls(calls, streams)
    columns = list(zip(*[call.inputs for call in calls], strict=True))
    shares, rebuild = calls[0].signature.run(columns, tuple([call.rows for call in calls]))
    if streams:
        for share in filter(None, shares):
            streams.record_streams(share, [call.stream for call in calls])
    return [rebuild(leaves) for leaves in zip(*[share or [None] * len(calls) for share in shares], strict=True)]


def _copied(pieces: list[Any], rebuild: gpu.Rebuild) -> tuple[list[Any], gpu.Rebuild]:
    # Views of one copy would be cheaper, but each would keep, and `torch.save` would write, the other callers' rows.
    return [piece and gpu.clones(piece) for piece in pieces], rebuild


def _take_streams(device: torch.device) -> gpu.Streams | None:
    try:
        return _spare_streams[device].pop()
    except IndexError:
        return gpu.streams_on(device)
