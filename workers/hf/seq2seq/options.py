"""How an encoder-decoder generates: its `generation_config`, under `args.generation_config`, under `generate:`."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from stepline.ipc.layout import Layout
from stepline.ipc.settings import HF_MAX_STEPS, MOST_BEAMS, Generate, StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import load_tokenizer

# What is followed, with the value that transformers takes where there is none.
_FOLLOWED: dict[str, Any] = {
    **dict.fromkeys(("decoder_start_token_id", "bos_token_id", "eos_token_id", "max_length", "max_new_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "min_new_tokens")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **{"num_beams": 1, "length_penalty": 1.0, "early_stopping": False, "renormalize_logits": False},
    **{"min_length": 0, "no_repeat_ngram_size": 0, "repetition_penalty": 1.0},
    **{"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0},
}
# What is refused, unless it is unset or has this value.
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("constraints", "force_words_ids", "sequence_bias", "stop_strings", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "max_time", "min_p", "top_h")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "diversity_penalty", "token_healing"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "remove_invalid_values"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences"), 1),
}
_SAMPLING = ("temperature", "top_k", "top_p")
# The keys of `generate:` that stand for a setting of transformers.
_KEYS = {
    **{key: key for key in (*_SAMPLING, "repetition_penalty", "no_repeat_ngram_size")},
    **{"max_steps": "max_new_tokens", "min_steps": "min_new_tokens", "stop": "eos_token_id", "beams": "num_beams"},
}


@dataclass(frozen=True)
class Options:
    """Lengths count the decoder's tokens, its prompt included, as in transformers."""

    prompt: tuple[int, ...]
    """The decoder's first tokens, which are no part of the output."""
    max_steps: int
    stop: tuple[int, ...]
    min_length: int
    first_token: int | None
    last_token: int | None
    """Forced at the last step that a query may take."""
    banned: tuple[int, ...]
    banned_first: tuple[int, ...]
    banned_sequences: tuple[tuple[int, ...], ...]
    no_repeat_ngram_size: int
    repetition_penalty: float
    beams: int
    length_penalty: float
    early_stopping: bool | str
    renormalizes: bool
    sampling: Generate | None
    logprobs: bool = False

    @property
    def capacity(self) -> int:
        return len(self.prompt) + self.max_steps

    @property
    def gives(self) -> Layout:
        return Layout.parse({"token": "int64", "logprob": "float32"} if self.logprobs else "int64")


def generation_settings(
    settings: StageSettings, config: Any, keys: Collection[str], more: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The settings that are followed, by transformers' names. The kind of model has further `keys` and `more` names."""
    followed, overrides = _FOLLOWED | (more or {}), settings.args.get("generation_config", {})
    if not isinstance(overrides, dict) or set(overrides) - {*followed, *_REFUSED}:
        raise ModelError(f"args.generation_config is a mapping that may set {', '.join(sorted(followed))}")
    for name, neutral in _REFUSED.items():
        if overrides.get(name, getattr(config, name, None)) not in (None, neutral):
            raise ModelError(
                f"the model's generation_config sets {name}, which hf: stages do not apply; "
                f"to run without it, give the stage args: {{generation_config: {{{name}: null}}}}"
            )
    values = {name: overrides.get(name, getattr(config, name, None)) for name in followed}
    values |= {name: default for name, default in followed.items() if values[name] is None}
    if "max_length" in overrides and "max_new_tokens" not in overrides:
        values["max_new_tokens"] = None

    given = {key: value for key, value in settings.generate or () if value is not None and value is not False}
    for key, value in given.items():
        is_text = any(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))
        if key not in keys and (key not in _KEYS or is_text):
            raise ModelError(f"generate.{key} cannot be {value!r} for {settings.model}; remove it")
    if any(key in given for key in _SAMPLING):
        values |= {"do_sample": given.get("temperature") != 0, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    values |= {_KEYS[key]: value for key, value in given.items() if key in _KEYS}
    if values["do_sample"] and values["num_beams"] != 1:
        raise ModelError(
            f"{settings.model} would sample and search with {values['num_beams']} beams, and a stage does only one; "
            "under generate, set beams: 1 to sample, or temperature: 0 to search"
        )
    return values


def text_options(settings: StageSettings, model: Any) -> tuple[Options, dict[str, Any]]:
    """The options of a model of text, and the settings that they come from."""
    values = generation_settings(settings, model.generation_config, ("language", "source_language", "n", "logprobs"))
    if language := settings.generate and settings.generate.language:
        values["forced_bos_token_id"] = language_token(settings, load_tokenizer(settings), language)
    start = values["bos_token_id"] if values["decoder_start_token_id"] is None else values["decoder_start_token_id"]
    if not isinstance(start, int):
        raise ModelError(f"{settings.model} has no decoder_start_token_id; set one in args.generation_config")
    positions = getattr(model.config, "max_position_embeddings", math.inf)
    if values["max_new_tokens"] is None:
        values["max_new_tokens"] = min((values["max_length"] or 1 + HF_MAX_STEPS) - 1, positions)
    options = options_from(values, (start,), positions, len(model.get_output_embeddings().weight))
    if (logprobs := bool(settings.generate and settings.generate.logprobs)) and options.beams > 1:
        raise ModelError(f"logprobs needs beams: 1, and {settings.model} would search with {options.beams}; set that")
    return replace(options, logprobs=logprobs), values


def language_token(settings: StageSettings, tokenizer: Any, language: str) -> int:
    """The token that names a language: NLLB's `deu_Latn`, mBART's `de_DE` or M2M100's `__de__`."""
    for token in (f"__{language}__", language):
        number = tokenizer.convert_tokens_to_ids(token)
        if "_" in token and number not in (None, tokenizer.unk_token_id):
            return number
    raise ModelError(
        f"{settings.model} has no token for the language {language!r}. NLLB's look like deu_Latn, mBART's like de_DE "
        "and M2M100's like de; T5 and Marian are told through prompt"
    )


def options_from(values: dict[str, Any], prompt: tuple[int, ...], positions: float, vocabulary: int) -> Options:
    """`positions` is the most tokens that the decoder can read."""
    most, beams, stop = positions + 1 - len(prompt), values["num_beams"], _tokens(values["eos_token_id"])
    words = [tuple(word) for word in values["bad_words_ids"] or () if len(word) > 1 or word[0] not in stop]
    if not 0 < values["max_new_tokens"] <= most:
        raise ModelError(
            f"max_steps is {values['max_new_tokens']}, and the decoder has room for 1 to {most}; change it"
        )
    if not (isinstance(beams, int) and 0 < beams <= MOST_BEAMS):
        raise ModelError(f"num_beams is {beams!r}, and a stage runs 1 to {MOST_BEAMS}; set beams under generate")
    if not values["repetition_penalty"] > 0:
        raise ModelError(f"repetition_penalty must be a number above 0, not {values['repetition_penalty']!r}")
    if len(last := _tokens(values["forced_eos_token_id"])) > 1:
        raise ModelError("forced_eos_token_id has several tokens; keep one, in args.generation_config")
    named = (
        prompt[0],
        *stop,
        *last,
        *_tokens(values["forced_bos_token_id"]),
        *(each for word in words for each in word),
    )
    if outside := [token for token in named if not 0 <= token < vocabulary]:
        raise ModelError(f"its settings name the token {outside[0]}, and its ids run from 0 to {vocabulary - 1}")

    def known(name: str) -> tuple[int, ...]:
        return tuple(token for token in _tokens(values[name]) if 0 <= token < vocabulary)

    sampling = {name: values[name] or None for name in _SAMPLING} | ({"top_p": None} if values["top_p"] >= 1 else {})
    return Options(
        prompt=prompt,
        max_steps=values["max_new_tokens"],
        stop=stop,
        min_length=values["min_length"] if values["min_new_tokens"] is None else len(prompt) + values["min_new_tokens"],
        first_token=values["forced_bos_token_id"],
        last_token=last[0] if last else None,
        banned=(*known("suppress_tokens"), *(word[0] for word in words if len(word) == 1)),
        banned_first=known("begin_suppress_tokens"),
        banned_sequences=tuple(word for word in words if len(word) > 1),
        no_repeat_ngram_size=values["no_repeat_ngram_size"],
        repetition_penalty=values["repetition_penalty"],
        beams=beams,
        length_penalty=values["length_penalty"],
        early_stopping=values["early_stopping"],
        renormalizes=values["renormalize_logits"],
        sampling=Generate(**sampling) if values["do_sample"] else None,
    )


def _tokens(given: int | list[int] | None) -> tuple[int, ...]:
    return (given,) if isinstance(given, int) else tuple(given or ())
