"""Pages that prompts share, when a request fails or stands idle."""

import numpy as np
import pytest
import torch

from stepline.workers.cuda.device import Cpu
from stepline.workers.models.kv import PAGE, AttentionLayer, page_bytes
from stepline.workers.state import residents
from stepline.workers.state.paged import PagedCache

LAYERS = [AttentionLayer(1, 1, 4, torch.float32, 1.0, None)]
PROMPT = np.arange(2 * PAGE + 1)


def cache_of(pages):
    return PagedCache(LAYERS, Cpu(), pages * page_bytes(LAYERS), max_requests=3)


def fill(cache, request, prompt):
    """Each step's keys and values are its token."""
    assert cache.start(request, len(prompt), len(prompt) + 1, prompt)
    with cache.filling(np.array([request])) as prompts:
        at = np.arange(prompts.found[0], len(prompt))
        x = torch.tensor(prompt[at] / 100, dtype=torch.float32)[:, None, None].expand(-1, 1, 4)
        prompts.packed(0 * at, at)(0, x, x, x, None)


def step(cache, request, position):
    assert cache.reserve(np.array([request]), np.array([position]), np.array([position + 1])).all()
    return cache.pages.attend(0, [torch.ones(1, 1, 4)] * 3, torch.tensor([position]), torch.tensor([request]))


def test_pages_of_a_prompt_that_failed_are_never_shared():
    cache = cache_of(9)
    assert cache.start(0, len(PROMPT), len(PROMPT), PROMPT)
    with pytest.raises(MemoryError), cache.filling(np.array([0])):
        raise MemoryError
    fill(cache, 0, PROMPT)
    fill(cache, 1, PROMPT)
    assert cache.found[:2].tolist() == [0, 2 * PAGE]


def test_a_request_waits_for_room_unless_the_others_are_idle(monkeypatch):
    cache, other = cache_of(4), PROMPT + 1
    fill(cache, 0, PROMPT)
    fill(cache, 1, PROMPT)
    expected = step(cache, 0, len(PROMPT))
    assert not cache.start(2, len(other), len(other), other)

    monkeypatch.setattr(residents, "_IDLE_SECONDS", -1)
    fill(cache, 2, other)  # It swaps out both, and writes over the pages that they shared.
    assert not torch.equal(step(cache, 2, len(other)), expected)
    for request in (1, 0):
        assert torch.equal(step(cache, request, len(PROMPT)), expected)
