import pytest
import torch
from hf.language_helpers import batched, generated, load, random_queries
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stepline.ipc.settings import Generate
from stepline.workers.hf.sampling import choose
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
    drawn = choose(logits.expand(len(numbers), -1), Generate(**keys), Rng(numbers, torch.zeros_like(numbers)))
    shares = drawn.bincount(minlength=12) / len(numbers)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("keys", [{"temperature": 0, "top_p": 0.9}, {"temperature": 1e-60}, {"top_p": 1e-9}])
def test_extreme_settings_are_greedy(keys, llama):
    queries = random_queries(4)
    assert batched(load(llama, generate=keys), queries, 2) == generated(llama, queries)


def test_samples_do_not_depend_on_the_batch(llama, device):
    model, queries = load(llama, device, generate={"temperature": 1.0, "top_p": 0.9}), random_queries(8)
    assert batched(model, queries, 1, device) == batched(model, queries, 5, device) != generated(llama, queries)
