"""A chain's models in this process, each on its stage's device and in its dtype."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepline.config import Config
from stepline.ipc.layout import Layout, Steps
from stepline.runtime import Query, inputs
from stepline.supervisor.sizing import Sized
from stepline.workers.codec import Codec, Retokenizer
from stepline.workers.models.compare import tolerance
from stepline.workers.models.load import load_model
from stepline.workers.models.precision import place
from stepline.workers.reference import PlainLoop, split
from stepline.workers.values import Value, each, to_tensors

# How far another kernel moves a float32 sum, in units of the last place. In 16 bits only the final rounding differs.
_WIDE_NOISE_ULPS = 8


@dataclass
class Run:
    """What one stage, or a whole chain, gave for one query."""

    steps: list[Value] = field(default_factory=list)
    truncated: bool = False


def as_steps(sequence: Steps) -> list[Value]:
    return split(each(lambda x: x[None], to_tensors(copy.deepcopy(sequence))))


class PlainStage:
    def __init__(self, stage: Sized, config: Config, device: torch.device) -> None:
        self._station, self._config, self._device = stage.station, config, device
        self.settings = settings = stage.station.settings
        self.takes = stage.traits.takes
        self.draws_globally = False
        self._dtype: torch.dtype | None = None
        self.loop: Any
        if settings.hf_name:
            from stepline.workers.hf.reference import PlainGeneration

            self.loop = PlainGeneration(settings, stage.station.index, device)
            computes_in = self.loop.dtype
        else:
            between = stage.station.between
            self._model = Retokenizer(*between) if between else load_model(settings, config.seed + stage.station.index)
            self._dtype = place(self._model, device, settings.dtype)
            self.loop = self._loop_over(self._model)
            floats = [getattr(torch, each.dtype) for each in self.takes.fields if each.is_float]
            computes_in = self._dtype or max(floats, key=tolerance, default=torch.float32)
        if config.tf32 and device.type == "cuda" and computes_in == torch.float32:
            computes_in = torch.float16  # TF32 keeps as many bits.
        self.tolerance = tolerance(computes_in)
        self._noise = torch.finfo(computes_in).eps * (_WIDE_NOISE_ULPS if computes_in.itemsize > 2 else 1)

    def run(self, xs: list[Value], query: Query, into: Run | None = None) -> Run:
        """`into` gets each output as it appears."""
        return self._run(self.loop, xs, query, into or Run())

    def run_nudged(self, xs: list[Value], query: Query, seed: int) -> Run:
        """Run with the weights and the input moved by as much as rounding would move them."""
        generator = torch.Generator().manual_seed(seed)

        def nudge(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x
            signs = torch.empty(x.shape, dtype=x.dtype).random_(-1, 2, generator=generator).to(x.device)
            return x + x * signs * self._noise

        model = copy.deepcopy(self._model)
        for weight in model.parameters() if isinstance(model, nn.Module) else ():
            weight.data.copy_(nudge(weight))
        return self._run(self._loop_over(model), [each(nudge, x) for x in xs], query, Run())

    def _loop_over(self, model: Any) -> PlainLoop:
        return PlainLoop(model, self.settings, self._station.index, self._dtype, self.takes)

    def _run(self, loop: Any, xs: list[Value], query: Query, run: Run) -> Run:
        if len(xs) > (self.settings.max_input or len(xs)):
            raise ValueError("the input is over max_input")
        xs = [each(lambda x: x.to(self._device), x) for x in xs]
        context = {}
        for name, packed in inputs.pack_context(query.fields, [self.settings]).get(0, {}).items():
            rows = np.frombuffer(bytearray(packed), np.uint8)
            context[name] = torch.as_tensor(to_tensors(Layout.parse(self.settings.context[name]).unpack(rows)))[0]
        max_steps = inputs.max_steps(query.fields) if self.settings.max_steps else None
        with self._scope():
            on_device = {name: value.to(self._device) for name, value in context.items()}
            for y in loop.outputs(xs, inputs.query_key(self._config.seed, query.id), on_device, max_steps):
                run.steps.append(each(Tensor.cpu, y))
        run.truncated = loop.truncated
        return run

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Tensors that the model creates land on its device, in its dtype, as they do in a worker."""
        before = self._rng_state()
        torch.set_default_dtype(self._dtype or torch.float32)
        try:
            with torch.no_grad(), self._device:
                yield
        finally:
            torch.set_default_dtype(torch.float32)
        self.draws_globally |= not torch.equal(before, self._rng_state())

    def _rng_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])


class PlainChain:
    def __init__(self, config: Config, stages: list[Sized], devices: list[str], encodes: bool, decodes: bool) -> None:
        """`devices` has one name for each of the config's stages."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.stages = [
            PlainStage(stage, config, torch.device("cpu" if stage.station.between else devices[stage.station.index]))
            for stage in stages
        ]
        self._encoder = Codec(config.stages[0], config.seed) if encodes else None
        self.decoder = Codec(config.stages[-1], config.seed + len(config.stages) - 1) if decodes else None
        self.tolerance = max(stage.tolerance for stage in self.stages)

    def encode(self, query: Query) -> list[Value]:
        takes = self.stages[0].takes
        value = self._encoder.encode(query.input) if self._encoder else query.input
        return as_steps(takes.unpack(inputs.to_rows(value, takes, {})))

    def run(self, query: Query) -> Run:
        whole = Run(self.encode(query))
        for stage in self.stages:
            run = stage.run(whole.steps, query)
            whole = Run(run.steps, whole.truncated or run.truncated)
        return whole
