"""One model for many threads."""

import threading
from itertools import chain
from typing import Any, Self

import torch
from torch import nn

from stepline.nn.shared.batcher import Closed
from stepline.nn.shared.dispatcher import Dispatcher
from stepline.nn.shared.signature import Arguments, refuse_training


class Shared:
    """Lets many threads call one model, and merges the calls that meet into one batch.

    Call it as you would the model, with tensors whose first dimension is the batch. It is for inference: the model
    must be in `eval()` mode and treat each row independently. Results are the caller's own, on the model's device.

    A lone caller runs the model itself. Among several, a background thread does, which ends after five seconds without
    a call. A batch waits only for threads that came straight back the time before, and for at most twice the last
    batch's duration. Many such threads are split in halves, so that the GPU runs one while the other runs its Python.
    A call whose input is still being computed joins a later batch. If a call fails, the rest run again without it.

    Convolutions run channels-last inside the graph where that is faster. A result differs from the model's on that
    input alone as the model's own does in a batch, which depends on `torch.backends.cudnn.allow_tf32`. An eager model
    that reduces a batch to one number, as `mask.all()` does, is watched in every merged batch, which slows it.
    """

    def __init__(self, model: nn.Module, max_batch: int = 64) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Shared takes an nn.Module; got {type(model).__name__}")
        if type(max_batch) is not int or max_batch < 1:
            raise ValueError(f"max_batch must be a whole number of rows, at least 1; got {max_batch!r}")
        self.model, self._max_batch = model, max_batch
        refuse_training(model)
        self._weight = next(chain(model.parameters(), model.buffers()), None)
        self._dispatchers: dict[torch.device, Dispatcher] = {}
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls that wait, and later ones, raise RuntimeError. A batch that is running finishes."""
        with self._lock:
            self._closed = True
            dispatchers, self._dispatchers = self._dispatchers, {}
        for dispatcher in dispatchers.values():
            dispatcher.close()

    def explain(self) -> list[str]:
        """A line for each signature of call: how it runs, and why."""
        return [line for dispatcher in list(self._dispatchers.values()) for line in dispatcher.explain()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = (Arguments(args, kwargs).tensors[0] if self._weight is None else self._weight).device
        return (self._dispatchers.get(device) or self._open(device)).call(args, kwargs)

    def _open(self, device: torch.device) -> Dispatcher:
        with self._lock:
            if self._closed:
                raise Closed
            if device not in self._dispatchers:
                self._dispatchers[device] = Dispatcher(self.model, device, self._max_batch)
            return self._dispatchers[device]
