"""The kernel draws what plain torch does, on a GPU or in Triton's interpreter."""

import pytest
import torch
from interpreter import DEVICE, INTERPRETED, on_a_gpu_or_interpreted, run_interpreted

from stepline.ipc.settings import Generate
from stepline.workers.hf.sampling import choose
from stepline.workers.models.rng import Rng

kernel = pytest.importorskip("stepline.workers.hf.sampling_kernel")

ROWS, VOCABULARY = (6, 300) if INTERPRETED else (64, 151_936)
CASES = [
    (torch.bfloat16, None, 0.9),
    (torch.float32, 20, 0.7),
    (torch.float16, 5, None),
    (torch.float32, None, None),
    (torch.bfloat16, None, 1.0),
]


@on_a_gpu_or_interpreted
@pytest.mark.parametrize(("dtype", "top_k", "top_p"), CASES)
def test_the_kernel_draws_the_same_tokens(dtype, top_k, top_p, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(kernel, "_LARGEST_BLOCK", 128)
    torch.manual_seed(0)
    logits = (4 * torch.randn(ROWS, VOCABULARY + 3)).to(DEVICE, dtype)[:, :VOCABULARY]
    logits[1] -= 30
    logits[2, 7:], logits[3] = -torch.inf, torch.nan
    temperatures, keys = torch.linspace(0, 1.2, ROWS, device=DEVICE), torch.arange(ROWS, device=DEVICE)
    cuts = Generate(top_k=top_k, top_p=top_p)
    found, wanted = (choose(logits, cuts, Rng(keys, keys), fused, temperature=temperatures) for fused in (True, False))
    assert 0 <= found[3] < VOCABULARY
    # Among so many tokens, a draw may fall within rounding of the next.
    assert ((found != wanted) & (keys != 3)).sum() <= (0 if INTERPRETED else 2)
    assert (found != logits.argmax(1)).any()


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_the_kernel_passes_in_the_interpreter():
    result = run_interpreted(__file__)
    assert result.returncode == 0, result.stdout
    assert f"{len(CASES)} passed" in result.stdout
