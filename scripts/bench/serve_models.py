"""The serving benchmark's model under `torch.compile`, for both servers."""

from typing import Any

import torch
from torch._inductor import config
from workloads import Stack


class CompiledStack(Stack):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        compile_step(self)


def compile_step(model: Stack) -> None:
    config.freezing = True  # Inductor then packs the weights, which is most of its gain.
    model.step = torch.compile(model.step, dynamic=True)
