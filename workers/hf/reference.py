"""The plain loop of an `hf:` stage: transformers' own `generate`, on one prompt at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.hf.checkpoint import limits, load_config, load_model, text_config
from stepline.workers.hf.rules import APPLIED, Rules
from stepline.workers.hf.stops import first_stop
from stepline.workers.hf.text import Text
from stepline.workers.models.rng import Rng, stage_keys
from stepline.workers.values import Value

Steer = Callable[[int, int, Tensor, float | None], int]
"""Given the step, the chosen token, the logits and a sampled token's uniform draw, returns the token to go on with."""


class PlainGeneration:
    """Called as a `PlainLoop` is."""

    def __init__(self, settings: StageSettings, index: int, device: torch.device) -> None:
        self._settings, self._index = settings, index
        self._capacity = limits(settings, load_config(settings)).capacity
        self._model = load_model(settings).to(device)
        self.dtype: torch.dtype = self._model.dtype
        self.truncated = False
        self.steer: Steer | None = None

        config = self._model.generation_config
        rules = Rules.of(settings, config, text_config(self._model.config).vocab_size)
        self._generate, self.stop_tokens = rules.generate, rules.stop_tokens
        self._text = Text(settings) if rules.generate.stop_strings else None
        # Sampling is the stage's to set, whatever the checkpoint suggests.
        greedy = dict.fromkeys(("temperature", "top_k", "top_p", "max_length"), None) | {"do_sample": False}
        ends = {"eos_token_id": self.stop_tokens or None, "pad_token_id": 0, "num_beams": 1}
        vars(config).update({**settings.args.get("generation_config", {}), **greedy, **ends})

    def outputs(self, xs: list[Any], key: int, context: dict[str, Tensor], max_steps: int | None) -> Iterator[Value]:
        generate = self._generate.model_copy(update={name: value.item() for name, value in context.items()})
        prompt, keys = torch.cat(xs)[None], stage_keys(torch.tensor([key]), self._index)
        wanted: tuple[tuple[Any, Any], ...] = (
            (transformers.TemperatureLogitsWarper, generate.temperature),
            (transformers.TopKLogitsWarper, generate.top_k),
            (transformers.TopPLogitsWarper, generate.top_p),
        )
        warpers = [kind(value) for kind, value in wanted if value and generate.temperature != 0]

        def choose(tokens: Tensor, logits: Tensor) -> Tensor:
            step, draw = tokens.shape[1] - len(xs), None
            token = logits.argmax(-1)
            if warpers:
                for warper in warpers:
                    logits = warper(tokens, logits)
                position = torch.tensor([len(xs) + step - 1 if step else 0])
                token, draw = Rng(keys, position).categorical(logits), float(Rng(keys, position).uniform())
            chosen = self.steer(step, int(token), logits[0], draw) if self.steer else int(token)
            return torch.zeros_like(logits).index_fill(1, torch.tensor([chosen]), 1)

        def has_stop_string(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            text = self._text.continuation(tokens[0, len(xs) :].tolist()) if self._text else ""
            return torch.tensor([first_stop(text, generate.stop_strings) is not None])

        vars(self._model.generation_config).update({name: getattr(generate, own) for name, own in APPLIED.items()})
        limit = min(filter(None, (self._settings.max_steps, max_steps, max(1, self._capacity - len(xs)))))
        result = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=limit,
            logits_processor=[choose] if warpers or self.steer else [],
            stopping_criteria=[has_stop_string] if self._text else [],
            return_dict_in_generate=True,
            output_logits=bool(generate.logprobs),
        )
        tokens = result.sequences[0, len(xs) :, None]
        steps: list[Any] = list(tokens)
        if generate.logprobs:
            logprobs = (logits[0].log_softmax(0)[token] for logits, token in zip(result.logits, tokens, strict=True))
            steps = [{"token": token, "logprob": each} for token, each in zip(tokens, logprobs, strict=True)]
        has_stop_token = int(tokens[-1]) in self.stop_tokens
        self.truncated = not (has_stop_token or has_stop_string(result.sequences).item())
        steps = steps[:-1] if has_stop_token else steps
        yield from steps[-1:] if self._settings.keep == "last" else steps
