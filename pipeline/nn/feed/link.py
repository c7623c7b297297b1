"""The training process's ends of the links to and from the encoder's stage.

Each text is a request. They are handled as arrays, since Python work for each text would slow the training loop.
"""

import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stepline.ipc.control import Reply
from stepline.ipc.messages import CreditMessage, DataMessage
from stepline.nn.feed.features import FeatureBuffer, starts
from stepline.supervisor.fork_server import Crash
from stepline.supervisor.startup import LinkedSegment
from stepline.supervisor.workers import WorkerGroup

# A GPU cannot wake a poll, and it may be the loop's own copies that the encoder waits for.
_NAP_SECONDS = 0.001


class EncoderLink:
    """Has up to two windows of texts with the encoder, each under one half of the request indices.

    The loop's GPU never waits for the encoder, which may be dead, and the loop's host never waits for its GPU.
    """

    def __init__(self, group: WorkerGroup, links: LinkedSegment, features: FeatureBuffer, is_on_gpu: bool) -> None:
        """`is_on_gpu` says where the ring of features lies."""
        self._group, self._source, self._sink = group, links.sources[0], links.sinks[0]
        self._features, self._is_on_gpu = features, is_on_gpu
        self._size = self._source.config.max_requests // 2
        self._next_row = np.zeros(2 * self._size, np.int64)
        """Where each request's next features go."""
        self._sent, self._open = np.zeros((2, 2), np.int64)
        """How many requests each half has, and how many of them have not ended."""
        self._keys: list[list[bytes]] = [[], []]
        self._arrived: list[tuple[DataMessage, Any, np.ndarray]] = []
        """Messages whose features are still in the ring, each with its block and its rows of the buffer."""
        self._copying: deque[tuple[torch.cuda.Event | None, list[DataMessage]]] = deque()
        self._is_torn = False
        self.errors: list[dict[int, str]] = [{}, {}]
        """For each half, why the encoder failed on a text, by the text's place in the window."""
        self.replies: dict[int, Reply | None] = {}
        """The tokenizers' answers, by the numbers that the caller has entered."""

    def has_begun(self, half: int) -> bool:
        """Whether the encoder has chosen this window's batches, so that a later window can no longer join them."""
        return bool(self._open[half] < self._sent[half]) or self.has_arrived(half)

    def has_arrived(self, half: int) -> bool:
        return not self._open[half]

    def send(self, half: int, tokens: np.ndarray, lengths: np.ndarray, keys: list[bytes]) -> np.ndarray:
        """Send the texts that the cache lacks. Returns the row of the buffer at which each text's features start."""
        source = self._source
        with self._uninterrupted():
            first_rows, wanted = self._features.assign(half, lengths, keys)
            requests, ends = half * self._size + wanted.nonzero()[0], lengths[wanted].cumsum()
            rows = (tokens if wanted.all() else tokens[wanted.repeat(lengths)]).view(np.uint8)
            self._next_row[requests], self._keys[half], self.errors[half] = first_rows[wanted], keys, {}
            self._sent[half] = self._open[half] = len(requests)
            source.open(requests.tolist(), [], [])
            for start in range(0, len(rows), step := source.config.ring.rows):
                while not source.has_entry:
                    self._receive(_NAP_SECONDS)
                counts = np.diff(ends.clip(start, start + step), prepend=start)
                source.load(rows[start : start + step], requests)
                if start + step >= len(rows):  # All end in one message, so that the encoder sorts them all together.
                    source.complete(requests.tolist())
                source.announce(requests[counts > 0], counts[counts > 0], None)
        return first_rows

    def receive(self, wait: bool) -> None:
        """Take in what the workers have sent. Raises `Crash` if one has failed."""
        if wait:
            self._group.wait(_NAP_SECONDS)
        with self._uninterrupted():
            self._receive(0)

    def _receive(self, timeout: float) -> None:
        unfinished = np.count_nonzero(self._open)
        for message in self._group.receive(timeout):
            if isinstance(message, CreditMessage):
                self._source.credit(message)
            elif isinstance(message, DataMessage):
                self._note(message)
            elif message.number in self.replies:
                self.replies[message.number] = message
        self._group.file_events.clear()  # A feed does not mind which files its dataset reads.
        # Each copy makes a shared GPU change from the encoder's process to this one, so several are made at once.
        if np.count_nonzero(self._open) < unfinished or 4 * len(self._arrived) >= self._sink.config.ring.depth:
            self._copy_out()
        while self._copying and (self._copying[0][0] is None or self._copying[0][0].query()):
            for message in self._copying.popleft()[1]:
                self._sink.release(message)
            self._sink.flush()

    def _note(self, message: DataMessage) -> None:
        if message.size:
            # With one replica and no cancels, an entry holds only real rows.
            requests, counts = message.requests, message.counts
            rows = np.arange(message.size) + (self._next_row[requests] - starts(counts)).repeat(counts)
            self._next_row[requests] += counts
            reader, entry = self._sink.claim(message)
            self._arrived.append((message, reader.read(entry, message.size), rows))
        self._open -= np.bincount(np.array(message.done, np.int64) // self._size, minlength=2)
        for marker in message.endings:
            half, text = divmod(marker.request, self._size)
            self.errors[half][text] = marker.reason
            self._open[half] -= 1
            if self._keys[half]:
                self._features.forget(self._keys[half][text])

    def _copy_out(self) -> None:
        if self._arrived:
            messages, blocks, rows = map(list, zip(*self._arrived, strict=True))
            self._features.write(np.concatenate(rows), blocks)
            copied = torch.cuda.current_stream(self._features.device).record_event() if self._is_on_gpu else None
            self._copying.append((copied, messages))
            self._arrived.clear()

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """A half-handled message would hang the link. So Ctrl-C waits, and any other exception ends the feed."""
        if self._is_torn:
            raise Crash("an earlier exception came while features were arriving; make a new Feed")
        handler, held = signal.getsignal(signal.SIGINT), []
        if defers := callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        try:
            self._is_torn = True
            yield
            self._is_torn = False
        finally:
            if defers:
                signal.signal(signal.SIGINT, handler)
            if held:
                signal.raise_signal(signal.SIGINT)
