"""Cuts audio into windows at its pauses, and joins their transcripts."""

import io
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.audio import MAX_SAMPLES, read_audio, resample, to_mono
from stepline.workers.hf.checkpoint import load_config, load_generation_config, load_tokenizer
from stepline.workers.hf.whisper.options import FRAME, FRAMES_PER_POSITION, RATE, language_tokens, window_frames
from stepline.workers.parts import Part, Parts

_RATES = range(1000, 768001)
# A file's bytes may come from a server's client, and a few of them can hold hours of silence.
_MOST_UPLOADED_SAMPLES = 2**28
# A window that never gets louder than this, 80 dB below full scale, is not given to the model.
_SILENT_POWER = 1e-8
# Audio that gets 30 dB above full scale has the scale of integers, and Whisper would make up words for it.
_LOUDEST_POWER = 1e3
# In speech, some band is at times this much louder than usual, over so many frames.
_BANDS, _SWELL, _SYLLABLE = 8, 2.2, 10
# A pause is the quietest stretch of this many frames. One with at most this many times its power is as good.
_PAUSE_FRAMES, _AS_QUIET = 30, 1.5
# A silence is at least this many syllables long, and so many frames of it stay with the speech that follows.
_SILENCE_SYLLABLES, _MARGIN = 50, 30
# The power of noise varies by up to this factor. Whatever lies that far below the loudest sound may vary freely.
_NOISE_RANGE, _FAINT = 10, 1e-4
_TAKES = "Whisper takes an audio file's path or bytes, (samples, rate), or samples at 16 kHz"


class SpeechCodec:
    takes_paths = True

    def __init__(self, settings: StageSettings) -> None:
        self._tokenizer, config = load_tokenizer(settings), load_generation_config(settings)
        self._frames = window_frames(settings, load_config(settings))
        self._timestamps = bool(settings.generate and settings.generate.timestamps)
        self._first_timestamp = getattr(config, "no_timestamps_token_id", 0) + 1
        self._languages = {token: code for code, token in language_tokens(config).items()}

    def encode(self, value: Any) -> Parts:
        """Each window as frames, `float32[T, FRAME]`. A silent one has none."""
        samples = _samples(value)
        frames = (np.pad(samples, (0, -len(samples) % FRAME)) if len(samples) % FRAME else samples).reshape(-1, FRAME)
        power = np.einsum("ij,ij->i", frames, frames) / FRAME
        if not np.isfinite(power).all():
            raise ValueError("the audio has NaN or infinity")
        if power.max(initial=0) > _LOUDEST_POWER:
            peak = np.abs(frames).max()
            raise ValueError(f"the samples reach {peak:.0f}, and floats should lie between -1 and 1; scale them")
        parts, is_quiet = [], _quiet_syllables(power, _FAINT)
        for start, end in _windows_after_silences(power, self._frames):
            swell = _NOISE_RANGE if is_quiet[start // _SYLLABLE : end // _SYLLABLE].all() else _SWELL
            is_heard = _may_be_speech(frames[start:end], power[start:end], swell)
            seconds = start * FRAME / RATE, min(end * FRAME, len(samples)) / RATE
            parts.append(Part(frames[start : end if is_heard else start], note=seconds))
        return Parts(parts, length=len(frames))

    def decode(self, steps: Tensor, seconds: tuple[float, float] = (0.0, 30.0)) -> Any:
        """One window's value. `seconds` says where it lies in the audio."""
        tokens = steps.tolist()
        if not self._timestamps:
            return self._text(tokens)
        language = self._languages.get(tokens[0], "en") if tokens else None
        segments, start = list[dict[str, Any]](), seconds[0]
        for is_time, group in groupby(tokens, lambda token: token >= self._first_timestamp):
            if not is_time:
                if (text := self._text(list(group))).strip():
                    segments.append({"start": start, "end": None, "text": text})
                continue
            offsets = [(token - self._first_timestamp) * FRAMES_PER_POSITION * FRAME / RATE for token in group]
            end, start = (round(min(seconds[0] + offset, seconds[1]), 2) for offset in (offsets[0], offsets[-1]))
            if segments and segments[-1]["end"] is None:
                segments[-1]["end"] = end
        if segments and segments[-1]["end"] is None:
            segments[-1]["end"] = round(seconds[1], 2)
        return {"text": "".join(each["text"] for each in segments), "language": language, "segments": segments}

    def join(self, values: list[Any]) -> Any:
        if not self._timestamps:
            return _joined(values)
        shares = Counter[str]()
        for value in values:
            shares[value["language"]] += len(value["text"])
        return {
            "text": _joined([value["text"] for value in values]),
            "language": max(+shares, key=shares.__getitem__, default=None),
            "segments": [each | {"text": each["text"].strip()} for value in values for each in value["segments"]],
        }

    def _text(self, tokens: list[int]) -> str:
        kept = [token for token in tokens if token < self._first_timestamp]
        return self._tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _joined(texts: list[str]) -> str:
    """Whisper starts a text with a space only in some languages. Within Chinese and Japanese, none is added."""

    def is_wide(text: str) -> bool:
        return unicodedata.east_asian_width(next(filter(str.isalnum, text), "。")) == "W"

    pieces = []
    for before, text in pairwise(["", *filter(None, texts)]):
        is_set = before[-1:].isspace() or text[0].isspace() or (is_wide(before[::-1]) and is_wide(text))
        pieces.append(text if is_set else f" {text}")
    return "".join(pieces).strip()


def _by_syllable(powers: np.ndarray) -> np.ndarray:
    """The mean over the frames of each whole syllable."""
    return powers[: len(powers) // _SYLLABLE * _SYLLABLE].reshape(-1, _SYLLABLE, *powers.shape[1:]).mean(1)


def _quiet_syllables(power: np.ndarray, faint: float) -> np.ndarray:
    """Whether each syllable's time lies in a long silence, which may hold sound up to `faint` times the loudest."""
    syllables = _by_syllable(power)
    loudest = syllables.max(initial=0)
    ceiling = loudest / _NOISE_RANGE + _SILENT_POWER
    if bytes(_SILENCE_SYLLABLES) not in (syllables > ceiling).tobytes():  # Most audio is spared the rest.
        return np.zeros(len(syllables), bool)
    stretches = sliding_window_view(syllables, _SILENCE_SYLLABLES)
    noise = np.maximum(_NOISE_RANGE * stretches.min(1), faint * loudest) + _SILENT_POWER
    return np.convolve(stretches.max(1) <= noise.clip(max=ceiling), np.ones(_SILENCE_SYLLABLES)) > 0


def _windows_after_silences(power: np.ndarray, most: int) -> Iterator[tuple[int, int]]:
    """As `windows`, but a new one starts as a long silence ends.

    Whisper misplaces speech that follows a silence in its window, and may lose it or mistake its language. The silence
    stays with the speech before it, since Whisper makes up words for noise that stands alone.
    """
    # Faint sound may be noise within a silence, or speech that Whisper would miss in a window with louder speech.
    is_quiet = np.stack([_quiet_syllables(power, faint) for faint in (_FAINT, 0)], 1)
    onsets = (is_quiet[:-3] & ~is_quiet[1:-2] & ~is_quiet[3:]).any(1).nonzero()[0] + 1  # A mere click starts none.
    onsets = onsets[np.diff(onsets, prepend=0) >= _SILENCE_SYLLABLES]
    for start, end in pairwise([0, *(onsets * _SYLLABLE - _MARGIN).tolist(), len(power)]):
        for first, last in windows(power[start:end], most):
            yield start + first, start + last


def windows(power: np.ndarray, most: int) -> Iterator[tuple[int, int]]:
    """The frames at which each window starts and ends. It ends in the middle of the last pause of its last third."""
    start, pause = 0, min(_PAUSE_FRAMES, most // 10)
    while len(power) - start > most:
        first = start + most * 2 // 3
        latest = min(start + most, len(power) - most // 10)  # Whisper makes little of a last scrap.
        stretches = np.convolve(power[first:latest], np.ones(pause), "valid")
        is_quiet = stretches <= _AS_QUIET * stretches.min() + pause * _SILENT_POWER
        last = is_quiet.nonzero()[0][-1]
        earliest = (~is_quiet[:last]).nonzero()[0].max(initial=-1) + 1
        # Sound that never pauses is cut as late as it can be.
        end = int(first + ((earliest + last) // 2 if earliest else last) + pause // 2)
        yield start, end
        start = end
    yield start, len(power)


def _may_be_speech(frames: np.ndarray, power: np.ndarray, swell: float) -> bool:
    """Whisper makes up words for silence, and for a hiss or a hum, which is steady in every band of frequencies."""

    def swells(powers: np.ndarray) -> bool:
        syllables = _by_syllable(powers)
        return bool((syllables.max(0) > swell * np.quantile(syllables, 1 / 4, axis=0) + _SILENT_POWER).any())

    if power.max(initial=0) <= _SILENT_POWER:
        return False
    if len(frames) < 10 * _SYLLABLE or swells(power):
        return True
    spectra = np.abs(np.fft.rfft(frames * np.hanning(FRAME))[:, 1:]) ** 2 / FRAME**2
    return swells(spectra.reshape(len(frames), _BANDS, -1).sum(2))


def _samples(value: Any) -> np.ndarray:
    """Mono float32 at `RATE`."""
    rate, most = RATE, MAX_SAMPLES
    if isinstance(value, bytes):
        most = _MOST_UPLOADED_SAMPLES
        value = read_audio(io.BytesIO(value), most)
    if isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys():  # As a dataset has it.
        value = value["array"], value["sampling_rate"]
    if isinstance(value, str | os.PathLike):
        value = read_audio(value)
    if isinstance(value, tuple | list) and len(value) == 2 and np.ndim(value[0]):
        value, rate = value
        if not (isinstance(rate, Integral | float) and rate in _RATES):
            raise ValueError(f"{_TAKES}; a rate is a whole number from {_RATES[0]} to {_RATES[-1]}, not {rate!r:.40}")
    if isinstance(value, Tensor):
        value = value.detach().cpu().float() if value.is_floating_point() else value.cpu()
    samples = np.asarray(value)
    if samples.dtype.name == "int16":
        samples = samples / np.float32(2**15)
    if samples.ndim == 2 and 0 < min(samples.shape) <= 8 and samples.dtype.kind == "f":
        samples = to_mono(samples.T if np.argmin(samples.shape) == 0 else samples)
    # JSON writes silence as whole numbers. Louder ones would have a scale that nothing states.
    is_scaled = samples.dtype.kind == "f" or (samples.dtype.kind in "iu" and np.abs(samples).max(initial=0) <= 1)
    if samples.ndim != 1 or not is_scaled:
        found = f"{samples.dtype}{list(samples.shape)}" if samples.ndim else type(value).__name__
        raise ValueError(f"{_TAKES}, as floats or int16, and it got {found}")
    if len(samples) * RATE > most * rate:
        raise ValueError(f"the audio is over {most // RATE // 3600} hours long; split it")
    return resample(samples, int(rate), RATE)
