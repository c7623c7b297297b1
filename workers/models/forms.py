"""Adapters that give every model form the first one's members: `initial_state(n)` and `step(x, state)`."""

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stepline.workers.errors import ModelError
from stepline.workers.models.nests import flatten, rebuild
from stepline.workers.settings import StageSettings

BIDIRECTIONAL = (
    "a bidirectional RNN needs the whole sequence, so it cannot run step by step; "
    "wrap it in a module that returns its output, and set per: query"
)


def adapt(model: Any, settings: StageSettings) -> Any:
    if settings.per == "step":
        return Stateless(model)
    if hasattr(model, "step"):
        if settings.state or not _takes_state(model.step):
            return StateOnSelf(model, settings.state or [])
        if not hasattr(model, "initial_state"):
            raise ModelError("the model has step(x, state) but no initial_state(n); add one that returns n fresh rows")
        return model
    if settings.state:
        raise ModelError("state: lists the attributes that step(x) changes, and the model has no step method")
    if isinstance(model, nn.RNNBase):
        return Layers(model)
    if isinstance(model, nn.RNNCellBase):
        return Cell(model)
    if not callable(model):
        raise ModelError(f"the model is a {type(model).__name__}, which has neither step nor forward")
    return Stateless(model)


def _takes_state(step: Callable[..., Any]) -> bool:
    parameters = [p for p in inspect.signature(step).parameters.values() if p.name != "rng"]
    return any(p.default is p.empty or p.name == "state" for p in parameters[1:])


class Stateless:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def initial_state(self, n: int) -> None:
        pass

    def step(self, x: Any, state: None) -> tuple[Any, None]:
        return self._function(x), None


class Cell:
    def __init__(self, cell: nn.RNNCellBase) -> None:
        self._cell = cell

    def initial_state(self, n: int) -> Any:
        h = torch.zeros(n, self._cell.hidden_size)
        return (h, h.clone()) if isinstance(self._cell, nn.LSTMCell) else h

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = self._cell(x, state)
        return state[0] if isinstance(state, tuple) else state, state


class Layers:
    """`nn.LSTM`, `nn.GRU` or `nn.RNN`. The state is a tuple per layer: `(h, c)` or `(h,)`."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        if rnn.bidirectional:
            raise ModelError(BIDIRECTIONAL)
        self._rnn = rnn
        # Cell operations can be fused, but would skip a subclass's forward, hooks and projections.
        stock = type(rnn) in (nn.LSTM, nn.GRU, nn.RNN) and not (rnn._forward_hooks or rnn._forward_pre_hooks)
        self.step = self._step_cells if stock and not rnn.proj_size else self._step_module

    def initial_state(self, n: int) -> list[tuple[Tensor, ...]]:
        rnn = self._rnn
        widths = (rnn.proj_size or rnn.hidden_size, rnn.hidden_size) if rnn.mode == "LSTM" else (rnn.hidden_size,)
        return [tuple(torch.zeros(n, width) for width in widths) for _ in range(rnn.num_layers)]

    def _step_cells(self, x: Tensor, state: list[Any]) -> tuple[Tensor, list[Any]]:
        if x.shape[1:] != (self._rnn.input_size,):
            raise ValueError(f"the {self._rnn.mode} takes steps of {self._rnn.input_size} numbers")
        cell = getattr(torch, f"{self._rnn.mode.lower()}_cell")
        layers = []
        for weights, layer in zip(self._rnn.all_weights, state, strict=True):
            layers.append(cell(x, layer, *weights) if len(layer) == 2 else (cell(x, layer[0], *weights),))
            x = layers[-1][0]
        return x, layers

    def _step_module(self, x: Tensor, state: list[Any]) -> tuple[Tensor, list[Any]]:
        time = 1 if self._rnn.batch_first else 0
        hidden = tuple(torch.stack(part) for part in zip(*state, strict=True))  # each [layers, n, width]
        y, new = self._rnn(x.unsqueeze(time), hidden if len(hidden) == 2 else hidden[0])
        return y.squeeze(time), list(zip(*(new if len(hidden) == 2 else (new,)), strict=True))


class StateOnSelf:
    """Puts a batch's state in the listed attributes for the length of each call."""

    def __init__(self, model: Any, names: list[str]) -> None:
        self._model, self._names = model, names
        try:
            self._fresh = self._read()
        except AttributeError as error:
            raise ModelError(f"state: lists an attribute that the constructor does not set: {error}") from None
        for path, leaf in flatten(self._fresh, "self").items():
            if leaf.dim() > 1 and len(leaf) != 1:
                raise ModelError(f"{path} starts with shape {list(leaf.shape)}; make it one row, [1, ...]")
        if unset := [name for name, value in self._fresh.items() if value is None]:
            raise ModelError(f"self.{unset[0]} starts as None; make it one row in the constructor, [1, ...]")
        self._fresh = copy.deepcopy(self._fresh)
        # Each wrapper shows its original's signature, which says whether it wants `rng`.
        for member in ("step", "prefill", "done", "flush"):
            if hasattr(model, member):
                setattr(self, member, self._wrap(getattr(model, member), gives_state=member in ("step", "prefill")))

    def initial_state(self, n: int) -> dict[str, Any]:
        rows = {path: leaf if leaf.shape[:1] == (1,) else leaf[None] for path, leaf in flatten(self._fresh).items()}
        return rebuild(self._fresh, {path: row.expand(n, *row.shape[1:]).clone() for path, row in rows.items()})

    def _wrap(self, method: Callable[..., Any], gives_state: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **keywords: Any) -> Any:
            before = self._read()
            self._write(args[-1])
            try:
                result = method(*args[:-1], **keywords)
                if not gives_state:
                    return result
                y, *emit = result if isinstance(result, tuple) else (result,)
                return y, self._read(), *emit
            finally:
                self._write(before)

        return call

    def _read(self) -> dict[str, Any]:
        return {name: operator.attrgetter(name)(self._model) for name in self._names}

    def _write(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            *owners, attribute = name.split(".")
            setattr(functools.reduce(getattr, owners, self._model), attribute, value)
