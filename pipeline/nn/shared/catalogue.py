"""The kinds of call seen so far: which may merge, which get graphs, and which give theirs up for others."""

import logging
import threading
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from stepline.nn import gpu
from stepline.nn.shared.batcher import Closed
from stepline.nn.shared.kind import Arguments, Kind, refuse_training
from stepline.nn.shared.ladder import Ladder
from stepline.nn.shared.probe import may_merge
from stepline.workers.cuda.graphs import CaptureError

_log = logging.getLogger(__name__)

MOST_LADDERS = 8
PATIENCE = 16
"""Calls of a kind before it gets graphs. The first kind gets them at once."""
_MOST_KINDS = 1024


class Catalogue:
    def __init__(self, model: nn.Module, device: torch.device, streams: gpu.Streams | None, max_batch: int) -> None:
        self._model, self._device, self._streams, self._max_batch = model, device, streams, max_batch
        self._kinds: dict[Hashable, Kind] = {}
        self._patience = 0
        self._turn = threading.Condition()
        self._preparing = self._closed = False

    def kind_of(self, arguments: Arguments, tensors: list[Tensor]) -> Kind:
        """Counts the call, and probes or captures its kind if that is due."""
        kind = self._kinds.get(key := arguments.key(self._device)) or self._add(key, arguments)
        kind.calls += 1
        if kind.merges is None or (kind.merges and kind.wants_graphs and kind.calls > self._patience):
            self._prepare(kind, tensors)
        return kind

    def close(self) -> None:
        with self._turn:
            self._closed = True
            self._turn.notify_all()

    def explain(self) -> list[str]:
        return [f"{kind.title}: {kind.note}" for kind in list(self._kinds.values())]

    def _add(self, key: Hashable, arguments: Arguments) -> Kind:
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
            if self._streams:
                self._capture(kind, tensors, self._streams)
            kind.wants_graphs = False
        self._patience = max(self._patience, PATIENCE)

    def _capture(self, kind: Kind, tensors: list[Tensor], streams: gpu.Streams) -> None:
        # No batch runs in this turn, so the other callers gather in the queue, where they cannot disturb the capture.
        with streams:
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
