"""What Whisper is asked to do, and the tokens that say so."""

from dataclasses import dataclass
from typing import Any

from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import load_tokenizer
from stepline.workers.hf.seq2seq.options import Options, generation_settings, options_from

RATE, FRAME = 16000, 160
"""Samples in a second, and in a step of input."""
FRAMES_PER_POSITION = 2
"""A position of the encoder is also the unit of a timestamp."""
DETECT = -2
"""Stands in the prompt for the language that the model chooses."""

# transformers' names. A window that repeats itself compresses twice as well as speech does, and more.
_THRESHOLDS = {"compression_ratio_threshold": 2.0, "no_speech_threshold": 0.6, "logprob_threshold": -1.0}
_STRAY_TOKENS = ("Ġyou", "ĠYou", "ĠThank", ".", "Ġ.")  # Ġ is a space.
_OF_THE_CHECKPOINT = dict.fromkeys(("max_initial_timestamp_index", "language", "task"))


@dataclass(frozen=True)
class Speech:
    languages: dict[str, int]
    """Each language's token, by its code. Empty for a model of English alone."""
    end: int
    """The tokens of text come before this one."""
    no_timestamps: int
    """The token before it stands for no speech, and those after it are timestamps."""
    timestamps: bool
    latest_first_timestamp: int | None
    stray_tokens: frozenset[int]
    """Those of the words that Whisper makes of noise. A text with no others is dropped on less evidence."""
    compression_ratio_threshold: float | None
    no_speech_threshold: float | None
    logprob_threshold: float | None


def language_tokens(config: Any) -> dict[str, int]:
    """`config` is the generation config."""
    tokens = getattr(config, "lang_to_id", None) if getattr(config, "is_multilingual", True) else None
    return {name.strip("<|>"): token for name, token in (tokens or {}).items()}


def window_frames(settings: StageSettings, config: Any) -> int:
    """The longest window: 30 seconds, unless `max_input` is shorter."""
    most = config.max_source_positions * FRAMES_PER_POSITION
    if not most // 10 <= (settings.max_input or most) <= most:
        raise ModelError(f"max_input is a window's length in frames of 10 ms; give it {most // 10} to {most}")
    return settings.max_input or most


def speech_options(settings: StageSettings, model: Any) -> tuple[Options, Speech, dict[str, Any]]:
    """How the decoder generates, what is special to speech, and the settings of `generate()` that say the same."""
    config, generate = model.generation_config, settings.generate or Generate()
    if not hasattr(config, "no_timestamps_token_id"):
        raise ModelError(
            f"{settings.model} has no generation_config.json with Whisper's tokens; copy in that of its base model"
        )
    if generate.stop is not None:
        raise ModelError("generate.stop does not apply to Whisper; remove it")
    values = generation_settings(settings, config, ("language", "task", "timestamps"), _THRESHOLDS | _OF_THE_CHECKPOINT)
    if values["do_sample"]:
        raise ModelError("Whisper samples only to try a window again; remove temperature, top_k and top_p")
    overrides = settings.args.get("generation_config", {})
    thresholds = {name: overrides.get(name, values.pop(name)) for name in _THRESHOLDS}
    latest, language, task = map(values.pop, _OF_THE_CHECKPOINT)

    languages, prompt = language_tokens(config), [values["decoder_start_token_id"]]
    if languages:
        # Checkpoints that were tuned for one language used to say so in this way.
        forced = dict(getattr(config, "forced_decoder_ids", None) or ())
        language, task = generate.language or language, generate.task or task
        if language or task or forced.get(1) not in languages.values():
            forced = {1: DETECT, 2: forced.get(2) if not (language or task) else None}
        prompt.append(languages[_code(settings, language, languages)] if language else forced[1])
        is_task = forced.get(2) in config.task_to_id.values()
        prompt.append(forced[2] if is_task else config.task_to_id[task or "transcribe"])
    elif generate.task == "translate" or (generate.language or "en").lower() not in ("en", "english"):
        raise ModelError(f"{settings.model} knows only English; remove language and task, or use a multilingual model")
    prompt += [] if generate.timestamps else [config.no_timestamps_token_id]

    positions = model.config.max_target_positions - 1  # transformers counts the last token too, which is never read.
    if values["max_new_tokens"] is None:
        values["max_new_tokens"] = min(values["max_length"] or positions, positions + 1 - len(prompt))
    options = options_from(values, tuple(prompt), positions, model.config.vocab_size)
    vocabulary = load_tokenizer(settings).get_vocab()
    stray = frozenset(vocabulary[token] for token in _STRAY_TOKENS if token in vocabulary)
    end, timestamps = options.stop[0], bool(generate.timestamps)
    speech = Speech(languages, end, config.no_timestamps_token_id, timestamps, latest, stray, **thresholds)
    return options, speech, values


def _code(settings: StageSettings, language: str, languages: dict[str, int]) -> str:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = language.lower().strip("<|>")
    if (code := TO_LANGUAGE_CODE.get(name, name)) not in languages:
        raise ModelError(f"{settings.model} has no language {language!r}; it knows {', '.join(sorted(languages))}")
    return code
