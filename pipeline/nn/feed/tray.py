"""The training loop's end of the ring, from which each batch is copied into a tensor of its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.errors import SetupError
from stepline.ipc.cuda import UnfencedReader
from stepline.ipc.host import HostReader
from stepline.ipc.ring import RingShape
from stepline.workers.feed.groups import SCRATCH
from stepline.workers.feed.tokens import starts


class Tray:
    """The loop's GPU never waits for the encoder, which may be dead, and the loop's host never waits for its GPU."""

    def __init__(
        self,
        shape: RingShape,
        dtype: torch.dtype,
        device: torch.device,
        in_gpu_memory: bool,
        pool: str | None,
        pads_left: bool,
    ) -> None:
        self._device, self._pool, self._pads_left = device, pool, pads_left
        self._reader: UnfencedReader | HostReader
        if in_gpu_memory:
            with torch.cuda.device(device):
                torch.cuda.empty_cache()  # The ring comes from the driver, which cannot take what torch has cached.
                self._reader = UnfencedReader(shape)
        else:
            self._reader = HostReader(shape)
        blocks = [self._reader.read(entry, shape.rows) for entry in range(shape.depth)]
        self._entries = [(each if isinstance(each, Tensor) else torch.from_numpy(each)).view(dtype) for each in blocks]
        self._copies: list[list[torch.cuda.Event]] = [[] for _ in blocks]
        self.depth = shape.depth

    def offer(self) -> Any:
        return self._reader.offer()

    def accept(self) -> None:
        if not self._reader.accept(None):
            raise SetupError("Feed: a test pattern from the encoder did not arrive intact")

    def is_idle(self, entry: int) -> bool:
        """Whether every batch taken from the entry has left it, so that the encoder may write there."""
        copies = self._copies[entry]
        while copies and copies[-1].query():
            copies.pop()
        return not copies

    def take(self, entry: int, first_row: int, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """A batch's features and mask, on the current stream."""
        longest = lengths.max()
        positions = np.arange(longest) - (longest - lengths[:, None]) * self._pads_left
        real = (positions >= 0) & (positions < lengths[:, None])
        if self._pool:
            rows = first_row + np.arange(len(lengths))
        else:
            rows = np.where(real, first_row + starts(lengths)[:, None] + positions, SCRATCH)
        source, index = self._entries[entry], torch.from_numpy(rows)
        if source.is_cuda:
            features = torch.embedding(source, self.deliver(index))
            self._copies[entry].append(torch.cuda.current_stream(self._device).record_event())
        else:
            features = self.deliver(torch.embedding(source, index))
        return features, self.deliver(torch.from_numpy(real.astype(np.int64)))

    def deliver(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory may wait for the stream.
        return tensor if self._device.type == "cpu" else tensor.pin_memory().to(self._device, non_blocking=True)

    def close(self) -> None:
        self._entries.clear()
        if isinstance(self._reader, UnfencedReader):
            with torch.cuda.device(self._device):
                self._reader.close()
        del self._reader  # Shared memory goes with its last view.
