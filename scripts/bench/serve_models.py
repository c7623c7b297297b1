"""The serving benchmark's models under `torch.compile`, for both servers on a CPU."""

from typing import Any

import torch
from torch._inductor import config
from workloads import link


def compiled_link(**shape: Any) -> Any:
    compile_step(model := link(**shape))
    return model


def compile_step(model: Any) -> None:
    config.freezing = True  # Inductor then packs the weights, which is most of its gain.
    model.step = torch.compile(model.step, dynamic=True)
