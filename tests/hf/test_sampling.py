import pytest
import torch
from hf.language_helpers import batched, generated, load, random_queries
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stepline.ipc.settings import Generate
from stepline.workers.hf.sampling import _truncated, choose
from stepline.workers.models.rng import Rng

WARPERS = {"temperature": TemperatureLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}


@pytest.mark.parametrize(
    "keys",
    [{"temperature": 2.0}, {"top_k": 3}, {"top_k": 99}, {"top_p": 0.7}, {"temperature": 0.6, "top_k": 6, "top_p": 0.9}],
)
def test_draws_follow_the_distribution_that_transformers_samples(keys, device):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(1)).to(device)
    shaped = logits
    for key, value in keys.items():
        shaped = WARPERS[key](value)(None, shaped)
    expected, numbers = shaped.softmax(-1)[0], torch.arange(20_000, device=device)
    rng = Rng(numbers, torch.zeros_like(numbers))
    drawn = choose(logits.expand(len(numbers), -1), Generate(**keys), rng, fused=device == "cuda")
    shares = drawn.bincount(minlength=12) / len(numbers)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_large_vocabulary_is_cut_where_a_sort_would_cut_it(dtype):
    logits = (3 * torch.randn(4, 40_000, generator=torch.Generator().manual_seed(0))).to(dtype)
    logits[1] -= 20
    top_ks, top_ps = torch.tensor([50.0, 3000, 1e6, 1]), torch.tensor([0.9, 0.5, 0.95, 0.3])
    kept = _truncated(logits, torch.ones(4), top_ks, top_ps).isfinite()
    for row, own, top_k, top_p in zip(logits.double(), kept, top_ks, top_ps, strict=True):
        ranked = TopKLogitsWarper(int(top_k))(None, row[None])[0].sort(descending=True).values
        assert torch.equal(own, row >= ranked[(ranked.softmax(0).cumsum(0) < top_p).sum()])


@pytest.mark.parametrize("keys", [{"temperature": 0, "top_p": 0.9}, {"temperature": 1e-60}, {"top_p": 1e-9}])
def test_extreme_settings_are_greedy(keys, llama):
    queries = random_queries(4)
    assert batched(load(llama, generate=keys), queries, 2) == generated(llama, queries)


def test_samples_do_not_depend_on_the_batch(llama, device):
    model, queries = load(llama, device, generate={"temperature": 1.0, "top_p": 0.9}), random_queries(8)
    assert batched(model, queries, 1) == batched(model, queries, 5) != generated(llama, queries)
