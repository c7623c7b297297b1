"""How a causal model generates: the stage's `generate:`, over what its checkpoint's `generation_config` says."""

import math
from dataclasses import dataclass
from typing import Any

from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import load_tokenizer

# The entries of a generation_config that are applied, with their keys in `generate:`.
APPLIED = {
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_steps",
}
# The others that change even a greedy generate(), and the values with which they do nothing.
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
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "watermarking_config": None,
}


@dataclass(frozen=True)
class Rules:
    generate: Generate
    """The stage's own, filled in from the checkpoint."""
    stop_tokens: list[int]

    @classmethod
    def of(cls, settings: StageSettings, config: Any, vocabulary: int) -> "Rules":
        """`config` is the generation_config. An entry of it that would change the output, unapplied, is refused."""
        generate, entries = (
            settings.generate or Generate(),
            _entries(config, settings.args.get("generation_config", {})),
        )
        inherited = {key: entries[name] for name, key in APPLIED.items() if getattr(generate, key) is None}
        return cls(generate.model_copy(update=inherited), _stop_tokens(settings, config.eos_token_id, vocabulary))


def _entries(config: Any, overrides: Any) -> dict[str, Any]:
    names = [*APPLIED, *_UNSUPPORTED]
    if not isinstance(overrides, dict) or set(overrides) - set(names):
        raise ModelError(
            f"args.generation_config is a mapping that may set {', '.join(names)}; sampling belongs in generate:"
        )
    entries: dict[str, Any] = {name: getattr(config, name, None) for name in names} | overrides
    for name, neutral in _UNSUPPORTED.items():
        if entries[name] not in (None, neutral):
            raise ModelError(
                f"the model's generation_config sets {name}, which hf: stages do not apply; "
                f"to run without it, give the stage args: {{generation_config: {{{name}: null}}}}"
            )
    penalty = entries["repetition_penalty"]
    if not (penalty is None or (isinstance(penalty, int | float) and 0 < penalty < math.inf)):
        raise ModelError(f"repetition_penalty must be a number above 0, not {penalty!r}")
    for name in ("no_repeat_ngram_size", "min_new_tokens"):
        if not (entries[name] is None or (type(entries[name]) is int and entries[name] >= 0)):
            raise ModelError(f"{name} must be a whole number, 0 or more, not {entries[name]!r}")
    return entries


def _stop_tokens(settings: StageSettings, end_of_text: int | list[int] | None, vocabulary: int) -> list[int]:
    generate = settings.generate or Generate()
    tokens = generate.stop_tokens
    if tokens is None:
        tokens = [end_of_text] if isinstance(end_of_text, int) else list(end_of_text or [])
    elif outside := [token for token in tokens if not 0 <= token < vocabulary]:
        raise ModelError(f"generate.stop has {outside[0]}, and the model's token ids run from 0 to {vocabulary - 1}")
    if not generate.stop_strings:
        return tokens
    # A special token leaves no text in which a stop string could be found, so its name stands for the token.
    tokenizer = load_tokenizer(settings)
    named = {tokenizer.get_vocab().get(stop) for stop in generate.stop_strings} - {None}
    return [*tokens, *(token for token in named if not tokenizer.decode([token], skip_special_tokens=True))]
