"""Two of the three kinds of model: one that steps, and one that generates. `batch.py` has that of whole inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from stepline.ipc.control import ModelInfo, ModelSpec
from stepline.ipc.layout import Field, Layout
from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.models.adapters import MEMBERS, adapt, has, ignored_by, parameters_of, takes_kv
from stepline.workers.models.kv import Attend, AttentionLayer, PromptKV, StepKV, attend_without_past
from stepline.workers.models.precision import Precision, place, submodules, weights
from stepline.workers.models.rng import Rng
from stepline.workers.values import State, Value, dtype_name, each, flatten, unflatten, where_rows


class Cursor(NamedTuple):
    """Where each row stands: in which query, and at which step. `rng` draws from both, and `kv` reads the step."""

    keys: Tensor
    positions: Tensor


class Call(NamedTuple):
    """The arguments of one `step` on a batch, or of one `prefill` where `lengths` is set."""

    x: Any
    state: State
    cursor: Cursor | None = None
    lengths: list[int] | None = None
    active: Tensor | None = None
    """Which rows take a real step. None means all."""
    attend: Attend = attend_without_past
    """What `kv.attend` calls."""
    fed_back: Tensor | None = None
    """In a generating model's step, the rows whose input is their own output, and not their prompt. None means all."""
    prompts: PromptKV | None = None
    """The cache, in the `prefill` of a model that `fills_kv`."""

    @property
    def size(self) -> int:
        return len(self.x if isinstance(self.x, Tensor) else next(iter(self.x.values())))

    def rows(self, index: Sequence[int]) -> "Call":
        """A copy of these rows, since a step may change its arguments. It is cut off from any key-value cache."""
        rows = list(index)
        return Call(
            each(lambda x: x[rows], self.x),
            {path: leaf[rows] for path, leaf in self.state.items()},
            self.cursor and Cursor(*(part[rows] for part in self.cursor)),
            self.lengths and [self.lengths[row] for row in rows],
        )

    def copy(self) -> "Call":
        return self.rows(range(self.size))


class StepResult(NamedTuple):
    y: Value
    state: State
    emit: Tensor | None = None


class Model:
    """A user's module or function, on its device. Call its members inside `scope()`."""

    def __init__(self, module: Any, settings: StageSettings, device: Device) -> None:
        self.module, self.settings, self.device = module, settings, device
        self.dtype = place(module, device.torch_device, settings.dtype, settings.state or ())
        self.has_weights = bool(weights(module, settings.state or ()))
        self.precision = Precision(self.dtype, is_chosen=settings.dtype is not None)
        self.fuser: Any = None
        self._factories = device.factories

    def describe(self, sharers: int) -> ModelInfo:
        """What the supervisor can know before any step. `sharers` is the replicas on this device."""
        return ModelInfo(
            dtype=dtype_name(self.dtype) if self.dtype else None,
            has_weights=self.has_weights,
            takes_guess=_guess_takes(self.module),
            takes_is_certain=type(self.module).__module__ == nn.LSTM.__module__,
            encodes=has(self.module, "encode"),
            decodes=has(self.module, "decode"),
            max_input=self.settings.max_input,
            slots=None,
            free_bytes=self.device.free_bytes(sharers),
            under_mps=self.device.under_mps(),
            joins=has(self.module, "join") and has(self.module, "encode"),
        )

    @contextmanager
    def scope(self, fused: bool = False) -> Iterator[None]:
        """Inside, tensors that the model creates land on its device, and it gets the casts that it needs.

        Launching a fused kernel costs the host more than the plain one, so on a GPU it pays only in a graph.
        """
        with self.scope_with(self.fuser if fused and self.fuser else nullcontext()):
            yield

    @contextmanager
    def scope_with(self, mode: AbstractContextManager[Any]) -> Iterator[None]:
        """`mode` sees the model's operations after any cast."""
        with self._factories(), mode, self.precision.scope():
            yield


class StepModel(Model):
    """A model that takes one input step at a time, and carries state from each to the next."""

    is_trusted = False
    """It is our own code and checks itself, and its rows cannot be run twice, as they write to a cache."""
    traced: Any = None
    """A trusted model's own `TracedStep`, for the stage to have compiled."""
    notes: Sequence[str] = ()
    """What a trusted model has to say at start-up."""
    reads_whole_input = False
    fills_kv = False
    """Its `prefill` writes to the paged cache."""
    launch_bound_tokens = 0
    """If so, a GPU reads up to this many tokens of prompts faster than Python launches the kernels."""
    _applicable: tuple[str, ...] = ("initial_state", "step", "flush")

    def __init__(self, module: Any, settings: StageSettings, device: Device) -> None:
        super().__init__(module, settings, device)
        self.adapter = adapt(module, settings)
        self._parameters = {
            member: parameters_of(getattr(self.adapter, member)) for member in MEMBERS[1:] if has(self.adapter, member)
        }
        self.has_flush = "flush" in self._parameters
        self.uses_rng = any("rng" in parameters for parameters in self._parameters.values())
        self.uses_kv = takes_kv(self.adapter)
        self.attention: list[AttentionLayer] | None = None
        """The calls of `kv.attend` in a step, once one has run."""
        self._nest: Any = None
        self._refuse_unused_members()

    def initial_state(self, n: int, context: dict[str, Tensor]) -> State:
        self._nest = self.adapter.initial_state(n, **self.precision.convert_context(context))
        state = {path: leaf.to(self.device.torch_device) for path, leaf in flatten(self._nest).items()}
        return self.precision.convert_state(state, is_fresh=True)

    def run(self, call: Call) -> StepResult:
        if not (self.uses_kv and call.cursor):
            return self._result("step", self._call("step", call.x, state=call.state, cursor=call.cursor))
        kv = StepKV(call.cursor.positions, call.active, call.attend)
        result = self._result("step", self._call("step", call.x, state=call.state, cursor=call.cursor, kv=kv))
        if self.attention not in (None, kv.layers):
            raise ModelError(
                "its calls of kv.attend differ between steps; keep their number, shapes, types and options"
            )
        self.attention = kv.layers
        return result

    def flush(self, state: State) -> StepResult:
        result = self._call("flush", state=state)
        if not isinstance(result, tuple | list) or len(result) != 2 or result[1] is None:
            raise ModelError("flush should return (y, emit), where emit is bool[n] or bool[n, K]")
        return StepResult(result[0], state, result[1])

    usual_context: Mapping[str, bytes] = MappingProxyType({})
    """For requests that bring none of their own."""

    def token_bounds(self, traced: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
        """The valid token ids, given the sizes of the tables that a step was seen to index."""
        return traced

    def refine(self, spec: ModelSpec) -> ModelSpec:
        """What a trusted model knows of itself, in place of what its trial showed."""
        return spec

    def _call(self, member: str, *args: Any, state: State, cursor: Cursor | None = None, **extra: Any) -> Any:
        if cursor is not None and "rng" in self._parameters[member]:
            extra["rng"] = Rng(*cursor)
        return getattr(self.adapter, member)(*args, unflatten(self._nest, state), **extra)

    def _result(self, member: str, result: Any) -> StepResult:
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            raise ModelError(f"{member} should return (y, state) or (y, state, emit), not a {type(result).__name__}")
        return StepResult(result[0], self.precision.convert_state(flatten(result[1]), is_fresh=False), *result[2:])

    def _refuse_unused_members(self) -> None:
        """Under `per:`, the user has said that the model is only to be called."""
        for member in () if self.settings.per else MEMBERS:
            if not has(self.module, member):
                continue
            if member not in self._applicable:
                cause = "generate: is set" if member == "flush" else "the stage has no generate:"
                way_out = "remove generate:" if member == "flush" else "add generate: {max_steps: N}"
            elif member in ignored_by(self.adapter):
                cause, way_out = "the model has no step(x, state)", "add that method"
            else:
                continue
            raise ModelError(
                f"its {member} method would never be called, as {cause}; {way_out}, or set {member} = None in its class"
            )


class GenerateModel(StepModel):
    """A step model that reads a prompt, and then takes each of its outputs as its next input."""

    _applicable = ("initial_state", "step", "prefill", "done")

    def __init__(self, module: Any, settings: StageSettings, device: Device) -> None:
        super().__init__(module, settings, device)
        self.reads_whole_input = "prefill" in self._parameters
        if self.uses_kv and self.reads_whole_input:
            raise ModelError(
                "prefill cannot fill kv. Remove it, or set prefill = None: step then reads a prompt, many steps at once"
            )
        self.has_done = "done" in self._parameters
        self._generate = generate = settings.generate or Generate()
        self.stop_tokens: list[int] = generate.stop_tokens or []

    def run(self, call: Call) -> StepResult:
        if call.lengths is None:
            return super().run(call)
        lengths = self.device.upload(np.array(call.lengths))
        return self._result("prefill", self._call("prefill", call.x, lengths, state=call.state, cursor=call.cursor))

    def read_chunk(self, call: Call) -> StepResult:
        """The result of the last of `[steps, n]` steps of prompts. For a trusted model with a `layerwise_share`."""
        raise NotImplementedError

    def done(self, y: Value, state: State) -> Tensor:
        return self._call("done", y, state=state)

    def feedback(self, y: Value) -> Any:
        """The part of an output that becomes the next input."""
        feed = self._generate.feed
        if feed is None:
            return y
        if not isinstance(y, dict) or feed not in y:
            found = f"has only {', '.join(y)}" if isinstance(y, dict) else "is a single tensor"
            raise ModelError(f"generate.feed names {feed!r}, but the output {found}")
        return y[feed]

    def prefill_steps(self, lengths: np.ndarray) -> np.ndarray:
        """The steps that the first one, two and more of these prompts take together, padding included."""
        return np.maximum.accumulate(lengths) * np.arange(1, len(lengths) + 1)

    def steps_left(self, prompt: int) -> float:
        """The most steps that the model can generate after a prompt of this length."""
        return math.inf


def parked(state: State, idle: State, active: Tensor | None, whole: bool = False) -> State:
    """The model's own state, with the `idle` one in rows that are not active: its counters, or the `whole` of it.

    A row with no work keeps stepping, and a counter left to run on would index past its table.
    """
    return {
        path: where_rows(active, state[path], leaf)
        if active is not None and (whole or is_counter(leaf))
        else state[path]
        for path, leaf in idle.items()
    }


def is_counter(row: Tensor) -> bool:
    return not row.is_floating_point() or row.numel() == 1


def _guess_takes(module: Any) -> Layout | None:
    """What the model's first layer takes. It is used where neither the config nor the input says."""
    for layer in submodules(module).values():
        if isinstance(layer, nn.Embedding):
            return Layout.parse("int64")
        if isinstance(layer, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            return Layout((Field(None, "float32", (width,)),))
    return None
