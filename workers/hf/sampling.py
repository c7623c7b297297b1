"""Choosing the next token from the logits."""

import math
from typing import Any

import torch
from torch import Tensor

from stepline.ipc.settings import Generate
from stepline.workers.errors import ModelError
from stepline.workers.models.rng import Rng

# Settings of a checkpoint that change even a greedy generate(), and the values with which they do nothing.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "watermarking_config": None,
}


def repetition_penalty(config: Any, overrides: Any) -> float:
    """The one setting of a generation_config that is applied. Any other that would change the output is refused."""
    names = ["repetition_penalty", *_UNSUPPORTED]
    if not isinstance(overrides, dict) or set(overrides) - set(names):
        raise ModelError(
            f"args.generation_config is a mapping that may set {', '.join(names)}; sampling belongs in generate:"
        )
    values = {name: getattr(config, name, None) for name in names} | overrides
    for name, neutral in _UNSUPPORTED.items():
        if values[name] not in (None, neutral):
            raise ModelError(
                f"the model's generation_config sets {name}, which hf: stages do not apply; "
                f"to run without it, give the stage args: {{generation_config: {{{name}: null}}}}"
            )
    penalty = 1 if values["repetition_penalty"] is None else values["repetition_penalty"]
    if not isinstance(penalty, int | float) or not 0 < penalty < math.inf:
        raise ModelError(f"repetition_penalty must be a number above 0, not {penalty!r}")
    return penalty


def stop_tokens(generate: Generate, config: Any, vocabulary: int) -> list[int]:
    given = config.eos_token_id if generate.stop is None else generate.stop
    tokens = [given] if isinstance(given, int) else list(given or [])
    if generate.stop is not None and (outside := [token for token in tokens if not 0 <= token < vocabulary]):
        raise ModelError(f"generate.stop has {outside[0]}, and the model's token ids run from 0 to {vocabulary - 1}")
    return tokens


def penalize(logits: Tensor, history: Tensor, positions: Tensor, penalty: float) -> Tensor:
    """Lower the logits of the tokens in history: [n, capacity], which is stale past each row's position."""
    stale = torch.arange(history.shape[1], device=history.device) > positions[:, None]
    seen = torch.where(stale, history[:, :1], history)
    scores = logits.gather(1, seen).float()
    return logits.float().scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))


def choose(logits: Tensor, generate: Generate, rng: Rng) -> Tensor:
    """Greedy, unless the stage asks for temperature, top_k or top_p; they apply in that order."""
    if generate.temperature == 0 or (generate.temperature, generate.top_k, generate.top_p) == (None, None, None):
        return logits.argmax(-1)
    # With the best logit at 0, no temperature is small enough to overflow.
    temperature = max(generate.temperature or 1.0, torch.finfo(torch.float32).tiny)
    logits = (logits.float() - logits.amax(-1, keepdim=True)) / temperature
    if generate.top_k or generate.top_p:
        logits = logits.masked_fill(logits < _lowest_kept(logits, generate), -math.inf)
    # Drawn in the vocabulary's order: in order of rank, rounding that swaps two near ties would swap their draws.
    return rng.categorical(logits)


def _lowest_kept(logits: Tensor, generate: Generate) -> Tensor:
    if generate.top_k and generate.top_k < logits.shape[1]:
        ranked = logits.topk(generate.top_k).values
    else:
        ranked = logits.sort(descending=True).values
    if generate.top_p is None:
        return ranked[:, -1:]
    short_of_it = ranked.softmax(-1).cumsum(-1)[:, :-1] < generate.top_p
    return ranked.gather(1, short_of_it.sum(-1, keepdim=True))
