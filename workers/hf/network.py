"""transformers' own modules as a step model, with our attention in place of theirs.

Each token is a row of its own, and a sequence of one. Only attention and recurrent state join it to the tokens before,
so the same call serves a step of many queries and prompts that lie end to end.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from stepline.workers.hf.recurrent import RecurrentState
from stepline.workers.models.kv import AttentionLayer, StepKV
from stepline.workers.values import State

ATTENTION = "stepline"
"""The name of our attention in transformers, which builds no mask for it."""

_attention = ContextVar[Callable[..., Tensor]]("attention")


def attention_hook(module: nn.Module, *args: Any, **options: Any) -> tuple[Tensor, None]:
    return _attention.get()(*args, **options), None


transformers.AttentionInterface.register(ATTENTION, attention_hook)


@contextmanager
def attending(function: Callable[..., Tensor]) -> Iterator[None]:
    """Inside, each layer calls `function(q, k, v, mask, **options)`. Not all models would hand on an argument."""
    token = _attention.set(function)
    try:
        yield
    finally:
        _attention.reset(token)


class Network(nn.Module):
    """A causal model in two parts, since most tokens of a prompt need no logits."""

    def __init__(
        self, model: Any, body: nn.Module, output: type, layers: list[AttentionLayer], recurrent: RecurrentState | None
    ) -> None:
        """`body` is the module of `model` that gives hidden states, in an `output`."""
        super().__init__()
        self.model, self._body, self._output = model, body, output
        self.layers, self.recurrent = layers, recurrent
        model.set_attn_implementation(ATTENTION)

    def initial_state(self, n: int) -> State:
        return self.recurrent.zeros(n) if self.recurrent else {}

    def step(self, x: Tensor, state: State, kv: StepKV) -> tuple[Tensor, State]:
        """The hidden states after the tokens `x`."""
        layers = iter(self.layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:  # [n, heads, 1, width]
            layer = next(layers)
            # Latent attention has narrower values than keys.
            padded = (
                each if each.shape[3] == layer.width else functional.pad(each, (0, layer.width - each.shape[3]))
                for each in (q, k, v)
            )
            mixed = kv.attend_as(layer, *(each[:, :, 0] for each in padded))[:, None]
            return mixed if v.shape[3] == layer.width else mixed[..., : v.shape[3]].contiguous()

        cache = self.recurrent.cache(state) if self.recurrent else None
        with attending(attend):
            hidden = call_body(self._body, x[:, None], kv.position[:, None], cache)
        return hidden[:, 0], self.recurrent.read(cache) if self.recurrent else {}

    def logits(self, hidden: Tensor) -> Tensor:
        """All that the model's own forward does after its body, which may scale or cap the logits."""
        self._body.forward = lambda *_, **__: self._output(last_hidden_state=hidden[:, None])
        try:
            return self.model(input_ids=hidden.new_zeros(len(hidden), 1, dtype=torch.int64)).logits[:, 0]
        finally:
            del self._body.forward


def call_body(body: nn.Module, tokens: Tensor, positions: Tensor, cache: Any) -> Tensor:
    given = {} if cache is None else {_cache_argument(type(body).forward): cache}
    return body(input_ids=tokens, position_ids=positions, use_cache=cache is not None, **given)[0]


@functools.cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    """Its name depends on the model, and on the version of transformers."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
