"""The device and the float types in which a model computes."""

from typing import Any

import torch
from torch import Tensor, nn


def place(model: Any, device: torch.device, dtype_name: str | None) -> torch.dtype | None:
    """Move the model, and return the dtype in which it computes: None if it has no weights and was given none."""
    dtype: torch.dtype | None = getattr(torch, dtype_name) if dtype_name else None
    if not isinstance(model, nn.Module):
        return dtype

    def move(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.to(device, dtype if value.is_floating_point() else None)
        return type(value)(map(move, value)) if type(value) in (list, tuple) else value

    model.to(device, dtype)
    for module in model.modules():
        # `to` misses tensors held as plain attributes, such as state on self.
        vars(module).update({name: move(value) for name, value in vars(module).items()})
    return dtype or next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)
