"""The one interface through which the engine calls any model."""

import inspect
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stepline.ipc.layout import Field, Layout
from stepline.workers.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.models.forms import StateOnSelf, adapt
from stepline.workers.models.nests import State, flatten, rebuild
from stepline.workers.models.watch import Attributes
from stepline.workers.plans import Loaded
from stepline.workers.rng import Rng
from stepline.workers.settings import StageSettings
from stepline.workers.values import Value, dtype_name, each


class Stepped(NamedTuple):
    y: Value
    state: State
    emit: Tensor | None = None


class Draws(NamedTuple):
    """What fixes each row's random numbers in one call."""

    keys: Tensor
    positions: Tensor


class Program:
    """A model on its device, with flat state. Call its members inside `scope()`."""

    can_be_timed_idle = True
    """Rows that have no query cost as much as real ones."""
    checks_itself = False
    """It has compared its steps with its own forward, and brings its own kernels."""

    def __init__(self, model: Any, settings: StageSettings, device: Device, dtype: torch.dtype | None) -> None:
        self.model, self.settings, self.device, self.dtype = model, settings, device, dtype
        self.fuser: Any = None
        self.state_dtypes: dict[str, torch.dtype] = {}
        """The dtypes that steps give the state, which a fresh one is cast to."""
        self._form = None if settings.per == "query" else adapt(model, settings)
        self.keeps_state_on_self = isinstance(self._form, StateOnSelf)
        self._nest: Any = None
        self._parameters = {
            member: set(inspect.signature(getattr(self._form, member)).parameters)
            for member in ("step", "prefill", "done", "flush")
            if hasattr(self._form, member)
        }
        self.generates = settings.max_steps is not None
        self.prefills = self.generates and "prefill" in self._parameters
        self.has_done = self.generates and "done" in self._parameters
        self.flushes = not self.generates and "flush" in self._parameters
        self.uses_rng = any("rng" in parameters for parameters in self._parameters.values())
        self.whole_input = self.prefills or settings.per == "query"
        self.attributes = Attributes(None if self.checks_itself else model)
        stop = settings.generate.stop if settings.generate else None
        self.stop_tokens: list[int] = [stop] if isinstance(stop, int) else stop or []

    def describe(self, sharers: int) -> Loaded:
        """What the supervisor can know before any step. `sharers` is the replicas on this device."""
        return Loaded(
            dtype=dtype_name(self.dtype) if self.dtype else None,
            takes_guess=_guess_takes(self.model),
            takes_is_certain=type(self.model).__module__ == nn.LSTM.__module__,
            encodes=hasattr(self.model, "encode"),
            decodes=hasattr(self.model, "decode"),
            max_input=self.settings.max_input,
            slots=None,
            free_bytes=self.device.free_bytes(sharers),
            under_mps=self.device.under_mps(),
        )

    def state_rows(self, seats: int, slots: int) -> int:
        """How many queries may hold state at once. The others wait for a row."""
        return seats

    def row_context(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Context values that follow from which rows of state, counted from 0, the queries hold."""
        return {}

    def prefill_work(self, lengths: np.ndarray) -> np.ndarray:
        """The steps that the first one, two and more of these prompts take together, padding included."""
        return np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)

    def idle_state(self, stepped: State) -> State:
        """The state of the rows that have no query, given one row that a step has accepted."""
        return stepped

    def steps_left(self, prompt: int) -> float:
        """The most steps that the model can generate after a prompt of this length."""
        return math.inf

    def token_bounds(self, traced: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
        """The valid token ids, given the ranges of the tables that a step was seen to index."""
        return traced

    @contextmanager
    def scope(self, fused: bool = False) -> Iterator[None]:
        """Tensors that the model creates land on its device, in its dtype.

        Launching a fused kernel costs the host more than the plain one, so it pays only in what a graph replays.
        """
        fuser: AbstractContextManager[Any] = self.fuser if fused and self.fuser else nullcontext()
        torch.set_default_dtype(self.dtype or torch.float32)
        try:
            with self.device.factories(), fuser:
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    def cast(self, value: Any) -> Any:
        """Floats in the model's dtype."""
        return each(
            lambda tensor: tensor.to(self.dtype) if self.dtype and tensor.is_floating_point() else tensor, value
        )

    def start(self, n: int, context: dict[str, Tensor]) -> State:
        self._nest = self._form.initial_state(n, **self.cast(context))  # type: ignore[union-attr]
        device = self.device.torch_device
        return {path: leaf.to(device, self.state_dtypes.get(path)) for path, leaf in flatten(self._nest).items()}

    def step(self, x: Value, state: State, draws: Draws | None) -> Stepped:
        return self._stepped("step", self._call("step", x, state=state, draws=draws))

    def prefill(self, xs: Value, sizes: list[int], lengths: Tensor, state: State, draws: Draws) -> Stepped:
        """`sizes` is `lengths` on the host."""
        return self._stepped("prefill", self._call("prefill", xs, lengths, state=state, draws=draws))

    def done(self, y: Value, state: State) -> Tensor:
        return self._call("done", y, state=state)

    def flush(self, state: State) -> Stepped:
        result = self._call("flush", state=state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ModelError("flush should return (y, emit)")
        return Stepped(result[0], state, result[1])

    def fed(self, y: Value) -> Value:
        """The part of an output that a generating model takes as its next input."""
        feed = self.settings.generate.feed if self.settings.generate else None
        if feed is None:
            return y
        if not isinstance(y, dict) or feed not in y:
            found = f"has only {', '.join(y)}" if isinstance(y, dict) else "is a single tensor"
            raise ModelError(f"generate.feed names {feed!r}, but the output {found}")
        return y[feed]

    def _call(self, member: str, *args: Any, state: State, draws: Draws | None = None, **extra: Any) -> Any:
        if draws is not None and "rng" in self._parameters[member]:
            extra["rng"] = Rng(*draws, self.dtype or torch.float32)
        return getattr(self._form, member)(*args, rebuild(self._nest, state), **extra)

    @staticmethod
    def _stepped(member: str, result: Any) -> Stepped:
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            raise ModelError(f"{member} should return (y, state) or (y, state, emit), not a {type(result).__name__}")
        return Stepped(result[0], flatten(result[1]), *result[2:])


def _guess_takes(model: Any) -> Layout | None:
    """What the model's first layer takes. Used where neither the config nor the input says."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, nn.Embedding):
            return Layout.parse("int64")
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            width = module.in_features if isinstance(module, nn.Linear) else module.input_size
            return Layout((Field(None, "float32", (width,)),))
    return None
