"""From a causal model's logits to its next output, with the state that this takes for each query."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.workers.hf import sampling
from stepline.workers.hf.rules import Rules
from stepline.workers.hf.stops import STOPPED
from stepline.workers.models.kinds import Cursor
from stepline.workers.models.rng import Rng
from stepline.workers.values import State, Value


class Sampler:
    """A row's state has only what the rules need.

    That is its tokens so far as `history`, the position of its prompt's last token as `prompt_end`, its row of the
    table of stop strings as `stop`, and under its own name each of the `own_keys`, in which queries differ.
    """

    def __init__(
        self,
        rules: Rules,
        own_keys: list[str],
        capacity: int,
        stop_table: np.ndarray | None,
        device: torch.device,
        fused: bool,
    ) -> None:
        self._generate, self._capacity, self._device, self._fused = rules.generate, capacity, device, fused
        self._stop_tokens, self._own_keys = rules.stop_tokens, own_keys
        self._stop_table = None if stop_table is None else torch.from_numpy(stop_table).to(device)
        self._penalizes = self._generate.repetition_penalty not in (None, 1)

    def initial_state(self, n: int, context: dict[str, Tensor]) -> State:
        state = {key: context[key] for key in self._own_keys}
        if self._penalizes or self._generate.no_repeat_ngram_size:
            state["history"] = torch.zeros(n, self._capacity, dtype=torch.int32, device=self._device)
        if self._generate.min_steps:
            state["prompt_end"] = torch.zeros(n, dtype=torch.int64, device=self._device)
        if self._stop_table is not None:
            state["stop"] = torch.ones(n, dtype=torch.int64, device=self._device)
        return state

    def after_prompts(
        self, prompts: Tensor, lengths: Tensor, logits: Tensor, state: State, cursor: Cursor
    ) -> tuple[Value, State]:
        """The first output for prompts of int64[n, T], and the new state."""
        if "history" in state:
            state = state | {"history": state["history"].slice_scatter(prompts.int(), 1, 0, prompts.shape[1])}
        return self._choose(logits, state, cursor._replace(positions=lengths - 1), lengths < 0)

    def after_step(
        self, x: Tensor, logits: Tensor, state: State, cursor: Cursor, fed_back: Tensor | None
    ) -> tuple[Value, State]:
        """The output that follows the tokens `x`, `[n, steps]`. Rows that are not `fed_back` are in their prompt."""
        cursor = cursor._replace(positions=cursor.positions.clamp(max=self._capacity - 1))  # An idle row counts on.
        if "history" in state:
            places = (cursor.positions[:, None] + torch.arange(1 - x.shape[1], 1, device=x.device)).clamp(min=0)
            state = state | {"history": state["history"].scatter(1, places, x.int())}
        return self._choose(logits, state, cursor, x[:, 0] >= 0 if fed_back is None else fed_back)

    def has_stopped(self, state: State) -> Tensor:
        """Whether the newest output completes a stop string."""
        return state["stop"] == STOPPED

    def _choose(self, logits: Tensor, state: State, cursor: Cursor, fed_back: Tensor) -> tuple[Value, State]:
        generate, positions, state, scores = self._generate, cursor.positions, dict(state), logits
        if self._penalizes:
            penalty: Any = state.get("repetition_penalty", generate.repetition_penalty)
            scores = sampling.penalize(scores, state["history"], positions, penalty)
        if generate.no_repeat_ngram_size:
            scores = sampling.ban_repeats(scores, state["history"], positions, generate.no_repeat_ngram_size)
        if generate.min_steps:
            state["prompt_end"] = state["prompt_end"].where(fed_back, positions)
            is_early, scores = positions - state["prompt_end"] < generate.min_steps, scores.clone()
            for token in self._stop_tokens:
                scores[:, token : token + 1].masked_fill_(is_early[:, None], -math.inf)

        # The first output draws at position 0, however its prompt was read.
        rng = Rng(cursor.keys, positions * fed_back)
        tokens = sampling.choose(scores, generate, rng, self._fused, **{key: state[key] for key in self._own_keys})
        if self._stop_table is not None:
            state["stop"] = self._stop_table[state["stop"].where(fed_back, 1), tokens].long()
        if not generate.logprobs:
            return tokens, state
        logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
        return {"token": tokens, "logprob": logprobs}, state
