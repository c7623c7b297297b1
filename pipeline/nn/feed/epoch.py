"""One pass over the data, moved along by the training loop's own calls.

Batches are tokenized a bounded way ahead, gathered in order into windows, and each window is encoded into a free
entry of the ring. Where a window ends depends on the texts alone, never on timing, so runs repeat exactly.

An abandoned epoch needs no clean-up. Its late replies bear unknown numbers, and the encoder works in order, so it
has finished the old windows before it writes a new one.
"""

import itertools
import logging
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepline.errors import PipelineError
from stepline.ipc.control import CallHosted, Reply
from stepline.ipc.link import Address
from stepline.nn.feed.staff import ENCODER, Staff
from stepline.workers.feed.tokens import Tokens, heights_of, join

log = logging.getLogger(__name__)

_TEXTS_AHEAD = 2048
# The first window is this much smaller than a full one, and they double, so that the loop starts soon.
_FIRST_WINDOW_SHARE = 8
# A GPU cannot wake a poll, and it may be the loop's own copies that the next window waits for.
_NAP_SECONDS = 0.001


class _Batch(NamedTuple):
    tokens: Tokens
    labels: bytes
    first_row: int


@dataclass
class _Window:
    most_tokens: int
    batches: deque[_Batch] = field(default_factory=deque)
    tokens: int = 0
    rows: int = 0
    entry: int = -1
    request: int = -1


class Epoch:
    def __init__(self, staff: Staff, batches: Iterator[list[int]], draws: np.random.Generator) -> None:
        self._staff, self._unread, self._draws = staff, batches, draws
        self._readers = itertools.cycle(staff.readers)
        self._most_ahead = max(2 * len(staff.readers), _TEXTS_AHEAD // staff.options.batch_size)
        self._replies: dict[int, Reply | None] = {}
        self._reading: deque[int] = deque()
        self._forming = _Window(staff.window_tokens // _FIRST_WINDOW_SHARE)
        self._sent: deque[_Window] = deque()

    def next_batch(self) -> tuple[Tensor, Tensor, Any] | None:
        """None at the end. An item's error is raised in its turn, after the batches before it."""
        self._advance(0)
        while not (self._sent and self._replies[self._sent[0].request]):
            if not self._sent and not self._forming.batches:
                if not self._reading:
                    return None
                if (reply := self._replies[self._reading[0]]) and reply.failure:
                    raise PipelineError(reply.failure.text)
            self._advance(_NAP_SECONDS)
        return self._take(self._sent[0])

    def _advance(self, timeout: float) -> None:
        for reply in self._staff.workers.receive(timeout):
            if reply.number in self._replies:
                self._replies[reply.number] = reply
        self._read_ahead()
        while self._form_window() and (entry := self._free_entry()) is not None:
            self._send(entry)

    def _read_ahead(self) -> None:
        for indices in itertools.islice(self._unread, self._most_ahead - len(self._reading)):
            seed = int(self._draws.integers(2**32))
            self._reading.append(self._ask(next(self._readers), "read", indices, seed))

    def _form_window(self) -> bool:
        """Add the batches that have been tokenized, and return whether the window is complete."""
        window = self._forming
        while self._reading:
            reply = self._replies[self._reading[0]]
            if reply is None:
                return False
            if reply.failure:
                break
            tokens, labels = reply.value
            count, rows = tokens.values.shape[1], int(heights_of(tokens.lengths, self._staff.options.pool).sum())
            if window.rows + rows > self._staff.window_rows and not window.batches:
                raise PipelineError("the tokenizer gave a text more than max_length tokens; it must truncate")
            is_full = window.tokens + count > window.most_tokens or window.rows + rows > self._staff.window_rows
            if is_full and window.batches:
                break
            window.batches.append(_Batch(tokens, labels, 1 + window.rows))
            window.tokens, window.rows = window.tokens + count, window.rows + rows
            del self._replies[self._reading.popleft()]
            self._read_ahead()
        return bool(window.batches)

    def _free_entry(self) -> int | None:
        tray, taken = self._staff.tray, [window.entry for window in self._sent]
        return next((entry for entry in range(tray.depth) if entry not in taken and tray.is_idle(entry)), None)

    def _send(self, entry: int) -> None:
        window = self._forming
        window.entry = entry
        window.request = self._ask(ENCODER, "fill", entry, join([batch.tokens for batch in window.batches]))
        self._sent.append(window)
        self._forming = _Window(min(2 * window.most_tokens, self._staff.window_tokens))

    def _take(self, window: _Window) -> tuple[Tensor, Tensor, Any]:
        staff, reply = self._staff, self._replies[window.request]
        assert reply is not None
        if reply.failure:
            raise PipelineError(reply.failure.text)
        if reply.value and reply.value not in staff.notes:
            staff.notes.add(reply.value)
            log.warning("Feed: %s", reply.value)
        batch = window.batches.popleft()
        features, mask = staff.tray.take(window.entry, batch.first_row, batch.tokens.lengths)
        if not window.batches:
            del self._replies[self._sent.popleft().request]
            self._advance(0)
        return features, mask, tree_map_only(Tensor, staff.tray.deliver, pickle.loads(batch.labels))

    def _ask(self, address: Address, method: str, *args: Any) -> int:
        number = self._staff.workers.send(address, CallHosted(method, args))
        self._replies[number] = None
        return number
