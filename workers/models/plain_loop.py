"""The plain loop that defines every result: one query at a time, from a fresh state.

So that it can check the engine, it casts nothing, and calls the documented forms of model without their adapters. It
shares only the loading, the random numbers, and the adapter of any further form.
"""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stepline.ipc.layout import Layout
from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.models import adapters
from stepline.workers.models.adapters import has, parameters_of, takes_kv
from stepline.workers.models.kv import KV
from stepline.workers.models.rng import Rng, stage_keys
from stepline.workers.values import Value, assemble, each, tensors

_CALLED_DIRECTLY = (
    adapters.ExplicitState,
    adapters.StateOnSelf,
    adapters.StockRnn,
    adapters.StockCell,
    adapters.Stateless,
)


class PlainLoop:
    """One stage. A sequence is a list of steps, each `[1, ...]` or a dict of such."""

    def __init__(self, model: Any, settings: StageSettings, index: int, takes: Layout | None = None) -> None:
        """`takes` shapes the empty input of a stage of whole queries, which has no step to show its type."""
        self._original, self._settings, self._index, self._takes = model, settings, index, takes
        self.truncated = False
        """Whether the last query was cut at its limit."""

    def __call__(self, xs: list[Value], key: int, context: dict[str, Tensor], max_steps: int | None) -> list[Value]:
        return list(self.outputs(xs, key, context, max_steps))

    def outputs(self, xs: list[Value], key: int, context: dict[str, Tensor], max_steps: int | None) -> Iterator[Value]:
        """Each output, as soon as the model has given it."""
        settings = self._settings
        self._model = copy.deepcopy(self._original) if settings.state else self._original
        self._key, self.truncated = stage_keys(torch.tensor([key]), self._index), False
        xs = [each(torch.clone, x) for x in xs]
        if settings.runs_whole:
            ys = iter(self._whole(_stack(xs) if xs else self._no_steps(), len(xs)))
        else:
            if adapters.adapter_for(self._model, settings) not in _CALLED_DIRECTLY:
                self._model = adapters.adapt(self._model, settings)
            self._has_state = has(self._model, "initial_state") and not settings.state and not settings.per
            given = {name: context[name][None].clone() for name in settings.context}
            state = self._model.initial_state(1, **given) if self._has_state else None
            self._kv = {"kv": KV(1)} if takes_kv(self._model) and not settings.per else {}
            limit = settings.max_steps
            ys = self._generate(xs, state, min(limit, max_steps or limit)) if limit else self._steps(xs, state)
        yield from deque(ys, maxlen=1) if settings.keep == "last" else ys

    def _whole(self, xs: Value, length: int) -> list[Value]:
        if self._settings.per == "query":
            return split(self._model(xs))
        result = self._model(xs, torch.tensor([length]))
        if not isinstance(result, tuple | list):
            return [each(torch.clone, result)]
        ys, count = split(result[0]), result[1].item()
        if not 0 <= count <= len(ys):
            raise ValueError(f"the model gave the length {count} for an output of {len(ys)} steps")
        return ys[:count]

    def _no_steps(self) -> Value:
        if self._takes is None:
            raise ValueError("an empty input needs takes")
        parts = [torch.zeros(1, 0, *field.shape, dtype=getattr(torch, field.dtype)) for field in self._takes.fields]
        return assemble(self._takes, parts)

    def _steps(self, xs: list[Value], state: Any) -> Iterator[Value]:
        for position, x in enumerate(xs):
            y, state, *emit = self._step(x, state, position)
            yield from _emitted(y, *emit)
        if xs and has(self._model, "flush") and not self._settings.per:
            yield from _emitted(*self._call("flush", state=state))

    def _generate(self, xs: list[Value], state: Any, limit: int) -> Iterator[Value]:
        generate = self._settings.generate or Generate()
        stops = [] if generate.stop is None else torch.tensor(generate.stop).flatten().tolist()
        if not xs:
            raise ValueError("generating needs at least one input step")
        if has(self._model, "prefill"):
            result = self._call("prefill", _stack(xs), torch.tensor([len(xs)]), state=state, position=0)
            y, state = result if self._has_state else (result, None)
        else:
            for position, x in enumerate(xs):
                y, state = self._step(x, state, position)
        for count in range(1, limit + 1):
            fed = y[generate.feed] if generate.feed else y
            if stops and fed.item() in stops:
                return
            yield each(torch.clone, y)
            if has(self._model, "done") and self._call("done", y, state=state).item():
                return
            if count < limit:
                y, state = self._step(each(torch.clone, fed), state, len(xs) + count - 1)
        self.truncated = True

    def _step(self, x: Any, state: Any, position: int) -> Any:
        model = self._model
        if has(model, "step") and not self._settings.per:
            result = self._call("step", x, state=state, position=position, **self._kv)
            for kv in self._kv.values():
                kv.advance()
            if self._has_state:
                return result
            y, *emit = result if isinstance(result, tuple) else (result,)
            return y, None, *emit
        if isinstance(model, nn.RNNBase):
            y, state = model(x[None] if not model.batch_first else x[:, None], state)
            return y.reshape(1, -1), state
        if isinstance(model, nn.RNNCellBase):
            state = model(x, state)
            return state[0] if isinstance(state, tuple) else state, state
        return model(x), None

    def _call(self, name: str, *args: Any, state: Any, position: int = 0, **extra: Any) -> Any:
        method = getattr(self._model, name)
        rng = Rng(self._key, torch.tensor([position]))
        extra |= {"rng": rng} if "rng" in parameters_of(method) else {}
        return method(*args, *([state] if self._has_state else []), **extra)


def split(sequence: Value) -> list[Value]:
    """`[1, T, ...]` as T steps."""
    return [each(lambda x, t=t: x[:, t].clone(), sequence) for t in range(tensors(sequence)[0].shape[1])]


def join(steps: list[Value]) -> Value:
    """One or more steps as `[T, ...]`."""
    return each(lambda *parts: torch.cat(parts), *steps)


def _stack(steps: list[Value]) -> Value:
    return each(lambda x: x[None], join(steps))


def _emitted(y: Value, emit: Tensor | None = None) -> list[Value]:
    if emit is None or emit.dim() == 1:
        return [each(torch.clone, y)] if emit is None or emit.item() else []
    return [step for step, wanted in zip(split(y), emit[0].tolist(), strict=True) if wanted]
