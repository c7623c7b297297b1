"""Where a stage keeps the input that has left the ring and has not yet been run."""

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.arrays import all_of, total
from stepline.ipc.link import LinkConfig
from stepline.ipc.messages import DataMessage
from stepline.workers.cuda.device import Device

_LOOSE_PIECES = 32


class InputBuffer:
    def __init__(self, link: LinkConfig, device: Device) -> None:
        self._device = device
        self.available = np.zeros(link.max_requests, np.int64)
        """The steps that each request has waiting."""

    def accept(self, message: DataMessage, block: np.ndarray | Tensor, wanted: np.ndarray) -> None:
        """Copy in the rows of those of the message's requests that are `wanted`."""
        raise NotImplementedError

    def consume(self, requests: np.ndarray, counts: np.ndarray) -> None:
        raise NotImplementedError

    def drop(self, requests: np.ndarray) -> np.ndarray:
        """Forget the requests' input, and return how many steps each had."""
        self.consume(requests, counts := self.available[requests])
        return counts


class WindowBuffer(InputBuffer):
    """A circular buffer of one window for each request, in one tensor whose address a graph can keep."""

    def __init__(self, link: LinkConfig, device: Device, idle_row: Tensor) -> None:
        super().__init__(link, device)
        self._window = link.window or 1
        self._head = np.zeros(link.max_requests, np.int64)
        self._base = np.arange(link.max_requests) // len(link.consumers) * self._window
        self._trash = int(self._base[-1]) + self._window
        self.idle_index = self._trash + 1
        # Gathering bytes one by one would be several times slower than the widest integers that tile a row.
        row_bytes = self._row_bytes = link.ring.row_bytes
        word = next(
            word for word in (torch.int64, torch.int32, torch.int16, torch.uint8) if not row_bytes % word.itemsize
        )
        self._rows = idle_row.new_empty(self.idle_index + 1, row_bytes // word.itemsize, dtype=word)
        self._rows.view(torch.uint8)[self.idle_index] = idle_row[0]

    def accept(self, message: DataMessage, block: np.ndarray | Tensor, wanted: np.ndarray) -> None:
        requests, counts = message.requests, message.counts
        if len(requests) == 1 and message.positions is None and wanted[0] and self._append(requests.item(), block):
            return
        first_rows = counts.cumsum() - counts
        tails = self._head[requests] + self.available[requests]
        steps = np.arange(total(counts)) + (tails - first_rows).repeat(counts)
        targets = self._base[requests].repeat(counts) + steps % self._window
        if not all_of(wanted):
            targets[~wanted.repeat(counts)] = self._trash
        if message.positions is not None:
            real, targets = targets, np.full(message.size, self._trash)
            targets[message.positions] = real
        self._rows.index_copy_(0, self._device.upload(targets), self._device.upload(block).view(self._rows.dtype))
        self.available[requests] += counts * wanted

    def _append(self, request: int, block: np.ndarray | Tensor) -> bool:
        """A lone request's rows take one plain copy, unless they wrap round. Its latency is all launches."""
        start, count = (self._head.item(request) + self.available.item(request)) % self._window, block.shape[0]
        if start + count > self._window:
            return False
        self._device.copy(self._rows, block, (self._base.item(request) + start) * self._row_bytes)
        self.available[request] += count
        return True

    def indices(self, requests: np.ndarray, counts: np.ndarray, steps: int) -> np.ndarray:
        """`[steps, len(requests)]` for `gather`. Steps past a request's count get a row that the model accepts."""
        if steps == 1 and all_of(counts):
            return (self._base[requests] + self._head[requests] % self._window)[None]
        offsets = np.arange(steps)[:, None]
        rows = self._base[requests] + (self._head[requests] + offsets) % self._window
        return np.where(offsets < counts, rows, self.idle_index)

    def gather(self, indices: Tensor) -> Tensor:
        return self._rows.index_select(0, indices).view(torch.uint8)

    def consume(self, requests: np.ndarray, counts: np.ndarray) -> None:
        self._head[requests] += counts
        self.available[requests] -= counts


class WholeBuffer(InputBuffer):
    """Gathers each request's input until all of it is there. It is consumed all at once."""

    def __init__(self, link: LinkConfig, device: Device, keeps_on_host: bool = False) -> None:
        super().__init__(link, device)
        self._keeps_on_host, self._on_host = keeps_on_host, dict[int, bytearray]()
        self._nothing = torch.empty(0, link.ring.row_bytes, dtype=torch.uint8, device=device.torch_device)
        self._pieces: dict[int, list[Tensor]] = {}

    def accept(self, message: DataMessage, block: np.ndarray | Tensor, wanted: np.ndarray) -> None:
        rows = self._device.upload(block)
        rows = rows.clone() if message.positions is None else rows[self._device.upload(message.positions.copy())]
        for request, piece, keep in zip(
            message.requests.tolist(), rows.split(message.counts.tolist()), wanted, strict=True
        ):
            if keep:
                pieces = self._pieces.setdefault(request, [])
                pieces.append(piece)
                # Each piece is a view that keeps its whole block alive, which a long request must not do for ever.
                if len(pieces) % _LOOSE_PIECES == 0:
                    joined = torch.cat(pieces[-_LOOSE_PIECES:])
                    pieces[-_LOOSE_PIECES:] = [joined, *[self._nothing] * (_LOOSE_PIECES - 1)]
        self.available[message.requests] += message.counts * wanted
        if self._keeps_on_host and isinstance(block, np.ndarray):
            parts = np.split(block if message.positions is None else block[message.positions], message.counts.cumsum())
            for i in wanted.nonzero()[0].tolist():
                self._on_host.setdefault(message.requests.item(i), bytearray()).extend(parts[i].tobytes())

    def on_host(self, request: int) -> np.ndarray | None:
        """A copy of the request's rows, with `keeps_on_host`, unless they came through a GPU's memory."""
        data = self._on_host.get(request)
        return None if data is None else np.frombuffer(bytes(data), np.uint8).reshape(-1, self._nothing.shape[1])

    def whole(self, request: int) -> Tensor:
        return torch.cat(self._pieces.get(request) or [self._nothing])

    def joined(self, requests: np.ndarray) -> Tensor:
        """The requests' inputs, end to end."""
        pieces = [piece for request in requests.tolist() for piece in self._pieces.get(request, ())]
        return torch.cat(pieces or [self._nothing])

    def consume(self, requests: np.ndarray, counts: np.ndarray) -> None:
        for request in requests[counts > 0].tolist():
            del self._pieces[request]
            self._on_host.pop(request, None)
        self.available[requests] -= counts
