"""Loads a stage's model in this process, and runs it in a plain loop on the stage's device."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stepline.config import Config
from stepline.ipc.layout import Layout, Steps
from stepline.runtime import inputs
from stepline.supervisor.sizing import StagePlan
from stepline.workers.checks.tolerance import coarsest, tolerance
from stepline.workers.models.load import load_model
from stepline.workers.models.plain_loop import PlainLoop, split
from stepline.workers.models.precision import place
from stepline.workers.values import Value, each, to_tensors

# How far another kernel moves a float32 sum, in units of the last place. In 16 bits only the final rounding differs.
_WIDE_NOISE_ULPS = 8
_WIDE = torch.float32, torch.float64
_MIXED_TYPES = re.compile(r"dtype|type|Half|BFloat16|Double")


@dataclass
class Run:
    """What one stage, or a whole pipeline, gave for one query."""

    steps: list[Value] = field(default_factory=list)
    truncated: bool = False


class PlainRow(NamedTuple):
    """What a model gets for one row beside its steps."""

    key: int
    fields: Mapping[str, Any]
    context: Mapping[str, Any]
    max_steps: int | None
    """Like `context`, from `encode`."""


def as_steps(sequence: Steps) -> list[Value]:
    return split(each(lambda x: x[None], to_tensors(copy.deepcopy(sequence))))


class PlainStage:
    """A model as plain PyTorch runs it, with its weights rounded to the stage's dtype.

    If that raises for mixed types, everything is widened, to float32 and then to float64. Nothing is ever narrowed as
    in a worker, so a cast that loses precision there shows as a difference.
    """

    def __init__(self, stage: StagePlan, config: Config, device: torch.device) -> None:
        self._index, self._config, self._device = stage.placement.index, config, device
        self.settings = settings = stage.settings
        self.takes = stage.spec.takes
        self.draws_globally = False
        floats = [getattr(torch, each.dtype) for each in self.takes.fields if each.is_float]
        self._widths: list[torch.dtype | None] = [None]
        """The types that are left to compute in. None is the model's own."""
        self.loop: Any
        if settings.hf_name:
            from stepline.workers.hf.kinds import kind_of

            self.loop = kind_of(settings).reference(settings, self._index, device)
            computes_in = self.loop.dtype
        else:
            self._model = load_model(settings, config.seed + self._index)
            own = place(self._model, device, None)
            computes_in = getattr(torch, settings.dtype) if settings.dtype else own or coarsest(*floats)
            is_module = isinstance(self._model, nn.Module)
            for weight in self._model.parameters() if is_module and settings.dtype else ():
                weight.data = weight.data.to(computes_in if weight.is_floating_point() else None)
            held = [tensor.dtype for tensor in (*self._model.parameters(), *self._model.buffers())] if is_module else []
            self._widths = [None, torch.float64] if torch.float64 in (*floats, *held) else [None, *_WIDE]
            self.loop = PlainLoop(self._model, settings, self._index, self.takes)
            if settings.dtype and computes_in in self._widths:  # The user has asked for just this.
                self._widen(self._widths[self._widths.index(computes_in) :])
        if config.tf32 and device.type == "cuda" and computes_in == torch.float32:
            computes_in = torch.float16  # TF32 keeps as many bits.
        self.tolerance = tolerance(computes_in)
        self._noise = torch.finfo(computes_in).eps * (_WIDE_NOISE_ULPS if computes_in.itemsize > 2 else 1)

    def run(self, xs: list[Value], row: PlainRow, into: Run | None = None) -> Run:
        """`into` gets each output as it appears."""
        into = into or Run()
        while True:
            try:
                return self._run(self.loop, xs, row, into)
            except (RuntimeError, ValueError) as error:
                if len(self._widths) == 1 or not _MIXED_TYPES.search(str(error)):
                    raise
            into.steps.clear()
            self._widen(self._widths[1:])

    def _widen(self, widths: list[torch.dtype | None]) -> None:
        self._widths = widths
        if isinstance(self._model, nn.Module):
            self._model.to(widths[0])

    def run_with_noise(self, xs: list[Value], row: PlainRow, seed: int) -> Run:
        """Run with the weights and the input moved by as much as rounding would move them."""
        generator = torch.Generator().manual_seed(seed)

        def add_noise(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x
            signs = torch.empty(x.shape, dtype=x.dtype).random_(-1, 2, generator=generator).to(x.device)
            return x + x * signs * self._noise

        model = copy.deepcopy(self._model)
        for weight in model.parameters() if isinstance(model, nn.Module) else ():
            weight.data.copy_(add_noise(weight))
        loop = PlainLoop(model, self.settings, self._index, self.takes)
        return self._run(loop, [each(add_noise, x) for x in xs], row, Run())

    def _on_device(self, x: Tensor) -> Tensor:
        return x.to(self._device, self._widths[0] if x.is_floating_point() else None)

    def _run(self, loop: Any, xs: list[Value], row: PlainRow, run: Run) -> Run:
        if len(xs) > (self.settings.max_input or len(xs)):
            raise ValueError("the input is over max_input")
        xs, fields, context = [each(self._on_device, x) for x in xs], row.fields, {}
        for name, packed in inputs.pack_context(fields, {0: self.settings}).get(0, {}).items():
            rows = np.frombuffer(bytearray(packed), np.uint8)
            context[name] = torch.as_tensor(to_tensors(Layout.parse(self.settings.context[name]).unpack(rows)))[0]
        context |= {name: torch.as_tensor(to_tensors(np.array(value))) for name, value in row.context.items()}
        limits = (inputs.max_steps(fields), row.max_steps) if self.settings.max_steps else ()
        max_steps = min(filter(None, limits), default=None)
        with self._scope():
            on_device = {name: self._on_device(value) for name, value in context.items()}
            for y in loop.outputs(xs, row.key, on_device, max_steps):
                run.steps.append(each(Tensor.cpu, y))
        run.truncated = loop.truncated
        return run

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Tensors that the model creates land on its device, as they do in a worker."""
        before = self._rng_state()
        torch.set_default_dtype(self._widths[0] or torch.float32)
        try:
            with torch.no_grad(), self._device:
                yield
        finally:
            torch.set_default_dtype(torch.float32)
        self.draws_globally |= not torch.equal(before, self._rng_state())

    def _rng_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])
