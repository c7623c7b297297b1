"""The paged attention kernel against `KV`, on a GPU or in Triton's interpreter."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from interpreter import DEVICE, INTERPRETED, on_a_gpu_or_interpreted, run_interpreted

from stepline import KV
from stepline.workers.compile.kernels import attention
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.cuda.graphs import GraphCache
from stepline.workers.engine.prompt_graphs import PromptGraphs
from stepline.workers.models.kv import AttentionLayer, page_bytes
from stepline.workers.state import paged, pages

SHAPES = [(4, 2, 24, None, torch.float32), (3, 3, 16, 20, torch.float16), (5, 1, 8, 40, torch.float32)]
ONLY_ON_A_GPU = [(12, 12, 64, None, torch.bfloat16), (8, 2, 256, None, torch.float32), (2, 1, 128, 50, torch.bfloat16)]


@on_a_gpu_or_interpreted
@pytest.mark.parametrize(("heads", "key_heads", "width", "window", "dtype"), SHAPES + ONLY_ON_A_GPU * (not INTERPRETED))
def test_chunks_of_any_length_equal_the_plain_cache(monkeypatch, heads, key_heads, width, window, dtype):
    layers = [
        AttentionLayer(1, 1, 3, torch.float32, 1.0, None),
        AttentionLayer(heads, key_heads, width, dtype, 0.3, window),
    ]
    monkeypatch.setattr(paged, "pages_for", lambda layers, device, capacity: pages.TritonPages(layers, device))
    monkeypatch.setattr(pages, "_SLAB_BYTES", 2 * page_bytes(layers) + 128)
    (device := Cpu() if INTERPRETED else Gpu()).activate()
    cache = paged.PagedCache(layers, device, 2**26, max_requests=5)
    chance, requests, starts = random.Random(0), np.array([3, 0, 4]), np.zeros(3, np.int64)
    plain = [KV(1) for _ in requests]
    torch.manual_seed(0)
    for steps in (1, 35, 1, 16, 19, 2):
        counts = np.array([steps, chance.randint(0, steps), chance.randint(1, steps)])
        assert cache.reserve(requests, starts, starts + counts).all()
        positions = np.where(np.arange(steps)[:, None] < counts, starts + np.arange(steps)[:, None], -1).ravel()
        qkv = torch.randn(3 * steps, heads + 2 * key_heads, width).to(dtype)
        qkv[positions < 0] = torch.nan
        if window and steps == 35:
            qkv[3 * 4, -key_heads:] = torch.nan
        parts = list(qkv.to(DEVICE).split([heads, key_heads, key_heads], 1))
        found = cache.pages.attend(1, parts, *(torch.tensor(each, device=DEVICE) for each in (positions, requests)))
        for token in (positions >= 0).nonzero()[0].tolist():
            kv = plain[token % 3]
            wanted = kv.attend(*(part[token, None].cpu().double() for part in parts), 0.3, window)[0]
            kv.advance()
            limit = 1e-5 if dtype == torch.float32 else 3e-2
            torch.testing.assert_close(found[token].cpu().double(), wanted, atol=limit, rtol=limit, equal_nan=True)
        starts += counts


@on_a_gpu_or_interpreted
@pytest.mark.parametrize(("heads", "key_heads", "width", "window", "dtype"), SHAPES + ONLY_ON_A_GPU * (not INTERPRETED))
def test_prompts_soft_caps_and_sinks_equal_plain_torch(monkeypatch, heads, key_heads, width, window, dtype):
    extras = {"softcap": 2.0, "sinks": tuple(map(float, range(heads)))} if window else {}
    layers, results = [AttentionLayer(heads, key_heads, width, dtype, 0.3, window, **extras)], []
    prompt, lengths = np.arange(70), {3: 70, 0: 45, 1: 1}
    for is_plain in (True, False):
        (device := Cpu() if is_plain or INTERPRETED else Gpu()).activate()
        made = pages.PlainPages(layers, device, 99) if is_plain else pages.TritonPages(layers, device)
        monkeypatch.setattr(paged, "pages_for", lambda *_, made=made: made)
        cache = paged.PagedCache(layers, device, 99 * page_bytes(layers), max_requests=5)
        for request, length in lengths.items():
            assert cache.start(request, length + 1, length + 1, prompt[:length])
        assert cache.found[0] == 32
        steps = np.array([(request, at) for request, end in lengths.items() for at in range(cache.found[request], end)])
        qkv = torch.randn(len(steps) + 3, heads + 2 * key_heads, width, generator=torch.Generator().manual_seed(0))
        parts, outputs = qkv.to(device.torch_device, dtype).split([heads, key_heads, key_heads], 1), []
        for span in (slice(0, 41), slice(41, len(steps))):
            outputs.append(made.packed(*steps[span].T.copy())(0, *(part[span] for part in parts), None))
        requests, positions = (device.upload(np.array(each)) for each in zip(*lengths.items(), strict=True))
        outputs.append(made.attend(0, [part[-3:] for part in parts], positions, requests))
        results.append(torch.cat(outputs).cpu())
    limit = 1e-5 * max(1, width / 64) if dtype == torch.float32 else 3e-2  # Longer sums round more.
    torch.testing.assert_close(results[1], results[0], atol=limit, rtol=limit)


@on_a_gpu_or_interpreted
def test_reading_shared_pages_once_changes_no_result(monkeypatch):
    layers, count = (
        [AttentionLayer(3, 1, 24, torch.float32, 0.3, None, sinks=(0.0, 1.0, 2.0))],
        7 if INTERPRETED else 99,
    )
    monkeypatch.setattr(attention, "SHARING_ROWS", 2 if INTERPRETED else 32)
    monkeypatch.setattr(paged, "pages_for", lambda layers, device, capacity: pages.TritonPages(layers, device))
    monkeypatch.setattr(pages, "_LEAST_SAVED_PAGES", 1)
    monkeypatch.setattr(pages, "_SLAB_BYTES", 99 * page_bytes(layers))
    (device := Cpu() if INTERPRETED else Gpu()).activate()
    cache = paged.PagedCache(layers, device, 2**26, max_requests=count)
    for request in range(count):  # The last shares nothing, and every third only one page.
        prompt = np.concatenate([np.full(32, request == count - 1), np.full(35, request % 3 == 0)]).astype(np.int64)
        assert cache.start(request, 68, 68, prompt)
    steps = np.array([(request, at) for request in range(count) for at in range(cache.found[request], 67)])
    parts = torch.randn(len(steps), 5, 24, device=DEVICE).split([3, 1, 1], 1)
    cache.pages.packed(*steps.T.copy())(0, *parts, None)
    requests = cache.by_prompt(np.arange(count))
    assert cache.share(requests) and {32, 64} <= set(cache.pages._shared.tolist())
    step = [part[: count + 2] for part in parts]
    positions, padded = (
        device.upload(np.append(each, [pad, pad])) for each, pad in (([67] * count, -1), (requests, 0))
    )
    torch.testing.assert_close(*(cache.pages.attend(0, step, positions, padded, each) for each in (True, False)))


@on_a_gpu_or_interpreted
def test_prompts_in_padded_graphs_give_the_same_and_store_the_same(monkeypatch):
    layers, words = [AttentionLayer(2, 1, 16, torch.float32, 0.3, None)], torch.randn(9, 4, 16, device=DEVICE)
    monkeypatch.setattr(paged, "pages_for", lambda layers, device, capacity: pages.TritonPages(layers, device))
    monkeypatch.setattr(pages, "_SLAB_BYTES", 99 * page_bytes(layers))
    (device := Cpu() if INTERPRETED else Gpu()).activate()
    plain, cache = (paged.PagedCache(layers, device, 2**26, max_requests=32) for _ in range(2))

    def read(tokens, positions, attend):
        return attend(0, *(words[tokens] + positions[:, None, None] / 9).split([2, 1, 1], 1), positions)

    def run_again(work, *_):
        output = work()
        return SimpleNamespace(replay=lambda: output.copy_(work())), output

    if INTERPRETED:
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr("stepline.workers.engine.prompt_graphs._CAPTURE_RUNS", 1 / 2)
    captured = GraphCache(device.stream, run_again if INTERPRETED else None)
    graphs, lengths = PromptGraphs(cache.pages, device, captured, most_tokens=64), []
    # The last two batches have too many tiles, and too many tokens.
    for batch in [40, 3], [5], [1, 33, 2], [1] * 11, [9], [1] * 13, [65]:
        steps = np.array(
            [(len(lengths) + row, at) for row, length in enumerate(batch) for at in range(length)]
        ).T.copy()
        for length in batch:
            assert all(each.start(len(lengths), length + 1, length + 1, None) for each in (plain, cache))
            lengths.append(length)
        tokens, positions = torch.randint(9, steps.shape[1:], device=DEVICE), device.upload(steps[1])
        wanted, found = read(tokens, positions, plain.pages.packed(*steps)), graphs.run(read, tokens, *steps)
        assert (found is None) == (len(lengths) > 18)
        if found is not None:
            torch.testing.assert_close(found, wanted)
        assert list(captured) == ([64] if len(lengths) < 18 else [64, 32])  # The first short batch is only padded.
    step, places = words[:1].repeat(18, 1, 1).split([2, 1, 1], 1), device.upload(np.array([lengths[:18], range(18)]))
    torch.testing.assert_close(*(each.pages.attend(0, list(step), *places) for each in (cache, plain)))


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_the_kernel_passes_in_the_interpreter():
    result = run_interpreted(__file__)
    assert result.returncode == 0, result.stdout
    assert f"{2 * len(SHAPES) + 2} passed" in result.stdout
