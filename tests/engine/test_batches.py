"""`per: batch` stages give each query what the plain loop does, in batches of like length."""

import copy
import os
import random
import signal

import numpy as np
import pytest
import torch
import zoo
from batch_stage import BatchStage, taped_cpu
from plain import assert_matches, stages, tokens
from torch import nn

from stepline import Pipeline, QueryError, Stage
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.engine.batch_shapes import BatchShapes

PER_BATCH = {"per": "batch"}


@pytest.fixture(params=["taped", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphed(request, monkeypatch):
    return taped_cpu(monkeypatch) if request.param == "taped" else "cuda"


class Encoder(nn.Module):
    """It has 43 positions, needs 3 steps, and changes `lengths` in place."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.places, self.window = nn.Embedding(50, 16), nn.Embedding(43, 16), nn.Linear(3, 1)

    def forward(self, xs, lengths):
        places = torch.arange(xs.shape[1], device=xs.device)
        hidden = self.table(xs) + self.places(places)
        hidden = nn.functional.scaled_dot_product_attention(*[hidden] * 3, (places < lengths[:, None])[:, None])
        lengths -= 2
        return {"features": self.window(hidden.unfold(1, 3, 1))[..., 0], "token": xs[:, 2:]}, lengths


def test_graphs_give_the_plain_results_and_never_pad_past_a_length_that_has_run(graphed):
    model, draws = Encoder(), random.Random(0)
    stage = BatchStage(copy.deepcopy(model), "int64", graphed, slots=8)
    assert stage.capture_ahead()
    for count in (1, 40, 3, 40):
        queries = [tokens(43 if seed == 9 else draws.randint(3, 43), seed) for seed in range(count)]
        for query, output in zip(queries, stage.run(queries), strict=True):
            assert_matches(output, [(model, PER_BATCH)], query, tolerance=1e-4)
    assert max(map(len, stage.batches)) == 8
    graphs = stage.runner._graphs
    assert not graphs.failures and 43 in (widths := {shape.steps for shape in graphs._graphs})
    assert widths <= {8, 16, 24, 32, 40, 43}


def test_a_bad_token_fails_its_query_alone_inside_a_graph(graphed):
    stage = BatchStage(Encoder(), "int64", graphed)
    stage.capture_ahead()
    good, bad = stage.run([tokens(9), torch.tensor([1, 2, 50, 4])])
    assert "outside the model's vocabulary" in bad and stage.batches == [[9, 4]]
    assert_matches(good, [(Encoder(), PER_BATCH)], tokens(9), tolerance=1e-4)


def test_a_model_that_reads_its_lengths_runs_without_graphs(graphed):
    stage = BatchStage(lambda xs, lengths: (xs[:, : lengths.max()] + 1, lengths), "int64", graphed)
    with pytest.raises(CaptureError, match="waits for the GPU"):
        stage.capture_ahead()
    assert [output.tolist() for output in stage.run([torch.tensor([1, 2]), torch.tensor([5])])] == [[2, 3], [6]]


def test_a_graph_that_gives_other_results_is_not_used(graphed):
    stage = BatchStage(lambda xs, lengths: (xs + captures(), lengths), "int64", graphed)
    with pytest.raises(CaptureError, match="other results"):
        stage.capture_ahead()
    assert stage.run([torch.tensor([1, 2])])[0].tolist() == [1, 2]


def captures():
    try:
        return int(torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # This torch has no CUDA.
        return 0


def test_a_length_outside_the_output_fails_its_query():
    stage = BatchStage(lambda xs, lengths: (xs, lengths + 9 * (xs[:, 0] == 7) - 9 * (xs[:, 0] == 8)), "int64")
    long, negative, good = stage.run([torch.tensor([first, 1]) for first in (7, 8, 9)])
    assert (long, negative) == tuple(f"it gave the length {n} for an output of 2 steps" for n in (11, -7))
    assert good.tolist() == [9, 1]


@pytest.mark.parametrize(("padding", "has_graphs"), [(4096, True), (256, False), (0, False)])
def test_batches_have_little_padding_and_few_shapes(padding, has_graphs):
    shapes = BatchShapes(1024, 4096, False, padding, shortest=1, longest=250, has_graphs=has_graphs)
    left = np.sort(np.random.default_rng(0).lognormal(4, 0.9, 1800).clip(1, 250).astype(np.int64))[::-1]
    real, computed = left.sum(), []
    while len(left):
        batch, left = np.split(left, [shapes.count(left)])
        queries, steps = shapes.for_graph(batch) or (len(batch), batch[0])
        assert len(batch) <= queries and batch[0] <= steps <= 250 and queries * steps <= 4096
        computed.append((queries, steps))
    assert sum(queries * steps for queries, steps in computed) <= (1.15 if padding else 1) * real
    assert len(computed) < (55 if padding else 260)


def test_a_smaller_model_gets_more_steps_in_a_batch():
    def steps(width):
        layer = nn.Linear(8, width)
        return BatchStage(lambda xs, lengths: (layer(xs)[..., :2], lengths), "float32[8]").probed.spec.batch_steps

    assert [steps(width) for width in (4096, 1536, 256)] == [2048, 2048, 16384]


def test_one_value_for_each_query_is_unwrapped_and_a_query_too_short_fails_as_alone(device):
    chain = [(Encoder(), {"per": "batch", "replicas": 2}), (first_features, {"per": "batch", "args": {"count": 4}})]
    with Pipeline(stages(chain, device), placement="streams") as pipe:
        queries = [tokens(length, length) for length in (*range(3, 44), 2, 0)]
        *futures, short, empty = [pipe.submit(query) for query in queries]
        for query, future in zip(queries, futures, strict=False):
            expected = Encoder()(query[None], torch.tensor([len(query)]))[0]["features"][0, 0, :4]
            torch.testing.assert_close(future.result(), expected, atol=1e-4, rtol=0)
        for future in (short, empty):
            with pytest.raises(QueryError, match="Encoder: RuntimeError"):
                future.result()
        assert [stage.graphs for stage in pipe.report().stages] == [device == "cuda"] * 2


def first_features(xs, lengths, count):
    return xs["features"][:, 0, :count]


def fragile(xs, lengths):
    if (xs == zoo.POISON).any():
        raise ValueError("poisoned")
    if (xs == zoo.POISON + 1).any():
        os.kill(os.getpid(), signal.SIGKILL)
    return zoo.mirror_batch(xs, lengths)


def test_a_query_that_raises_or_kills_its_worker_fails_alone():
    with Pipeline([Stage(fragile, per="batch", takes="int64", device="cpu", slots=4)]) as pipe:
        for poison, message in [(zoo.POISON, "fragile: ValueError: poisoned"), (zoo.POISON + 1, "ran alone")]:
            queries = [torch.tensor([1, poison]) if seed == 3 else tokens(2 + seed % 3, seed) for seed in range(8)]
            futures = [pipe.submit(query) for query in queries]
            with pytest.raises(QueryError, match=message):
                futures.pop(3).result()
            for query, future in zip(queries[:3] + queries[4:], futures, strict=True):
                assert_matches(future.result(), [(fragile, PER_BATCH)], query)
