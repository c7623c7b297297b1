"""Comparing a decoder's logits with those of the model's own forward, at load."""

import torch
from torch import Tensor

from stepline.workers.checks.tolerance import logits_tolerance
from stepline.workers.errors import ModelError


def probe_tokens(vocabulary: int, count: int, device: torch.device) -> Tensor:
    return torch.randint(vocabulary, [count], generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def check_finite(expected: Tensor, dtype: torch.dtype) -> None:
    if not expected.isfinite().all():
        raise ModelError(f"it gives NaN or infinity in {dtype}, so check its weights and the stage's dtype")


def check_parity(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Both are `[tokens, vocabulary]`, computed in `dtype`. A refusal's message is a clause."""
    check_finite(expected, dtype)
    difference = (logits.float() - expected).norm(dim=1).mean() / expected.float().norm(dim=1).mean()
    if not difference <= logits_tolerance(expected.to(dtype)):
        raise ModelError(f"it differs from its own forward by {difference:.1%} when run step by step")
