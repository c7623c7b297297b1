"""The hand-written decoder as a stage. It runs five families, in a cache with a whole row for each slot."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import Load, ModelInfo
from stepline.ipc.settings import StageSettings
from stepline.workers.checks.trial import BATCH_SIZES
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.hf import layers
from stepline.workers.hf.checkpoint import load_model
from stepline.workers.hf.decoder import take_apart
from stepline.workers.hf.layers import Places
from stepline.workers.hf.parity import check_parity, probe_tokens
from stepline.workers.hf.prefill import PrefillGraphs, pack
from stepline.workers.hf.stage import CausalModel
from stepline.workers.models.kinds import Call
from stepline.workers.values import State

_FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_PROBE_TOKENS = 24
_log = logging.getLogger(__name__)


class HandWrittenModel(CausalModel):
    """Keys and values stay here, and change in place. A query's state is its `row` and its next `position`.

    Row 0 is scratch, for idle queries and padding. Rows are never cleared: nothing reads past a query's position.
    """

    @staticmethod
    def runs(settings: StageSettings, config: Any) -> bool:
        """It has no sliding window, no compiler and no pages, so a stage that needs one gets the general decoder."""
        is_plain = config.model_type in _FAMILIES and not getattr(config, "sliding_window", None)
        return is_plain and settings.compile == "auto" and not settings.kv_bytes

    def __init__(self, load: Load, device: Device) -> None:
        settings, original = load.settings, load_model(load.settings).to(device.torch_device)
        super().__init__(settings, device, original)
        capacity = self.limits.capacity
        probe = probe_tokens(self.vocabulary, min(_PROBE_TOKENS, capacity), device.torch_device)
        expected = original(probe[None], use_cache=False).logits[0]
        self._decoder = take_apart(original, capacity)
        wants_kernels = probe.is_cuda and settings.fuse == "auto" and expected.dtype != torch.float64
        self._fused = wants_kernels and self._try_kernels(probe, settings.label)
        self._sampler.fused &= self._fused
        try:
            logits = self._replay(probe)
            for part in (slice(-1, None), slice(-1)):
                check_parity(logits[part], expected[part], expected.dtype)
        except ModelError as error:
            raise ModelError(f"{settings.model} cannot run, as {error}") from None

        row_bytes = math.prod(self._decoder.cache_shape(1, capacity)) * self._decoder.head.element_size()
        fitting = device.free_bytes(load.sharers) * 3 // 4 // row_bytes
        self._slots = max(1, min(load.slots_limit, fitting)) if settings.slots == "auto" else settings.slots
        rows = max(self._slots, *BATCH_SIZES) + 1
        self._cache = self._decoder.head.new_empty(self._decoder.cache_shape(rows, capacity))
        self._graphs = PrefillGraphs(self._decoder, self._cache, rows * self.limits.max_input) if self._fused else None

    def fresh_state(self, n: int, context: dict[str, Tensor]) -> State:
        rows = context.get("row", torch.arange(1, n + 1, device=self.device.torch_device))
        return {"row": rows, "position": torch.zeros_like(rows)}

    def read_prompts(self, call: Call, lengths: Tensor) -> tuple[Tensor, State]:
        rows = call.state["row"]
        tokens, places, last = pack(call.x, lengths, rows, sum(call.lengths or ()))
        if self._graphs and len(tokens) <= self._graphs.most_tokens:
            hidden = self._graphs.hidden(tokens, places)
        else:
            hidden = self._decoder.hidden(tokens, places, self._cache)
        return self._decoder.logits(hidden[last]), {"row": rows, "position": lengths}

    def step(self, call: Call) -> tuple[Tensor, State]:
        rows, positions = call.state["row"], call.state["position"]
        # A query that steps past its end overwrites its own last position, never a neighbour's first.
        places = Places(rows.contiguous(), positions.clamp(max=self.limits.capacity - 1), prompts=False)
        hidden = self._decoder.hidden(call.x, places, self._cache)
        return self._decoder.logits(hidden), {"row": rows, "position": positions + 1}

    def describe(self, sharers: int) -> ModelInfo:
        return replace(super().describe(sharers), slots=self._slots)

    def state_rows(self, requests: int, slots: int) -> int:
        return slots

    def row_context(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {"row": self.device.upload(rows + 1)}

    def idle_state(self, stepped: State) -> State:
        return stepped | self.fresh_state(1, {"row": torch.zeros_like(stepped["row"])})  # The cache's scratch row.

    def _replay(self, probe: Tensor) -> Tensor:
        """The logits after each token: all but the last as a prompt, then that one as a step."""
        cache = self._decoder.head.new_full(self._decoder.cache_shape(1, len(probe)), math.nan)
        positions = torch.arange(len(probe), device=probe.device)
        rows = torch.zeros_like(positions)
        prompt = self._decoder.hidden(probe[:-1], Places(rows[:-1], positions[:-1], prompts=True), cache)
        step = self._decoder.hidden(probe[-1:], Places(rows[-1:], positions[-1:], prompts=False), cache)
        return self._decoder.logits(torch.cat([prompt, step]))

    def _try_kernels(self, probe: Tensor, label: str) -> bool:
        try:
            from stepline.workers.hf import kernels

            self._decoder.ops = kernels
            self._replay(probe)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no Triton, no C compiler for it, or a GPU that it does not support
            _log.warning("%s: runs in plain torch, which is slower, because Triton cannot: %r", label, error)
            self._decoder.ops = layers
            return False
        return True
