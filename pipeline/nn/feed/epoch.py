"""One pass over the data, moved along by the training loop's own calls.

Batches are tokenized a bounded way ahead, gathered in order into windows, and each window goes to the encoder whole.
Where a window ends depends on the texts alone, never on timing, and the encoder mixes no two, so runs repeat exactly.

An abandoned epoch needs no clean-up. Its late replies bear unknown numbers, and the next epoch waits for its windows.
"""

import itertools
import pickle
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from stepline.errors import PipelineError
from stepline.ipc.control import Encode
from stepline.nn.feed.features import WINDOW_TEXTS
from stepline.nn.feed.models import Read, Texts
from stepline.nn.feed.workers import FeedWorkers
from stepline.workers.torch_internals import tree_map_only

_TEXTS_AHEAD = 2048
# The first window is this much smaller than a full one, and they double, so that the loop starts soon.
_FIRST_WINDOW_SHARE = 8
# While batches are ready, a loop with short steps looks after the workers only this often.
_ADVANCE_SECONDS = 0.004


@dataclass
class _Window:
    half: int
    """Which of the buffer's two windows it has."""
    most_tokens: int
    batches: deque[Texts] = field(default_factory=deque)
    tokens: int = 0
    texts: int = 0
    rows: int = 0
    first_rows: np.ndarray = field(init=False)
    """Where each text's features start in the buffer, once the window has been sent."""
    texts_taken: int = 0


class Epoch:
    """Gives one epoch's batches, in the sampler's order."""

    def __init__(self, workers: FeedWorkers, batches: Iterator[list[int]], draws: np.random.Generator) -> None:
        self._workers, self._unread, self._draws = workers, batches, draws
        self._readers = itertools.cycle(workers.readers)
        self._most_ahead = max(2 * len(workers.readers), _TEXTS_AHEAD // workers.options.batch_size)
        self._replies = workers.link.replies = {}
        self._reading: deque[int] = deque()
        self._forming = _Window(0, workers.features.window_tokens // _FIRST_WINDOW_SHARE)
        self._sent: deque[_Window] = deque()
        self._advance_at = 0.0

    def next_batch(self) -> tuple[Tensor, Tensor, Any] | None:
        """None at the end. An item's error is raised in its turn, after the batches before it."""
        if time.monotonic() >= self._advance_at:
            self._advance(wait=False)
        while not (self._sent and self._workers.link.has_arrived(self._sent[0].half)):
            if not self._sent and not self._forming.batches:
                if not self._reading:
                    return None
                if (reply := self._replies[self._reading[0]]) and reply.failure:
                    raise PipelineError(reply.failure.text)
            self._advance(wait=True)
        return self._take(self._sent[0])

    def _advance(self, wait: bool) -> None:
        self._advance_at = time.monotonic() + _ADVANCE_SECONDS
        self._workers.link.receive(wait)
        self._read_ahead()
        while self._form_window() and self._can_send():
            self._send()

    def _read_ahead(self) -> None:
        workers = self._workers
        for indices in itertools.islice(self._unread, self._most_ahead - len(self._reading)):
            read = Read(indices, int(self._draws.integers(2**32)), workers.table_sizes)
            self._reading.append(number := workers.group.send(next(self._readers), Encode(read)))
            self._replies[number] = None

    def _form_window(self) -> bool:
        """Add the batches that have been tokenized, and return whether the window is complete."""
        window, features = self._forming, self._workers.features
        while self._reading:
            reply = self._replies[self._reading[0]]
            if reply is None:
                return False
            if reply.failure:
                break
            batch: Texts = reply.value
            tokens, texts = window.tokens + len(batch.tokens), window.texts + len(batch.lengths)
            rows = window.rows + int(features.heights(batch.lengths).sum())
            if window.batches and (tokens > window.most_tokens or texts > WINDOW_TEXTS or rows > features.window_rows):
                break
            window.batches.append(batch)
            window.tokens, window.texts, window.rows = tokens, texts, rows
            del self._replies[self._reading.popleft()]
            self._read_ahead()
        return bool(window.batches)

    def _can_send(self) -> bool:
        link = self._workers.link
        if not self._sent:  # An abandoned epoch may still have windows with the encoder.
            return link.has_arrived(0) and link.has_arrived(1)
        return len(self._sent) == 1 and link.has_begun(self._sent[0].half)

    def _send(self) -> None:
        window, batches = self._forming, self._forming.batches
        tokens, lengths = np.concatenate([b.tokens for b in batches]), np.concatenate([b.lengths for b in batches])
        window.first_rows = self._workers.link.send(window.half, tokens, lengths, [k for b in batches for k in b.keys])
        self._sent.append(window)
        self._forming = _Window(1 - window.half, min(2 * window.most_tokens, self._workers.features.window_tokens))

    def _take(self, window: _Window) -> tuple[Tensor, Tensor, Any]:
        buffer, errors, texts = self._workers.features, self._workers.link.errors[window.half], window.batches.popleft()
        start = window.texts_taken
        end = window.texts_taken = start + len(texts.lengths)
        if errors and (first := min(errors)) < end:
            raise PipelineError(errors[first])
        features, mask = buffer.gather(window.first_rows[start:end], texts.lengths)
        if not window.batches:
            self._sent.popleft()
            self._advance(wait=False)
        return features, mask, tree_map_only(Tensor, buffer.deliver, pickle.loads(texts.labels))
