"""Zips the step streams that a stage reads into one, on its device.

Rows wait here until every input has their step. A request's inputs get credit for the rows that go on to the engine.
While the engine has room that they cannot fill, they get credit for the waiting rows too. So a slow stage still slows
its producers, but an input is never held up for being ahead of another. That would deadlock a diamond in which one
branch needs its whole input before it gives a step.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import MAX_QUERY_BYTES, EngineConfig
from stepline.ipc.link import Receiver
from stepline.ipc.messages import NO_ROWS, DataMessage, EndMarker, Outcome
from stepline.workers.cuda.device import Device
from stepline.workers.engine.row_queues import RowQueues


class Zip:
    """It takes the messages of several links. To the engine, it is one producer and that producer's `Receiver`."""

    def __init__(self, label: str, config: EngineConfig, receivers: Sequence[Receiver], device: Device) -> None:
        self._label, self._inputs, self._receivers, self._device = label, config.zipped, receivers, device
        size, self._row_bytes = config.input_link.max_requests, config.input_link.ring.row_bytes
        self._queues = [RowQueues(size, each.link.ring.row_bytes, device) for each in self._inputs]
        self._room = np.full(size, config.input_link.window or MAX_QUERY_BYTES)
        self._credited = np.zeros((len(receivers), size), np.int64)
        self._ended = np.zeros((len(receivers), size), bool)
        self._is_open, self._is_dropped, self._truncated = np.zeros((3, size), bool)
        self._cancels = np.zeros(size, np.int64)
        self._messages: list[DataMessage] = []
        self._block: Tensor | None = None
        self.has_news = False

    def receive(self, number: int, message: DataMessage) -> None:
        """Take a message from the input with this number."""
        self._device.activate()
        self.has_news = True
        if message.opened:
            self._open(message)
        if message.size:
            self._accept_rows(number, message)
        self._ended[number, message.done] = self._truncated[message.truncated] = True
        for marker in message.endings:
            request = marker.request
            if marker.outcome == Outcome.FAILED:
                self._drop(request, marker)
            else:
                # The marker frees the index, so it goes on only once nothing more can come from any input.
                self._cancels[request] += 1
                is_last = self._cancels[request] == len(self._inputs)
                self._drop(request, marker if is_last else None)
                if is_last:
                    self._close(np.array([request]))

    def take(self) -> list[DataMessage]:
        """What the engine should receive now. It must do so before the next call."""
        if not self.has_news:
            return []
        self._device.activate()
        self.has_news = False
        self._check_lengths()
        pushed, popped = np.array([queue.pushed for queue in self._queues]), self._queues[0].popped
        counts = np.minimum(pushed.min(0) - popped, self._room)
        if len(requests := counts.nonzero()[0]):
            self._pop(requests, counts[requests])
        self._credit(np.where(self._room > 0, pushed, popped))
        if len(over := (self._is_open & ~self._is_dropped & self._ended.all(0) & (pushed[0] == popped)).nonzero()[0]):
            self._send(done=over.tolist(), truncated=over[self._truncated[over]].tolist())
            self._close(over)
        for receiver in self._receivers:
            receiver.flush()
        messages, self._messages = self._messages, []
        return messages

    def claim(self, message: DataMessage) -> tuple["Zip", int]:
        return self, 0

    def read(self, entry: int, size: int) -> Tensor:
        assert self._block is not None
        return self._block

    def release(self, message: DataMessage) -> None:
        self._block = None

    def consumed(self, requests: np.ndarray, counts: np.ndarray) -> None:
        self._room[requests] += counts
        self.has_news = True

    def flush(self) -> None:
        """Credit leaves in `take`."""

    def _open(self, message: DataMessage) -> None:
        """The first input to open a request speaks for all."""
        opened = np.array(message.opened)
        is_new = ~(self._is_open[opened] | self._is_dropped[opened])
        self._is_open[opened] = True
        if new := opened[is_new].tolist():
            keys, wanted = message.keys and np.array(message.keys)[is_new].tolist(), set(new)
            self._send(opened=new, keys=keys, params=[each for each in message.params if each.request in wanted])

    def _accept_rows(self, number: int, message: DataMessage) -> None:
        receiver, queue, requests, counts = (
            self._receivers[number],
            self._queues[number],
            message.requests,
            message.counts,
        )
        reader, entry = receiver.claim(message)
        wanted = ~self._is_dropped[requests]
        if wanted.any():
            rows = self._device.upload(reader.read(entry, message.size))
            if message.positions is not None or not wanted.all():
                positions = np.arange(message.size) if message.positions is None else message.positions
                rows = rows.index_select(0, self._device.upload(positions[wanted.repeat(counts)]))
            queue.push(requests[wanted], counts[wanted], rows)
        receiver.release(message)
        receiver.consumed(requests[~wanted], counts[~wanted])
        waiting = (queue.pushed[requests] - queue.popped[requests]) * receiver.config.ring.row_bytes
        for request in requests[waiting > MAX_QUERY_BYTES].tolist():
            self._fail(
                request, f"{self._inputs[number].name} is over {MAX_QUERY_BYTES >> 20} MiB ahead of its other inputs"
            )

    def _check_lengths(self) -> None:
        pushed = np.array([queue.pushed for queue in self._queues])
        is_short = self._ended & (pushed < pushed.max(0))
        for request in is_short.any(0).nonzero()[0].tolist():
            short, long = is_short[:, request].argmax(), pushed[:, request].argmax()
            self._fail(
                request,
                f"the streams that it reads must be equally long, but {self._inputs[short].name} has "
                f"{pushed[short, request]} steps and {self._inputs[long].name} has more",
            )

    def _pop(self, requests: np.ndarray, counts: np.ndarray) -> None:
        size = int(counts.sum())
        self._block = block = torch.zeros(size, self._row_bytes, dtype=torch.uint8, device=self._device.torch_device)
        for each, queue in zip(self._inputs, self._queues, strict=True):
            rows = queue.pop(requests, counts)
            for source, target, length in each.spans:
                block[:, target : target + length] = rows[:, source : source + length]
        self._room[requests] -= counts
        self._send(size=size, requests=requests, counts=counts)

    def _credit(self, totals: np.ndarray, requests: np.ndarray | slice = slice(None)) -> None:
        """Bring each input's credit for these requests up to `totals`, which is `[inputs, requests]`."""
        owed = np.zeros_like(self._credited)
        owed[:, requests] = (totals - self._credited[:, requests]).clip(min=0)
        self._credited += owed
        for receiver, steps in zip(self._receivers, owed, strict=True):
            receiver.consumed(due := steps.nonzero()[0], steps[due])

    def _fail(self, request: int, reason: str) -> None:
        self._drop(request, EndMarker(request, Outcome.FAILED, f"{self._label}: {reason}"))

    def _drop(self, request: int, marker: EndMarker | None) -> None:
        """Discard the request's rows, until its index has been cancelled on every input."""
        self._is_dropped[request] = True
        self._clear(np.array([request]))
        if marker:
            self._send(endings=[marker])

    def _clear(self, requests: np.ndarray) -> None:
        self._credit(np.array([queue.pushed[requests] for queue in self._queues]), requests)
        self._credited[:, requests] = 0
        for queue in self._queues:
            queue.clear(requests)

    def _close(self, requests: np.ndarray) -> None:
        self._clear(requests)
        self._is_open[requests] = self._is_dropped[requests] = self._truncated[requests] = False
        self._ended[:, requests], self._cancels[requests] = False, 0

    def _send(self, **fields: object) -> None:
        self._messages.append(_NOTHING._replace(**fields))  # type: ignore[arg-type]


_NOTHING = DataMessage("", 0, 0, NO_ROWS, NO_ROWS, None, [], [], [], [], [], [])
