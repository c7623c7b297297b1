"""Inputs are really copied, no result is lost, and nothing is held longer or larger than it should be."""

import gc
import os
import weakref
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
import zoo
from torch import nn

from stepline import Pipeline, PipelineError, QueryError, Stage

Clip = namedtuple("Clip", "samples rate")


@pytest.fixture(scope="module")
def identity():
    with Pipeline([Stage(nn.Identity(), takes="float32[2]", slots=4, device="cpu")]) as pipe:
        yield pipe


@pytest.mark.parametrize(
    "wrap", [tuple, deque, list, memoryview, torch.from_numpy, lambda rows: [[0.0, row[1, ...]] for row in rows]]
)
def test_an_input_is_copied_whatever_holds_it(identity, wrap):
    buffer, futures = np.zeros((3, 2), np.float32), []
    for number in range(300):
        buffer.fill(number)
        futures.append(identity.submit(wrap(buffer)))
    assert [future.result()[2, 1] for future in futures] == list(range(300))


def test_encode_gets_a_copy_of_the_very_types_that_it_was_given():
    class Describe(nn.Identity):
        def encode(self, value):
            clip = value["clip"]
            is_kept = type(clip).__name__ == "Clip" and isinstance(value["parts"], deque)
            is_kept &= isinstance(clip.samples, torch.Tensor) and clip.samples.dtype == torch.bfloat16
            return torch.tensor([float(is_kept), float(clip.samples[0]), float(value["parts"][0][0])])

    samples, part, futures = torch.zeros(9, dtype=torch.bfloat16), np.zeros(2), []
    with Pipeline([Describe()]) as pipe:
        for number in range(100):
            samples.fill_(number), part.fill(number)
            futures.append(pipe.submit({"clip": Clip(samples[3:5], 16000), "parts": deque([part])}))
        assert [future.result().tolist() for future in futures] == [[1, number, number] for number in range(100)]


def test_an_error_of_the_iterator_comes_after_all_the_outputs_before_it(identity):
    def sequences():
        yield from (torch.full((2, 2), number * 1.0) for number in range(100))
        raise OSError("unreadable")

    outputs = identity.map(sequences())
    assert [next(outputs)[0, 0] for _ in range(100)] == list(range(100))
    with pytest.raises(OSError, match="unreadable"):
        next(outputs)
    assert next(outputs, None) is None


def test_an_input_that_cannot_be_copied_fails_alone(identity):
    good, sparse = torch.ones(2, 2), torch.ones(2, 2).to_sparse()
    outputs = identity.map([good, sparse, good])
    assert next(outputs).equal(good)
    for fail in (lambda: next(outputs), identity.submit(sparse).result, lambda: list(identity.stream(sparse))):
        with pytest.raises(QueryError, match="cannot be copied"):
            fail()
    assert next(outputs).equal(good)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_that_the_pipeline_is_not_its_own(identity):
    if not (child := os.fork()):
        try:
            identity.submit(torch.ones(1, 2)).result(5)
        except PipelineError as error:
            identity.close()
            os._exit("started in another process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert identity.submit(torch.ones(1, 2)).result().tolist() == [[1, 1]]


def test_what_has_finished_does_not_hold_its_pipeline():
    with Pipeline([Stage(zoo.Hash(), takes="int64")]) as pipe:
        kept = [pipe.submit([1]), pipe.submit([0.5]), pipe.stream([1]), pipe.map([[1]])]
        kept[0].result(), kept[1].exception(), list(kept[2]), list(kept[3])
        runtime = weakref.ref(pipe._thread.runtime)
    del pipe
    gc.collect()
    assert runtime() is None


@pytest.mark.parametrize("settings", [{}, {"generate": {"max_steps": 5000}}], ids=["known ahead", "generated"])
def test_an_output_past_the_limit_fails_alone(monkeypatch, settings):
    for module in ("segment", "sink"):
        monkeypatch.setattr(f"stepline.runtime.{module}.MAX_QUERY_BYTES", 20_000)
    with Pipeline([Stage(zoo.Hash(), takes="int64", **settings)]) as pipe:
        large, small = (
            pipe.submit([1] * (1 if settings else 5000)),
            pipe.submit([1], **({"max_steps": 1} if settings else {})),
        )
        assert "its output is over the limit" in str(large.exception()) and small.result().tolist() == [2]


def test_max_steps_gets_a_warning_where_nothing_generates(identity, caplog):
    assert len(identity.submit(torch.ones(5, 2), max_steps=3).result()) == 5
    assert "this pipeline has none" in caplog.text


def test_chunk_limits_the_hand_offs_of_a_per_query_stage():
    with Pipeline([Stage(nn.Identity(), takes="int64", per="query", chunk=3)]) as pipe:
        assert [piece.tolist() for piece in pipe.stream(list(range(7)))] == [[0, 1, 2], [3, 4, 5], [6]]
