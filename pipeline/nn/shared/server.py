"""The calls of one Shared on one device: what each kind needs before it may join a batch, and then joining."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepline.nn import gpu
from stepline.nn.shared.batcher import Batcher, Call, Closed
from stepline.nn.shared.kind import Arguments, Kind, refuse_training
from stepline.nn.shared.ladder import Ladder
from stepline.nn.shared.probe import may_merge
from stepline.nn.shared.runner import run_rows, start_batch
from stepline.workers.graphs import CaptureError

_log = logging.getLogger(__name__)

MOST_LADDERS = 8
PATIENCE = 16
"""Calls of a kind before it gets graphs. The first kind gets them at once."""
_MOST_KINDS = 1024
_LONELY = 3
"""A thread that made this many calls with no other thread's between them is taken to be alone."""

_spare_streams: dict[torch.device, list[gpu.Streams]] = defaultdict(list)


class Server:
    def __init__(self, model: nn.Module, device: torch.device, max_batch: int) -> None:
        self._model, self._device, self._max_batch = model, device, max_batch
        self._streams = streams = _take_streams(device)
        self._batcher = Batcher(partial(start_batch, streams), streams.finish if streams else lambda: None, max_batch)
        if streams:
            weakref.finalize(self, _spare_streams[device].append, streams)  # Private streams are never destroyed.
        self._kinds: dict[Hashable, Kind] = {}
        self._usual: dict[Hashable, Kind] = {}
        self._caller = self._streak = self._patience = 0
        self._preparing = False
        self._turn = threading.Condition()
        self._closed = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The callers share one GIL, so the Python that each runs bounds their rate. The usual call takes a short cut.
        x, looks = args[0] if len(args) == 1 and not kwargs else None, None
        if type(x) is Tensor and not (x.requires_grad or x.is_nested or torch._C._is_any_autocast_enabled()):
            looks = (x.shape, x.dtype, x.device, x.layout)
            if (kind := self._usual.get(looks)) and kind.ladder:
                kind.calls += 1
                return self._join(kind, looks[0][0], args)

        arguments = Arguments(args, kwargs)
        tensors = arguments.tensors_on(self._device)
        if not (rows := arguments.rows()):
            return self._alone(Kind(self._model, arguments, self._device), tensors)
        kind = self._kinds.get(key := arguments.key(self._device)) or self._new_kind(key, arguments)
        kind.calls += 1
        if kind.merges is None or (kind.merges and kind.wants_graphs and kind.calls > self._patience):
            self._prepare(kind, tensors)
        if not kind.merges or rows > self._max_batch:
            return self._alone(kind, tensors)
        if looks and kind.ladder and tensors[0] is x:
            self._usual[looks] = kind
        return self._join(kind, rows, tensors)

    def _join(self, kind: Kind, rows: int, tensors: Sequence[Tensor]) -> Any:
        if self._streams is None:
            return self._batcher.submit(Call(kind, rows, tensors))
        caller = threading.get_ident()
        self._streak, self._caller = self._streak + 1 if caller == self._caller else 0, caller
        if self._streak < _LONELY or not kind.ladder:
            # Waiting for the input here, a slow producer holds up nobody else's batch.
            return self._batcher.submit(Call(kind, rows, tensors, self._streams.wait()))
        with self._streams:  # With no company to wait for, queue the work on the caller's stream and return.
            shares, rebuild = run_rows(kind, [(x,) for x in tensors], (rows,))
        return rebuild([share and share[0] for share in shares])

    def close(self) -> None:
        self._batcher.close()
        with self._turn:
            self._closed = True
            self._turn.notify_all()

    def explain(self) -> list[str]:
        return [f"{kind.title}: {kind.note}" for kind in list(self._kinds.values())]

    def _alone(self, kind: Kind, tensors: list[Tensor]) -> Any:
        refuse_training(self._model)
        return kind(tensors)

    def _new_kind(self, key: Hashable, arguments: Arguments) -> Kind:
        with self._turn:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds = {key: kind for key, kind in self._kinds.items() if kind.ladder}
                self._usual = {}
            return self._kinds.setdefault(key, Kind(self._model, arguments, self._device))

    def _prepare(self, kind: Kind, tensors: list[Tensor]) -> None:
        if self._patience and kind.calls == 1:
            return  # A shape that never comes again is not worth a probe.
        with self._turn:  # Not a plain lock, because closing has to wake those who wait for it.
            self._turn.wait_for(lambda: self._closed or not self._preparing)
            if self._closed:
                raise Closed
            self._preparing = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._learn(kind, tensors)
        finally:
            with self._turn:
                self._preparing = False
                self._turn.notify_all()

    def _learn(self, kind: Kind, tensors: list[Tensor]) -> None:
        refuse_training(self._model)
        if kind.merges is None:
            kind.merges = may_merge(kind, tensors)
            kind.note = "merged, eager" if kind.merges else "one by one, because its rows could not be tested apart"
        if not kind.merges:
            return
        if kind.wants_graphs and kind.calls > self._patience:
            if self._streams:
                self._capture(kind, tensors, self._streams)
            kind.wants_graphs = False
        self._patience = max(self._patience, PATIENCE)

    def _capture(self, kind: Kind, tensors: list[Tensor], streams: gpu.Streams) -> None:
        # With batches paused the other callers gather in the queue, where they cannot disturb the capture.
        with self._batcher.paused(), streams:
            try:
                kind.ladder = Ladder(kind, tensors, streams, self._max_batch)
                kind.note = f"merged, on graphs of up to {kind.ladder.most_rows} rows"
            except (CaptureError, torch.OutOfMemoryError) as error:
                kind.note = f"merged, eager, because {error}".partition("\n")[0]
            _log.info("Shared, %s: %s", kind.title, kind.note)
            self._make_room(kind, streams.budget)

    def _make_room(self, newest: Kind, budget: int) -> None:
        others = [kind for kind in list(self._kinds.values()) if kind.ladder and kind is not newest]
        others.sort(key=lambda kind: kind.calls, reverse=True)
        room = budget - (newest.ladder.bytes if newest.ladder else 0)
        for place, kind in enumerate(others, 2):
            room -= kind.ladder.bytes
            kind.calls = kind.calls // 2 + 1  # Past use counts for less and less.
            if place > MOST_LADDERS or room < 0:
                kind.forget()
                self._patience *= 2  # Capture ever more rarely, so that it never costs more than it saves.


def _take_streams(device: torch.device) -> gpu.Streams | None:
    try:
        return _spare_streams[device].pop()
    except IndexError:
        return gpu.streams_on(device)
