"""Stop strings: where they end a text, and a table by which a device sees them in a stream of tokens."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

STOPPED = 0
"""The state in which a stop string has been seen. A text starts in state 1."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes these bytes as themselves, and the others as the characters from 256 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTED} | {
    chr(256 + i): byte for i, byte in enumerate(byte for byte in range(256) if byte not in _PRINTED)
}


def first_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the earliest stop string starts."""
    return min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)


def open_stop(text: str, stops: Sequence[str]) -> int:
    """How many of the text's last characters may be the start of a stop string."""
    return max((size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])), default=0)


def is_byte(tokenizer: Any, token: int) -> bool:
    return bool(_BYTE_TOKEN.fullmatch(tokenizer.convert_ids_to_tokens(token)))


def token_bytes(tokenizer: Any, texts: list[str]) -> list[bytes]:
    """The UTF-8 of each token, given its decoded text. That text has lost any part of a character."""

    def exact(token: int, text: str) -> bytes:
        name = tokenizer.convert_ids_to_tokens(token)
        if found := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(found[1])
        return bytes(map(_BYTES.__getitem__, name)) if _BYTES.keys() >= set(name) else text.encode()

    return [exact(token, text) if "\ufffd" in text else text.encode() for token, text in enumerate(texts)]


def transitions(stops: Sequence[str], tokens: list[bytes]) -> np.ndarray:
    """`[states, tokens]`: the next state. A state is the longest start of a stop string with which the text ends."""
    wholes = tuple(stop.encode() for stop in stops)
    starts = sorted({whole[:length] for whole in wholes for length in range(len(whole))})
    states = {start: state for state, start in enumerate(starts, 1)}
    by_byte = np.full((len(states) + 1, 256), 1, np.int16)
    by_byte[STOPPED] = STOPPED
    for start, state in states.items():
        for byte in set(b"".join(wholes)):
            text = start + bytes([byte])
            tails = (states[text[i:]] for i in range(len(text) + 1) if text[i:] in states)
            by_byte[state, byte] = STOPPED if text.endswith(wholes) else next(tails)

    lengths, joined = np.array([len(token) for token in tokens]), np.frombuffer(b"".join(tokens), np.uint8)
    offsets, table = lengths.cumsum() - lengths, np.arange(len(by_byte), dtype=np.int16)[:, None].repeat(len(tokens), 1)
    for place in range(lengths.max()):
        longer = (lengths > place).nonzero()[0]
        table[:, longer] = by_byte[table[:, longer], joined[offsets[longer] + place]]
    return table
