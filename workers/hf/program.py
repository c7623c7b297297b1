"""Where a language model differs from other programs: its cache is too large to be state, and it checks itself."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.layout import Layout
from stepline.workers.device import Device
from stepline.workers.hf.model import LanguageModel
from stepline.workers.models.nests import State
from stepline.workers.models.probe import BATCH_SIZES
from stepline.workers.models.program import Draws, Program, Stepped
from stepline.workers.plans import Assignment, Loaded
from stepline.workers.values import Value, dtype_name


class LanguageProgram(Program):
    can_be_timed_idle = False  # Its time lies in its cache, which idle rows do not read.
    checks_itself = True

    def __init__(self, assignment: Assignment, device: Device) -> None:
        """Loads the model, and gives it a cache for its slots."""
        settings = assignment.settings
        model = LanguageModel(settings, device.torch_device)
        fitting = device.free_bytes(assignment.sharers) * 3 // 4 // model.row_bytes
        self._slots = max(1, min(assignment.slots_limit, fitting)) if settings.slots == "auto" else settings.slots
        model.allocate(max(self._slots, *BATCH_SIZES) + 1)
        super().__init__(model, settings, device, None)
        if settings.generate is None or settings.generate.stop is None:
            self.stop_tokens = model.stop_tokens

    def describe(self, sharers: int) -> Loaded:
        return replace(
            super().describe(sharers),
            dtype=dtype_name(self.model.dtype),
            takes_guess=Layout.parse("int64"),
            takes_is_certain=True,
            encodes=True,
            decodes=True,
            max_input=self.model.max_input,
            slots=self._slots,
        )

    def state_rows(self, seats: int, slots: int) -> int:
        return slots

    def row_context(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {"row": self.device.upload(rows + 1)}

    def prefill_work(self, lengths: np.ndarray) -> np.ndarray:
        return lengths.cumsum()

    def idle_state(self, stepped: State) -> State:
        return self.start(1, {"row": torch.zeros(1, dtype=torch.int64)})  # The cache's scratch row.

    def steps_left(self, prompt: int) -> float:
        return max(1, self.model.capacity - prompt)

    def token_bounds(self, traced: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
        return {0: (0, self.model.vocabulary)}

    def prefill(self, xs: Value, sizes: list[int], lengths: Tensor, state: State, draws: Draws) -> Stepped:
        return self._stepped("prefill", self._call("prefill", xs, lengths, state=state, draws=draws, sizes=sizes))
