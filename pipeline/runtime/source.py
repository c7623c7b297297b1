"""The start of a segment: it sends whole or partial inputs down the link to one stage."""

from collections.abc import Sequence

import numpy as np

from stepline.ipc.arrays import all_of, any_of
from stepline.ipc.link import Sender
from stepline.ipc.messages import EndMarker, Outcome
from stepline.ipc.send_queue import SendQueue
from stepline.runtime.inputs import InputType
from stepline.runtime.request import Ragged


class Source:
    def __init__(self, sender: Sender, input_type: InputType) -> None:
        self.sender, self.input_type = sender, input_type
        self.queue = SendQueue(sender.config)
        self._has_queued = self._has_ending = False
        """Whether `queue` and `_ending` may hold anything, which spares a live step a look through them."""
        self._new: dict[int, list[np.ndarray]] = {}
        """Pieces that have come since the last `send`, by index. They are cheaper to handle together."""
        self._ending = np.zeros(sender.config.max_requests, bool)
        """The input is complete, and its end marker follows its last row."""

    def add(self, indices: Sequence[int], pieces: Sequence[np.ndarray]) -> None:
        """Whole inputs."""
        self.queue.add(indices, pieces)
        self._ending[indices] = self._has_queued = self._has_ending = True

    def add_batch(self, indices: np.ndarray, inputs: Ragged) -> None:
        self.queue.add_joined(indices, inputs.steps, inputs.lengths)
        self._ending[indices] = self._has_queued = self._has_ending = True

    def add_piece(self, index: int, steps: np.ndarray) -> None:
        if len(steps):
            self._new.setdefault(index, []).append(steps)

    def end(self, index: int) -> None:
        self._ending[index] = self._has_ending = True

    def backlog(self, index: int) -> int:
        """The steps that a query has yet to send."""
        return self.queue.waiting.item(index) + sum(map(len, self._new.get(index, ())))

    def cancel(self, index: int) -> None:
        self._new.pop(index, None)
        self.queue.drop([index])
        self._ending[index] = False
        self.sender.end(EndMarker(index, Outcome.CANCELLED))

    def send(self) -> None:
        """Give the stage all that it has room for."""
        sender, queue = self.sender, self.queue
        if self._new:
            self._send_new()
        while self._has_queued and sender.has_entry:
            indices, counts = queue.choose(sender.room)
            if len(indices):
                self._announce(indices, counts, queue.take(indices, counts))
            self._has_queued = any_of(queue.waiting)
            if not len(indices):
                break
        self._end_inputs()
        sender.flush()

    def _send_new(self) -> None:
        """If the link has room for all the new pieces, and none waits before them, they need not join the queue."""
        sender, new, self._new = self.sender, self._new, {}
        pieces = [each[0] if len(each) == 1 else np.concatenate(each, dtype=each[0].dtype) for each in new.values()]
        indices, counts = np.array(list(new)), np.array(lengths := list(map(len, pieces)))
        fits = sum(lengths) <= sender.config.ring.rows and all_of(counts <= sender.room[indices])
        if fits and sender.has_entry and not self._has_queued:
            self._announce(indices, counts, pieces)
        else:
            self.queue.add(list(new), pieces)
            self._has_queued = True

    def _announce(self, indices: np.ndarray, counts: np.ndarray, pieces: list[np.ndarray]) -> None:
        self.sender.load(self.input_type.join(pieces), indices)
        self._end_inputs()
        self.sender.announce(indices, counts, None)
        self.sender.spend(indices, counts)

    def _end_inputs(self) -> None:
        if self._has_ending:
            sent = (self._ending & (self.queue.waiting == 0)).nonzero()[0]
            self._ending[sent] = False
            self._has_ending = any_of(self._ending)
            self.sender.complete(sent.tolist())
