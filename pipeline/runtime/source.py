"""The start of a segment: it sends whole or partial inputs down the link to one stage."""

from collections.abc import Sequence

import numpy as np

from stepline.ipc.link import Sender
from stepline.ipc.messages import EndMarker, Outcome
from stepline.ipc.send_queue import SendQueue
from stepline.runtime.inputs import InputType
from stepline.runtime.request import Ragged


class Source:
    def __init__(self, sender: Sender, input_type: InputType) -> None:
        self.sender, self.input_type = sender, input_type
        self.queue = SendQueue(sender.config)
        self._ending = np.zeros(sender.config.max_requests, bool)
        """The input is complete, and its end marker follows its last row."""
        self._whole: dict[int, np.ndarray] = {}
        """Whole inputs that have yet to join the queue, which is cheaper for many at once."""

    def add(self, indices: Sequence[int], pieces: Sequence[np.ndarray], last: bool) -> None:
        self.queue.add(indices, pieces)
        self._ending[indices] = last

    def add_batch(self, indices: np.ndarray, inputs: Ragged) -> None:
        self.queue.add_joined(indices, inputs.steps, inputs.lengths)
        self._ending[indices] = True

    def add_whole(self, index: int, steps: np.ndarray) -> None:
        self._whole[index] = steps

    def end(self, index: int) -> None:
        self._ending[index] = True

    def cancel(self, index: int) -> None:
        self._whole.pop(index, None)
        self.queue.drop([index])
        self._ending[index] = False
        self.sender.end(EndMarker(index, Outcome.CANCELLED))

    def send(self) -> None:
        """Give the stage all that it has room for."""
        sender, queue = self.sender, self.queue
        if self._whole:
            self.add(list(self._whole), list(self._whole.values()), last=True)
            self._whole.clear()
        while sender.has_entry and queue.waiting.any():
            indices, counts = queue.choose(sender.room)
            if not len(indices):
                break
            sender.spend(indices, counts)
            sender.load(self.input_type.join(queue.take(indices, counts)), indices)
            self._end_inputs()
            sender.announce(indices, counts, None)
        self._end_inputs()
        sender.flush()

    def _end_inputs(self) -> None:
        if self._ending.any():
            sent = (self._ending & (self.queue.waiting == 0)).nonzero()[0]
            self._ending[sent] = False
            self.sender.complete(sent.tolist())
