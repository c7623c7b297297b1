"""Adapters, which give each form of step model the same two members: `initial_state(n)` and `step(x, state)`.

To add a form, write a class with those members and a static `accepts`, and list it in `ADAPTERS`. Its constructor gets
the user's model and the stage's settings. Its members may take `rng` and `kv`, as a user's may. Any of `MEMBERS` that
it does not define is the model's own, but for those that it lists in `ignores`: a model with one of them is refused.
"""

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stepline.ipc.settings import StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.torch_internals import FORWARD_HOOKS, has_hooks
from stepline.workers.values import flatten, unflatten

MEMBERS = ("initial_state", "step", "prefill", "done", "flush")
BIDIRECTIONAL = (
    "a bidirectional RNN needs the whole sequence, so it cannot run step by step; "
    "wrap it in a module that returns its output, and set per: query"
)


def adapt(model: Any, settings: StageSettings) -> Any:
    """The model behind its adapter."""
    adapter = adapter_for(model, settings)(model, settings)
    for member in MEMBERS:
        if has(model, member) and not hasattr(adapter, member) and member not in ignored_by(adapter):
            setattr(adapter, member, getattr(model, member))
    return adapter


def adapter_for(model: Any, settings: StageSettings) -> Any:
    """The first adapter class that accepts the model."""
    if settings.state and not has(model, "step"):
        raise ModelError("state: lists the attributes that step(x) changes, and the model has no step method")
    if settings.per == "step" and has(model, "step"):
        raise ModelError(
            "per: step calls forward, without any state, so the model's step method would never be called. "
            "Remove per: step to run that method, or set step = None in its class to run forward"
        )
    for adapter in ADAPTERS:
        if adapter.accepts(model, settings):
            if settings.context and adapter in (StateOnSelf, StockRnn, StockCell, Stateless):
                raise ModelError(
                    f"context goes to initial_state(n, {', '.join(settings.context)}), which only a model with "
                    "step(x, state) has. Add those two methods, or remove context"
                )
            return adapter
    raise ModelError(f"the model is a {type(model).__name__}, which has neither step nor forward")


def ignored_by(adapter: Any) -> tuple[str, ...]:
    return getattr(adapter, "ignores", ())


def has(model: Any, member: str) -> bool:
    """Whether a model has an optional method. A subclass removes one by setting it to None."""
    return callable(getattr(model, member, None))


def parameters_of(member: Any) -> list[str]:
    """The names that a member takes. A module stands for its `forward`."""
    is_module = isinstance(member, nn.Module) and not isinstance(member, torch.jit.ScriptModule)
    return list(inspect.signature(member.forward if is_module else member).parameters)


def takes_kv(model: Any) -> bool:
    """Whether the step asks for a key-value cache. Right after `x` and beside `initial_state`, `kv` names the state."""
    names = parameters_of(model.step) if has(model, "step") else []
    names_state = has(model, "initial_state") and not isinstance(model, StateOnSelf)
    return "kv" in names[2 if names_state else 1 :]


class ExplicitState:
    """A model with `step(x, state)` and `initial_state(n)`, which needs no adapting."""

    @staticmethod
    def accepts(model: Any, settings: StageSettings) -> bool:
        return not (settings.per or settings.state) and has(model, "step") and _takes_state(model)

    def __init__(self, model: Any, settings: StageSettings) -> None:
        if not has(model, "initial_state"):
            raise ModelError("the model has step(x, state) but no initial_state(n); add one that returns n fresh rows")


class StateOnSelf:
    """A model with `step(x)`. A batch's state is put in the listed attributes for the length of each call."""

    ignores = ("initial_state",)

    @staticmethod
    def accepts(model: Any, settings: StageSettings) -> bool:
        return not settings.per and has(model, "step")

    def __init__(self, model: Any, settings: StageSettings) -> None:
        self._model, self._names = model, settings.state or []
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
        for member in MEMBERS[1:]:
            if has(model, member):
                setattr(self, member, self._wrap(getattr(model, member), gives_state=member in ("step", "prefill")))

    def initial_state(self, n: int) -> dict[str, Any]:
        leaves = flatten(self._fresh)
        # Attributes that are one tensor stay one, as in the model itself, so that the checks can see it.
        rows = {id(leaf): leaf if leaf.shape[:1] == (1,) else leaf[None] for leaf in leaves.values()}
        batches = {key: row.expand(n, *row.shape[1:]).clone() for key, row in rows.items()}
        return unflatten(self._fresh, {path: batches[id(leaf)] for path, leaf in leaves.items()})

    def _wrap(self, method: Callable[..., Any], gives_state: bool) -> Callable[..., Any]:
        @functools.wraps(method)  # Its signature says whether it wants `rng`.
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


class StockRnn:
    """`nn.LSTM`, `nn.GRU` or `nn.RNN`. The state is a tuple for each layer: `(h, c)` or `(h,)`."""

    ignores = MEMBERS

    @staticmethod
    def accepts(model: Any, settings: StageSettings) -> bool:
        return not settings.per and isinstance(model, nn.RNNBase)

    def __init__(self, rnn: nn.RNNBase, settings: StageSettings) -> None:
        if rnn.bidirectional:
            raise ModelError(BIDIRECTIONAL)
        self._rnn = rnn
        # Cell operations can be fused, but would skip a subclass's forward, hooks and projections.
        stock = type(rnn) in (nn.LSTM, nn.GRU, nn.RNN) and not has_hooks(rnn, FORWARD_HOOKS)
        self.step = self._step_cells if stock and not rnn.proj_size else self._step_module

    def initial_state(self, n: int) -> list[tuple[Tensor, ...]]:
        rnn, weight = self._rnn, next(self._rnn.parameters())
        widths = (rnn.proj_size or rnn.hidden_size, rnn.hidden_size) if rnn.mode == "LSTM" else (rnn.hidden_size,)
        return [tuple(weight.new_zeros(n, width) for width in widths) for _ in range(rnn.num_layers)]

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


class StockCell:
    """`nn.LSTMCell`, `nn.GRUCell` or `nn.RNNCell`, whose output is its hidden state."""

    ignores = MEMBERS

    @staticmethod
    def accepts(model: Any, settings: StageSettings) -> bool:
        return not settings.per and isinstance(model, nn.RNNCellBase)

    def __init__(self, cell: nn.RNNCellBase, settings: StageSettings) -> None:
        self._cell = cell

    def initial_state(self, n: int) -> Any:
        h = next(self._cell.parameters()).new_zeros(n, self._cell.hidden_size)
        return (h, h.clone()) if isinstance(self._cell, nn.LSTMCell) else h

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = self._cell(x, state)
        return state[0] if isinstance(state, tuple) else state, state


class Stateless:
    """A module or function of single steps."""

    ignores = MEMBERS

    @staticmethod
    def accepts(model: Any, settings: StageSettings) -> bool:
        return callable(model)

    def __init__(self, function: Callable[[Any], Any], settings: StageSettings) -> None:
        self._function = function
        if isinstance(function, nn.Module) and not isinstance(function, torch.jit.ScriptModule):
            _refuse_recurrent_forward(function, is_declared=bool(settings.per))

    def initial_state(self, n: int) -> None:
        pass

    def step(self, x: Any, state: None) -> tuple[Any, None]:
        return self._function(x), None


ADAPTERS: list[Any] = [ExplicitState, StateOnSelf, StockRnn, StockCell, Stateless]

_STATE_NAMES = {"h", "hx", "h0", "hc", "hidden", "hidden_state", "state", "states"}


def _takes_state(model: Any) -> bool:
    given_by_name = ("rng", "kv") if takes_kv(model) else ("rng",)
    parameters = [p for p in inspect.signature(model.step).parameters.values() if p.name not in given_by_name]
    return any(p.default is p.empty or p.name in _STATE_NAMES for p in parameters[1:])


def _refuse_recurrent_forward(module: nn.Module, is_declared: bool) -> None:
    """`forward(x, h=None)` would run without an error, and start from a fresh state at every step."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    for other in parameters[1:]:
        is_required = other.default is other.empty and other.kind is other.POSITIONAL_OR_KEYWORD
        if is_required or (other.name in _STATE_NAMES and not is_declared):
            x, h = parameters[0].name, other.name
            raise ModelError(
                f"forward({x}, {h}) takes more than one step's input. If {h} is its state, rename the method to "
                f"step({x}, {h}), return (y, {h}), and add initial_state(n). "
                "If the model reads a whole sequence in one call, wrap it to take only that, and set per: query"
            )
