"""Prompts that start alike share pages, and still get their own results."""

import random

import pytest
from hf.language_helpers import batched, generated, load, run, save_type

from stepline.workers.engine.scheduler import Mode
from stepline.workers.hf.paged import PagedModel
from stepline.workers.models.kv import PAGE, page_bytes


def related_queries(count, seed=0):
    """Prompts that leave one of two stems anywhere, at the end of a page too."""
    draw = random.Random(seed)
    stems = [draw.choices(range(256), k=4 * PAGE) for _ in range(2)]
    stems[1][PAGE : 2 * PAGE] = stems[0][PAGE : 2 * PAGE]  # Equal tokens after other ones have other keys and values.
    cuts = [
        (draw.choice([PAGE, 2 * PAGE, draw.randint(1, 4 * PAGE)]), draw.choice([0, 0, 3, 40])) for _ in range(count)
    ]
    return [(draw.choice(stems)[:kept] + draw.choices(range(256), k=own), draw.randint(1, 9)) for kept, own in cuts]


@pytest.fixture
def computed(monkeypatch):
    """The prompt tokens that each batch has run through the model."""
    counts, read_prompts = [], PagedModel.read_prompts

    def counting(self, call):
        counts.append(sum(call.lengths) - (call.prompts.found.sum() if call.prompts else 0))
        return read_prompts(self, call)

    monkeypatch.setattr(PagedModel, "read_prompts", counting)
    return counts


def test_a_shared_prefix_is_computed_and_stored_once(llama, device, computed):
    stem = list(range(3 * PAGE + 5))
    stage, queries = load(llama, device), [([*stem, own], 4) for own in range(12)]
    computed.clear()
    outputs, runner = run(stage, queries, 4)
    assert outputs == generated(llama, queries, device)
    assert sum(computed) == 3 * PAGE + 12 * 6
    if device == "cpu":
        assert runner.store.cache.capacity - runner.store.cache._unallocated == 3 + 4


@pytest.mark.parametrize(("model_type", "pages"), [("llama", 200), ("llama", 7), ("mistral", 9)])
def test_related_prompts_equal_generate_however_small_the_cache(model_type, pages, device, tmp_path):
    folder, queries = save_type(tmp_path, model_type, num_hidden_layers=2), related_queries(24)
    size = page_bytes(load(folder, compile="off").model.attention)
    outputs, runner = run(load(folder, device, kv_bytes=pages * size), queries, 5)
    assert outputs == generated(folder, queries, device)
    cache = runner.store.cache
    assert len({*cache._free, *cache._prefixes.unused}) + cache._unallocated == pages


def test_a_prompt_that_can_never_fit_fails_with_the_way_out(llama):
    size = page_bytes(load(llama, compile="off").model.attention)
    with pytest.raises(RuntimeError, match="the whole cache holds 64; raise kv_bytes"):
        batched(load(llama, kv_bytes=2 * size), [([1] * 70, 2)], 1)


@pytest.mark.gpu
def test_a_wide_batch_that_reads_its_shared_pages_once_equals_generate(llama):
    queries = [([*range(6 * PAGE), *range(own % 7), own], 2 + own % 5) for own in range(90)]
    outputs, runner = run(load(llama, "cuda"), queries, 70)
    assert outputs == generated(llama, queries, "cuda")
    assert any(mode is Mode.SHARED for *_, mode in runner._graphs)
