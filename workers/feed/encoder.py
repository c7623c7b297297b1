"""The encoder's process: it turns a window of texts into one entry of the training loop's ring.

An entry is a row of zeros, then each text's features in the sampler's order: a row per token, or one if pooled.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stepline.ipc.cuda import UnfencedWriter
from stepline.ipc.ring import CudaOffer, Writer
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.errors import refusing
from stepline.workers.feed.cache import Cache, keys_of
from stepline.workers.feed.frozen import Frozen
from stepline.workers.feed.groups import SCRATCH, Blocks, Grouping
from stepline.workers.feed.runner import GraphRunner
from stepline.workers.feed.tokens import Tokens, heights_of, starts
from stepline.workers.models import pickling
from stepline.workers.models.precision import place

# Enough tokens for full-speed matrix products. Larger groups would mix more lengths.
_GPU_BUDGET, _CPU_BUDGET = 4096, 2048
_CPU_LEAST_FILL = 0.9


@dataclass(frozen=True)
class EncoderSettings:
    on_gpu: bool
    tf32: bool
    pool: str | None
    max_length: int
    pad_id: int


class Encoder:
    """Brought up in the order of its methods."""

    def __init__(self, file: Path, settings: EncoderSettings) -> None:
        self._settings = settings
        self._writer: Writer | None = None
        self._device = Gpu() if settings.on_gpu else Cpu()
        self._device.activate()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings.tf32
        with refusing("the encoder failed to load"):
            self._model = pickling.load(file).eval().requires_grad_(False)
            place(self._model, self._device.torch_device, None)

    def probe(self, sample: Tokens) -> tuple[int, torch.dtype]:
        """Returns the features' width and type."""
        self._frozen = Frozen(self._model, self._device, self._settings.pool, sample, self._settings.pad_id)
        return self._frozen.width, self._frozen.dtype

    def connect(self, offer: Any) -> None:
        self.close()
        self._writer = UnfencedWriter(offer) if isinstance(offer, CudaOffer) else self._device.writer(offer)
        self._writer.answer()

    def build(self, rows: int, cache_rows: int) -> None:
        frozen, device, settings = self._frozen, self._device, self._settings
        self._window = torch.empty(rows, frozen.width, dtype=frozen.dtype, device=device.torch_device)
        self._cache = Cache(device, self._window, cache_rows) if cache_rows else None
        self._run: Callable[[np.ndarray], None] = lambda block: frozen.write(device.upload(block), self._window)
        if not frozen.ignores_padding:
            self._grouping = Grouping(_CPU_BUDGET, least_fill=1.0)
        elif isinstance(device, Gpu):
            positions = getattr(getattr(self._model, "config", None), "max_position_embeddings", None)
            self._grouping = Grouping(_GPU_BUDGET, 0.0, min(settings.max_length, positions or settings.max_length))
            self._run = GraphRunner(frozen, device, self._grouping, self._window, settings.tf32)
        else:
            self._grouping = Grouping(_CPU_BUDGET, _CPU_LEAST_FILL)
        gc.freeze()  # A full collection walks all of transformers' objects, for longer than a window lasts.

    def fill(self, entry: int, tokens: Tokens) -> str | None:
        """Returns once the features are in the ring, with a note if they came the slow way."""
        assert self._writer is not None
        self._frozen.check(tokens)
        heights = heights_of(tokens.lengths, self._settings.pool)
        targets = 1 + starts(heights)
        features = self._window[: 1 + heights.sum()]
        wanted = tokens.lengths > 0
        if not wanted.all():
            features.zero_()
        if self._cache:
            keys = keys_of(tokens)
            wanted &= ~self._cache.fill(keys, targets, heights)
        blocks = Blocks(tokens, targets, self._frozen.pad_id)
        for group in self._grouping.cut(wanted.nonzero()[0], tokens.lengths):
            self._run(blocks.of(group))
        if self._cache:
            self._cache.keep(keys, targets, heights)
        features[SCRATCH].zero_()
        self._writer.write(entry, features.view(torch.uint8))
        if self._device.stream:
            self._device.stream.synchronize()
        self._writer.publish(entry)
        return self._note()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _note(self) -> str | None:
        if not self._frozen.ignores_padding:
            return "padding changes the encoder's features, so only texts of equal length run together"
        if isinstance(self._run, GraphRunner) and self._run.failure:
            return f"the encoder runs without CUDA graphs: {self._run.failure}"
        return None
