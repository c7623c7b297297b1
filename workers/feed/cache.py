"""Features that were computed before, found by their tokens, so a text that changes is never served a stale row."""

from hashlib import blake2b

import numpy as np
from torch import Tensor

from stepline.workers.cuda.device import Device
from stepline.workers.feed.tokens import Tokens, spans


class Cache:
    """Keeps what came first. An epoch reads every text once, so evicting would only lose texts before their turn."""

    def __init__(self, device: Device, window: Tensor, rows: int) -> None:
        self._device, self._window = device, window
        self._store = window.new_empty(rows, window.shape[1])
        self._places: dict[bytes, int] = {}
        self._used = 0

    def fill(self, keys: list[bytes], targets: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Copy the known texts to their rows of the window, and return which those are."""
        places = np.array([self._places.get(key, -1) for key in keys])
        known = places >= 0
        found = self._store[self._rows(places[known], heights[known])]
        self._window[self._rows(targets[known], heights[known])] = found
        return known

    def keep(self, keys: list[bytes], targets: np.ndarray, heights: np.ndarray) -> None:
        new, end = {}, self._used
        kept = np.zeros(len(keys), bool)
        for text, (key, height) in enumerate(zip(keys, heights.tolist(), strict=True)):
            if key not in self._places and key not in new and 0 < height <= len(self._store) - end:
                new[key], kept[text] = end, True
                end += height
        self._store[self._used : end] = self._window[self._rows(targets[kept], heights[kept])]
        self._places.update(new)
        self._used = end

    def _rows(self, first: np.ndarray, heights: np.ndarray) -> Tensor:
        return self._device.upload(spans(first, heights))


def keys_of(tokens: Tokens) -> list[bytes]:
    texts = np.split(tokens.values, tokens.starts[1:], axis=1)
    return [blake2b(text.tobytes(), digest_size=16).digest() for text in texts]
