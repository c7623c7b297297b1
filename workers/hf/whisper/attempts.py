"""What becomes of a window: it is dropped if it is silent, tried again if it loops, and resumed if it stops early."""

import zlib
from collections.abc import Generator

import numpy as np

from stepline.workers.hf.seq2seq.scheduler import Attempt, Attempts, Decoded
from stepline.workers.hf.whisper.options import FRAMES_PER_POSITION, Speech

_RETRIES = 5
# Less audio than this after the last timestamp is not worth another pass.
_FEWEST_FRAMES = 50
# So many tokens must repeat, since "no, no, no" is not a loop.
_FEWEST_REPEATED = 8


def transcribe(speech: Speech, frames: int, max_steps: int) -> Attempts:
    """The window's tokens. With timestamps, that of its language comes first."""
    tokens, language, start, first = list[int](), list[int](), 0, speech.no_timestamps + 1
    while start < frames:
        if len(tokens) == max_steps:
            return language + tokens, True
        decoded = yield from _without_loops(speech, Attempt(max_steps - len(tokens), start))
        if decoded is None:
            break
        language = language or decoded.prompt[1:2] * bool(speech.timestamps and speech.languages)
        own, shift = decoded.tokens, start // FRAMES_PER_POSITION
        # Two timestamps in a row start a segment. If that never ends, Whisper asks to go on from there.
        starts = [i for i in range(1, len(own)) if speech.timestamps and min(own[i - 1], own[i]) >= first]
        is_open = bool(starts) and (own[-1] < first or starts[-1] == len(own) - 1)
        resumed = start + (own[starts[-1] - 1] - first) * FRAMES_PER_POSITION if is_open else frames
        goes_on = start < resumed <= frames - _FEWEST_FRAMES
        tokens += [token + shift * (token >= first) for token in (own[: starts[-1]] if goes_on else own)]
        if not goes_on:
            return language + tokens, decoded.is_truncated
        start = resumed
    return language + tokens, False


def _without_loops(speech: Speech, attempt: Attempt) -> Generator[Attempt, Decoded, Decoded | None]:
    """None if there is no speech. If every try loops, the speech may too, so the first counts if it came to an end."""
    tries = [(yield attempt)]
    if _is_silence(speech, tries[0]):
        return None
    while _loops(speech, tries[-1]):
        if len(tries) > _RETRIES:
            return min(tries, key=_compression) if tries[0].is_truncated else tries[0]
        tries.append((yield attempt._replace(retry=len(tries))))
    return tries[-1]


def _is_silence(speech: Speech, decoded: Decoded) -> bool:
    (logprob, no_speech), limit = decoded.notes, speech.no_speech_threshold
    if limit is None:
        return False
    is_unsure = speech.logprob_threshold is None or logprob / (len(decoded.tokens) + 1) < speech.logprob_threshold
    if speech.stray_tokens.issuperset(token for token in decoded.tokens if token < speech.end):
        return no_speech > (limit / 2 if is_unsure else (1 + limit) / 2)
    return is_unsure and no_speech > limit


def _loops(speech: Speech, decoded: Decoded) -> bool:
    """Lists and drills compress well too. But they come to an end, and do not say one phrase three times in a row."""
    if not (speech.compression_ratio_threshold and _compression(decoded) > speech.compression_ratio_threshold):
        return False
    text = np.array([token for token in decoded.tokens if token < speech.end])
    return decoded.is_truncated or any(
        bytes(max(2 * period, _FEWEST_REPEATED)) in (text[period:] != text[:-period]).tobytes()
        for period in range(1, len(text) // 3 + 1)
    )


def _compression(decoded: Decoded) -> float:
    data = np.array(decoded.tokens).astype("<u2").tobytes()
    return len(data) / len(zlib.compress(data))
