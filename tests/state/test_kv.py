"""`kv` in real pipelines, against the plain loop, with plenty of pages and with too few."""

import random
import threading

import pytest
import torch
import zoo
from plain import assert_matches, plain, stages, tokens
from step_models import RandomGraph, RandomTransformer, Transformer
from torch import nn
from traced import traced

from stepline import KV, Pipeline, QueryError, SetupError
from stepline.workers.models.kinds import Call, Cursor

PAGE_BYTES = 2 * 2 * 32 * 16 * 4  # Of `Transformer`: layers, keys and values, steps, width, float32.


class ToTokens(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def step(self, x, kv):
        """Its output follows its attention, and is the same whatever the rounding."""
        return x + (self.model.step(x, kv).sum(1) * 0).long()


def check_random_queries(pipe, chain, seed, count=14, longest=150):
    chance, queries = random.Random(seed), []
    for number in range(count):
        sequence = tokens(chance.choice([1, 2, 32, 33, chance.randrange(1, longest), longest]), seed * 100 + number)
        queries.append((sequence, pipe.submit(sequence)))
        if chance.random() < 0.15:
            chance.choice(queries)[1].cancel()
    for sequence, future in queries:
        if not future.cancelled():
            assert_matches(future.result(120), chain, sequence, tolerance=2e-4)
    assert pipe.report().restarts == 0


def test_the_plain_cache_is_causal_attention():
    q, k, v = torch.randn(3, 2, 4, 9, 8)
    kv, steps = KV(2), []
    for t in range(9):
        assert kv.position.tolist() == [t, t]
        steps.append([kv.attend(q[:, :, t], k[:, :2, t], v[:, :2, t], 0.3, window) for window in (None, 3)])
        kv.advance()
    ages = torch.arange(9)[:, None] - torch.arange(9)
    for found, reach in zip(zip(*steps, strict=True), (9, 3), strict=True):
        scores = (0.3 * q @ k[:, [0, 0, 1, 1]].mT).masked_fill((ages < 0) | (ages >= reach), -torch.inf)
        torch.testing.assert_close(torch.stack(found, 2), scores.softmax(3) @ v[:, [0, 0, 1, 1]])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep(first=4)
def test_random_graphs_with_few_pages_equal_the_plain_loop(device, seed):
    chance = random.Random(seed)

    def sizes():
        return {"slots": chance.choice([1, 3, 7, 20]), "chunk": chance.choice([1, 3, 16, 40])}

    last = RandomTransformer(seed) if seed % 4 else RandomGraph(seed)
    layers = sum(name.startswith("attend") for name, *_ in last.plan)
    few = {"kv_bytes": chance.choice([5, 7, 30]) * layers * 1024} if layers else {}
    chain = [
        (ToTokens(Transformer()), {"kv_bytes": chance.choice([5, 8]) * PAGE_BYTES, **sizes()}),
        (last, {"compile": "off" if seed == 5 else "auto", "replicas": 1 + (seed == 6), **few, **sizes()}),
    ]
    lagging = [(zoo.with_late_fences(model) if seed % 2 and device == "cpu" else model, own) for model, own in chain]
    with Pipeline(stages(lagging, device)) as pipe:
        check_random_queries(pipe, chain, seed)
        assert all(stage.graphs == (device == "cuda") for stage in pipe.report().stages)


@pytest.mark.parametrize("settings", [{"chunk": 8}, {"chunk": 5, "compile": "off", "kv_bytes": 6 * PAGE_BYTES}])
def test_generation_equals_the_plain_loop(device, settings):
    chain = [(Transformer(speaks=True).double(), {"generate": {"max_steps": 40, "stop": 7}, "slots": 6, **settings})]
    if device == "cuda":
        chain[0][0].float()
    with Pipeline(stages(chain, device)) as pipe:
        check_random_queries(pipe, chain, 0, longest=50)


def test_a_query_that_could_never_fit_fails_alone(device):
    chain = [(Transformer(), {"kv_bytes": 3 * PAGE_BYTES, "slots": 4})]
    with Pipeline(stages(chain, device)) as pipe:
        futures = [pipe.submit(tokens(length)) for length in (96, 97, 50, 401)]
        with pytest.raises(QueryError, match="the whole cache holds 96; raise kv_bytes, generate fewer with max_steps"):
            futures[1].result()
        with pytest.raises(QueryError, match=r"over the limit of its position table \w+\.weight, 400 steps"):
            futures[3].result()
        for future, length in zip(futures[::2], (96, 50), strict=True):
            assert_matches(future.result(), chain, tokens(length), tolerance=1e-4)


def test_generation_ends_where_the_table_of_positions_does(device):
    chain = [(Transformer(positions=20, speaks=True), {"generate": {"max_steps": 99}})]
    with Pipeline(stages(chain, device)) as pipe:
        output = (future := pipe.submit(tokens(5))).result()
    assert future.truncated
    assert_matches(output, chain, tokens(5), max_steps=16)


@pytest.mark.parametrize(("window", "pages"), [(40, 4), (None, 22)])
def test_a_long_query_needs_only_its_window(device, window, pages):
    """With a window, it goes round the page table. Without one, it outgrows that."""
    model, settings = Transformer(window, positions=0), {"kv_bytes": pages * PAGE_BYTES, "chunk": 32, "slots": 2}

    def with_a_short_page_table():
        from stepline.workers.state import paged

        paged._FIRST_COLUMNS = 8
        return model

    chain, sequences = [(model, settings)], [tokens(600), tokens(200, 1), tokens(100, 2)]
    with Pipeline(stages([(with_a_short_page_table, settings)], device)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, chain, sequence, tolerance=1e-4)


@pytest.mark.parametrize("settings", [{}, {"generate": {"max_steps": 20}}])
def test_a_chunk_that_would_outgrow_the_cache_is_shortened(device, settings):
    model = Transformer(5, positions=0, speaks=bool(settings))
    chain = [(model, {"kv_bytes": 2 * PAGE_BYTES, "chunk": 200, **settings})]
    sequences = [tokens(330), tokens(3, 1), tokens(150, 2)]
    with Pipeline(stages(chain, device, slots=3)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, chain, sequence, tolerance=1e-4)


class ChangesItsPosition(nn.Module):
    def step(self, x, kv):
        kv.position += 10
        return kv.attend(*[x[:, None]] * 3)[:, 0] + kv.position[:, None]


def test_a_step_may_change_its_position_and_a_trace_copies_nothing_for_it():
    step, kv, x = traced(model := ChangesItsPosition(), "float32[4]"), KV(1), torch.zeros(1, 4)
    positions = torch.arange(3)[:, None]
    for position in positions:
        call = Call(x, {}, Cursor(position, position))
        assert model.step(x, kv)[0, 0] == step.model.run(call).y[0, 0] == kv.position == position + 10
        kv.advance()
    assert positions.tolist() == [[0], [1], [2]]
    assert not any("clone" in text for text in step.program.pieces)


def test_a_stalled_live_stream_gives_up_its_pages_and_goes_on_later(device):
    chain, others_are_done = [(Transformer(), {"kv_bytes": 3 * PAGE_BYTES})], threading.Event()

    def stalling():
        yield tokens(80)[:70]
        others_are_done.wait(60)
        yield tokens(80)[70:]

    with Pipeline(stages(chain, device, takes="int64")) as pipe:
        stream, pieces = pipe.stream(stalling()), []
        while sum(map(len, pieces)) < 70:
            pieces.append(next(stream))
        assert_matches(pipe.submit(tokens(90, 1)).result(30), chain, tokens(90, 1), tolerance=1e-4)
        others_are_done.set()
        assert_matches(torch.cat([*pieces, *stream]), chain, tokens(80), tolerance=1e-4)


class Passes(nn.Module):
    def step(self, x, kv):
        x = x.view(-1, 3, 1, 4)
        return kv.attend(x[:, 0], x[:, 1], x[:, 2], window=5).flatten(1)


def test_a_nan_reaches_only_the_steps_that_see_it(device):
    chain, sequences = [(Passes(), {"slots": 2, "chunk": 16})], list(torch.randn(6, 40, 12))
    sequences[0][9, 4:], sequences[1][30, 8:] = torch.nan, torch.nan
    with Pipeline(stages(chain, device)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            torch.testing.assert_close(output, torch.cat(plain(chain, sequence)[0]), equal_nan=True)


class StateCalledKv(nn.Module):
    def initial_state(self, n):
        return torch.zeros(n)

    def step(self, x, kv):
        return kv + x, kv + x


def test_state_may_still_be_called_kv():
    with Pipeline([StateCalledKv()]) as pipe:
        assert pipe.submit([1.0, 2.0]).result().tolist() == [1, 3]


class WithPrefill(Transformer):
    def prefill(self, xs, lengths):
        return xs[:, 0]


class SharedPosition(Transformer):
    def step(self, x, kv):
        return super().step(x, kv) + kv.position[0]


class FlatHeads(nn.Module):
    def step(self, x, kv):
        return kv.attend(x[:, None], x[:, None], x[:, None])


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (WithPrefill(speaks=True), {"generate": {"max_steps": 3}}, "prefill cannot fill kv"),
        (SharedPosition(), {}, "rows of the batch affect each other"),
        (FlatHeads(), {}, r"q as \[3, heads, width\]"),
        (Transformer(), {"kv_bytes": 100}, f"takes {PAGE_BYTES} bytes"),
        (zoo.Hash(), {"kv_bytes": 2**20}, "never calls kv.attend"),
    ],
)
def test_what_cannot_work_is_refused(model, settings, message):
    with pytest.raises(SetupError, match=message), Pipeline(stages([(model, settings)], takes="int64")):
        pass
