"""Where features wait on the training device, until each batch is gathered into a tensor of its own."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.layout import Layout

# A window is the batches that the encoder sorts by length together. A longer one has less padding, and takes more
# memory and longer to arrive.
WINDOW_TEXTS, WINDOW_BYTES = 2**12, 2**28
_GPU_WINDOW_TOKENS, _CPU_WINDOW_TOKENS = 2**17, 2**14
_ZEROS = 0
"""The row that stands for padding."""


@dataclass(frozen=True)
class Options:
    """The arguments of `Feed` that its parts need."""

    items: int
    batch_size: int
    max_length: int
    pool: str | None
    pads_left: bool
    device: torch.device
    encoder_device: torch.device
    workers: int | None
    cache_bytes: int
    timeout: float


class FeatureBuffer:
    """One tensor with a row for each token, or for each text if pooled: a row of zeros, two windows, and the cache.

    One window is consumed while the next arrives. A text that goes into the cache is written there and read from there,
    so it is never copied. The cache finds a text by its tokens, so a text that changes is never served a stale row. It
    keeps what came first: an epoch reads every text once, so evicting would only lose texts before their turn.
    """

    def __init__(self, options: Options, gives: Layout) -> None:
        self._options, self.device = options, options.device
        per_text, row_bytes = 1 if options.pool else options.max_length, gives.row_bytes
        all_rows = options.items * per_text
        self.window_tokens = _GPU_WINDOW_TOKENS if options.encoder_device.type == "cuda" else _CPU_WINDOW_TOKENS
        usual = min(WINDOW_TEXTS if options.pool else self.window_tokens, WINDOW_BYTES // row_bytes, all_rows)
        self.window_rows = max(usual, options.batch_size * per_text)
        self._cache: dict[bytes, int] = {}
        self._cache_end = 1 + 2 * self.window_rows

        (field,) = gives.fields
        size = self._cache_end + min(options.cache_bytes // row_bytes, all_rows), *field.shape
        with torch.inference_mode(False):  # The loop may run outside it.
            try:
                self._rows = torch.empty(size, dtype=getattr(torch, field.dtype), device=self.device)
            except (RuntimeError, TypeError) as error:  # The latter is for a size beyond 64 bits.
                raise MemoryError(f"{self.device} has no {size[0] * row_bytes:,} bytes for the features") from error
            self._rows[_ZEROS] = 0
        self._stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def heights(self, lengths: np.ndarray) -> np.ndarray:
        """The rows that texts of these lengths take."""
        return lengths.clip(max=1) if self._options.pool else lengths

    def assign(self, half: int, lengths: np.ndarray, keys: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each text of a window, which is the buffer's first or second, and which texts to encode."""
        heights = self.heights(lengths)
        first_rows, wanted = 1 + half * self.window_rows + starts(heights), heights > 0
        first_rows[~wanted] = _ZEROS
        cache, size = self._cache, len(self._rows)
        for text, (key, height) in enumerate(zip(keys, heights.tolist(), strict=True) if keys else ()):
            if key in cache:
                first_rows[text], wanted[text] = cache[key], False
            elif 0 < height <= size - self._cache_end:
                first_rows[text] = cache[key] = self._cache_end
                self._cache_end += height
        return first_rows, wanted

    def forget(self, key: bytes) -> None:
        """The text's features did not come."""
        self._cache.pop(key, None)

    def write(self, rows: np.ndarray, blocks: list[np.ndarray | Tensor]) -> None:
        """Start copying blocks of packed features, laid end to end, to `rows`."""
        self._follow_stream()
        for index, block in zip(
            self.deliver(torch.from_numpy(rows)).split(list(map(len, blocks))), blocks, strict=True
        ):
            packed = block if isinstance(block, Tensor) else self.deliver(torch.from_numpy(block))
            self._rows.index_copy_(0, index, packed.view(self._rows.dtype))

    def gather(self, first_rows: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """A batch's features and mask."""
        self._follow_stream()
        longest = lengths.max()
        positions = np.arange(longest) - (longest - lengths[:, None]) * self._options.pads_left
        real = (positions >= 0) & (positions < lengths[:, None])
        rows = first_rows.copy() if self._options.pool else np.where(real, first_rows[:, None] + positions, _ZEROS)
        features = torch.embedding(self._rows, self.deliver(torch.from_numpy(rows)))
        return features, self.deliver(torch.from_numpy(real.astype(np.int64)))

    def deliver(self, tensor: Tensor) -> Tensor:
        """A tensor of the host on the device. A copy from pageable memory could wait for the stream."""
        return tensor if self._stream is None else tensor.pin_memory().to(self.device, non_blocking=True)

    def close(self) -> None:
        del self._rows
        if self._stream is not None:
            torch.cuda.empty_cache()

    def _follow_stream(self) -> None:
        """All work is on the loop's current stream. Where the loop changes that, the new one waits for the old."""
        if self._stream is not None and (stream := torch.cuda.current_stream(self.device)) != self._stream:
            stream.wait_stream(self._stream)
            self._rows.record_stream(stream)
            self._stream = stream


def starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
