"""The plain loop of an `hf:` stage: transformers' own `generate`, on one prompt at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.hf.checkpoint import limits, load_config, load_model
from stepline.workers.models.rng import Rng, stage_keys
from stepline.workers.values import Value

Steer = Callable[[int, int, Tensor, float | None], int]
"""Given the step, the chosen token, the logits and a sampled token's uniform draw, returns the token to go on with."""


class PlainGeneration:
    """Called as a `PlainLoop` is."""

    def __init__(self, settings: StageSettings, index: int, device: torch.device) -> None:
        self._settings, self._index = settings, index
        self._generate = generate = settings.generate or Generate()
        self._capacity = limits(settings, load_config(settings)).capacity
        self._model = load_model(settings).to(device)
        self.dtype: torch.dtype = self._model.dtype
        self.truncated = False
        self.steer: Steer | None = None

        config = self._model.generation_config
        stop = config.eos_token_id if generate.stop is None else generate.stop
        self.stop_tokens: list[int] = [stop] if isinstance(stop, int) else list(stop or [])
        # Sampling is the stage's to set, whatever the checkpoint suggests.
        greedy = dict.fromkeys(("temperature", "top_k", "top_p", "max_length"), None) | {"do_sample": False}
        ends = {"eos_token_id": self.stop_tokens or None, "pad_token_id": 0, "num_beams": 1}
        vars(config).update({**settings.args.get("generation_config", {}), **greedy, **ends})

        wanted: tuple[tuple[Any, Any], ...] = (
            (transformers.TemperatureLogitsWarper, generate.temperature),
            (transformers.TopKLogitsWarper, generate.top_k),
            (transformers.TopPLogitsWarper, generate.top_p),
        )
        self._warpers = [kind(value) for kind, value in wanted if value and generate.temperature != 0]

    def outputs(self, xs: list[Any], key: int, context: dict[str, Tensor], max_steps: int | None) -> Iterator[Value]:
        prompt = torch.cat(xs)[None]
        keys = stage_keys(torch.tensor([key]), self._index)

        def choose(tokens: Tensor, logits: Tensor) -> Tensor:
            step, draw = tokens.shape[1] - len(xs), None
            token = logits.argmax(-1)
            if self._warpers:
                for warper in self._warpers:
                    logits = warper(tokens, logits)
                position = torch.tensor([len(xs) + step - 1 if step else 0])
                token, draw = Rng(keys, position).categorical(logits), float(Rng(keys, position).uniform())
            chosen = self.steer(step, int(token), logits[0], draw) if self.steer else int(token)
            return torch.zeros_like(logits).index_fill(1, torch.tensor([chosen]), 1)

        limit = min(filter(None, (self._settings.max_steps, max_steps, max(1, self._capacity - len(xs)))))
        whole = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=limit,
            logits_processor=[choose] if self._warpers or self.steer else [],
        )
        tokens = list(whole[0, len(xs) :, None])
        self.truncated = int(tokens[-1]) not in self.stop_tokens
        tokens = tokens if self.truncated else tokens[:-1]
        yield from tokens[-1:] if self._settings.keep == "last" else tokens
