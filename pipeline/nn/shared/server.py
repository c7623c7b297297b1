"""The calls of one Shared on one device. Each runs by itself, or joins a batch."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepline.nn import gpu
from stepline.nn.shared.batcher import Batcher
from stepline.nn.shared.call import Call
from stepline.nn.shared.catalogue import Catalogue
from stepline.nn.shared.kind import Arguments, Kind, refuse_training
from stepline.nn.shared.runner import LATE, run_batch, run_calls

_LONELY = 3
"""A thread that made this many calls with no other thread's between them is taken to be alone."""

_spare_streams: dict[torch.device, list[gpu.Streams]] = defaultdict(list)


class Server:
    def __init__(self, model: nn.Module, device: torch.device, max_batch: int) -> None:
        self._model, self._device, self._max_batch = model, device, max_batch
        self._streams = streams = _take_streams(device)
        if streams:
            weakref.finalize(self, _spare_streams[device].append, streams)  # Private streams are never destroyed.
        self._batcher = Batcher(partial(run_batch, streams), max_batch)
        self.catalogue = Catalogue(model, device, streams, max_batch)
        self._usual: dict[Hashable, Kind] = {}
        self._caller = self._streak = 0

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
        kind = self.catalogue.kind_of(arguments, tensors)
        if not kind.merges or rows > self._max_batch:
            return self._alone(kind, tensors)
        if looks and kind.ladder and tensors[0] is x:
            self._usual = {known: its for known, its in self._usual.items() if its.ladder} | {looks: kind}
        return self._join(kind, rows, tensors)

    def close(self) -> None:
        self._batcher.close()
        self.catalogue.close()

    def _join(self, kind: Kind, rows: int, tensors: Sequence[Tensor]) -> Any:
        streams = self._streams
        call = Call(kind, rows, tensors, streams and streams.current())
        self._streak, self._caller = self._streak + 1 if call.thread == self._caller else 0, call.thread
        if self._streak >= _LONELY:
            with streams or nullcontext():  # With no company to wait for, queue the work on the caller's stream.
                return run_calls([call])[0]
        if (result := self._batcher.submit(call)) is LATE and streams:
            return self._batcher.submit(Call(kind, rows, tensors, streams.wait(), waited=True))
        return result

    def _alone(self, kind: Kind, tensors: list[Tensor]) -> Any:
        refuse_training(self._model)
        return kind(tensors)


def _take_streams(device: torch.device) -> gpu.Streams | None:
    try:
        return _spare_streams[device].pop()
    except IndexError:
        return gpu.streams_on(device)
