"""Where a language model differs from other generating models: its cache is too large to be state."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import Load, ModelInfo
from stepline.ipc.layout import Layout
from stepline.workers.checks.trial import BATCH_SIZES
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.hf.model import LanguageModel
from stepline.workers.models.kinds import GenerateModel
from stepline.workers.values import State, dtype_name


class CausalModel(GenerateModel):
    """An `hf:` stage. Each request holds a row of the cache, and only as many run as there are rows."""

    is_trusted = True

    def __init__(self, load: Load, device: Device) -> None:
        """Loads the model, and gives it a cache for its slots."""
        settings = load.settings
        if settings.kv_bytes:
            raise ModelError("kv_bytes does not apply to a causal model; remove it, and set slots")
        module = LanguageModel(settings, device.torch_device)
        fitting = device.free_bytes(load.sharers) * 3 // 4 // module.row_bytes
        self._slots = max(1, min(load.slots_limit, fitting)) if settings.slots == "auto" else settings.slots
        module.allocate(max(self._slots, *BATCH_SIZES) + 1)
        # transformers has applied the dtype.
        super().__init__(module, settings.model_copy(update={"dtype": None}), device)
        self.stop_tokens = module.stop_tokens

    def describe(self, sharers: int) -> ModelInfo:
        return replace(
            super().describe(sharers),
            dtype=dtype_name(self.module.dtype),
            takes_guess=Layout.parse("int64"),
            takes_is_certain=True,
            encodes=True,
            decodes=True,
            max_input=self.module.max_input,
            slots=self._slots,
        )

    def state_rows(self, requests: int, slots: int) -> int:
        return slots

    def row_context(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {"row": self.device.upload(rows + 1)}

    def prefill_steps(self, lengths: np.ndarray) -> np.ndarray:
        return lengths.cumsum()

    def idle_state(self, stepped: State) -> State:
        return self.initial_state(1, {"row": torch.zeros(1, dtype=torch.int64)})  # The cache's scratch row.

    def steps_left(self, prompt: int) -> float:
        return max(1, self.module.capacity - prompt)

    def token_bounds(self, traced: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
        return {0: (0, self.module.vocabulary)}
