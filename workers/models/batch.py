"""The kind of model that takes whole inputs: padded batches under `per: batch`, and one query under `per: query`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.models.kinds import Model
from stepline.workers.values import Value, each, tensors, where_rows

BATCH_RESULTS = "return [n, ...], which is one value for each query, or (ys, lengths) with ys as [n, T, ...]"


class BatchResult(NamedTuple):
    ys: Value
    """`[n, any length, ...]`. One value for each query is a sequence of one."""
    lengths: Tensor | None
    """`int64[n]`, or None where no step of `ys` is padding."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(tensors(self.ys)[0].shape[:2])


class BatchModel(Model):
    """A module or function of whole inputs."""

    is_watched = True
    """Its code is the user's, in which a rare value may set off a fault."""

    def __init__(self, module: Any, settings: StageSettings, device: Device) -> None:
        super().__init__(module, settings, device)
        self.takes_batches = settings.per == "batch"
        self.runs_as_written = getattr(module, "runs_as_written", False) is True
        """It puts its own tensors on the right device, and may change its attributes. `Feed`'s encoder says so."""
        if self.runs_as_written:
            self._factories, self.is_watched = nullcontext, False

    def forward(self, xs: Value, lengths: Tensor | None) -> BatchResult:
        """`xs` is `[n, T, ...]`. Under `per: query`, n is 1 and there are no `lengths`."""
        xs = self.precision.convert_input(xs)
        if lengths is None:
            if not _starts_with(ys := self.module(xs), 1, dimensions=2):
                raise ModelError("a per: query stage should return [1, T, ...]: a tensor, or a dict of them")
            return BatchResult(ys, None)

        n = len(lengths)
        with without_cudnn_attention():
            result = self.module(xs, lengths)
        match result:
            case (ys, Tensor() as counts) if _starts_with(ys, n, dimensions=2):
                if counts.shape != (n,) or counts.is_floating_point():
                    found = f"{counts.dtype}{list(counts.shape)}"
                    raise ModelError(f"the lengths that it returns should be int64[n]; for n = {n} they are {found}")
                return BatchResult(ys, counts.to(self.device.torch_device, torch.int64, copy=True))
            case ys if _starts_with(ys, n, dimensions=1):
                return BatchResult(each(lambda y: y[:, None], ys), None)
        raise ModelError(f"a per: batch stage should {BATCH_RESULTS}. For n = {n} it gave {_describe(result)}")


def is_real(lengths: Tensor, width: int) -> Tensor:
    """`bool[n, width]`, false for padding."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def mix(chosen: Tensor, first: Value, second: Value | None = None) -> Value:
    """The steps of `first` where `chosen`, `bool[n, T]`, is true. Elsewhere those of `second`, or zeros."""
    second = each(torch.zeros_like, first) if second is None else second
    return each(partial(where_rows, chosen), first, second)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN's attention, which torch prefers on recent GPUs, takes a tenth of a second or more for each new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _starts_with(value: Any, n: int, dimensions: int) -> bool:
    """Whether this is a tensor, or a dict of them, of `n` rows and at least so many dimensions."""
    parts = list(value.values()) if isinstance(value, dict) else [value]
    return bool(parts) and all(isinstance(y, Tensor) and y.dim() >= dimensions and len(y) == n for y in parts)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(list(value.shape))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_describe(part)}" for name, part in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_describe, value)) + ")"
    return f"a {type(value).__name__}"
