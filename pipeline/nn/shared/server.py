"""The calls of one Shared on one device: what each kind needs before it may join a batch, and then joining."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepline.nn import gpu
from stepline.nn.shared.batcher import Batcher, Call, Closed
from stepline.nn.shared.kind import Arguments, Kind, refuse_training
from stepline.nn.shared.ladder import Ladder
from stepline.nn.shared.probe import may_merge
from stepline.nn.shared.runner import run_batch
from stepline.workers.graphs import CaptureError

_log = logging.getLogger(__name__)

LANES = 2
"""Batches on a GPU at once. While one runs, the other's callers take their results and come back."""
MOST_LADDERS = 8
PATIENCE = 16
"""Calls of a kind before it gets graphs. The first kind gets them at once."""
_MOST_KINDS = 1024

_spare_lanes: dict[torch.device, list[gpu.Streams]] = defaultdict(list)


class Server:
    def __init__(self, model: nn.Module, device: torch.device, max_batch: int) -> None:
        self._model, self._device, self._max_batch = model, device, max_batch
        self._lanes = [lane for _ in range(LANES) if (lane := _take_lane(device))]
        self._batcher = Batcher(partial(run_batch, self._lanes), len(self._lanes) or 1, max_batch)
        weakref.finalize(self, _spare_lanes[device].extend, self._lanes)  # Private streams are never destroyed.
        self._kinds: dict[Hashable, Kind] = {}
        self._patience = 0
        self._preparing = False
        self._turn = threading.Condition()
        self._closed = False

    def call(self, arguments: Arguments) -> Any:
        tensors = [x.detach() if x.requires_grad else x for x in arguments.tensors]
        tensors = [x if x.device == self._device else x.to(self._device) for x in tensors]
        if not (rows := arguments.rows()):
            return self._alone(Kind(self._model, arguments, self._device), tensors)
        kind = self._kinds.get(key := arguments.key(self._device)) or self._new_kind(key, arguments)
        kind.calls += 1
        if kind.merges is None or (kind.merges and kind.wants_graphs and kind.calls > self._patience):
            self._prepare(kind, tensors)
        if not kind.merges or rows > self._max_batch:
            return self._alone(kind, tensors)

        if self._lanes:
            self._lanes[0].wait()  # In the caller's own time, so that a slow producer holds up nobody's batch.
        leaves, nest = self._batcher.submit(Call(kind, rows, tensors))
        if self._lanes:
            self._lanes[0].adopt([leaf for leaf in leaves if leaf is not None])
        return leaves[0] if nest.is_leaf() else nest.unflatten(leaves)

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
            if self._lanes:
                self._capture(kind, tensors)
            kind.wants_graphs = False
        self._patience = max(self._patience, PATIENCE)

    def _capture(self, kind: Kind, tensors: list[Tensor]) -> None:
        # With batches paused the other callers gather in the queue, where they cannot disturb the capture.
        with self._batcher.paused(), self._lanes[0]:
            try:
                kind.ladder = Ladder(kind, tensors, self._lanes, self._max_batch)
                kind.note = f"merged, on graphs of up to {kind.ladder.sizes[-1]} rows"
            except (CaptureError, torch.OutOfMemoryError) as error:
                kind.note = f"merged, eager, because {error}".partition("\n")[0]
            _log.info("Shared, %s: %s", kind.title, kind.note)
            self._make_room(kind)

    def _make_room(self, newest: Kind) -> None:
        others = [kind for kind in list(self._kinds.values()) if kind.ladder and kind is not newest]
        others.sort(key=lambda kind: kind.calls, reverse=True)
        room = self._lanes[0].budget - (newest.ladder.bytes if newest.ladder else 0)
        for place, kind in enumerate(others, 2):
            room -= kind.ladder.bytes
            kind.calls = kind.calls // 2 + 1  # Past use counts for less and less.
            if place > MOST_LADDERS or room < 0:
                kind.forget()
                self._patience *= 2  # Capture ever more rarely, so that it never costs more than it saves.


def _take_lane(device: torch.device) -> gpu.Streams | None:
    try:
        return _spare_lanes[device].pop()
    except IndexError:
        return gpu.streams_on(device)
