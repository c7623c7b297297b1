"""Blocks this large leave the ring in other threads, and a query must not end before its rows have arrived."""

import threading
import time

import pytest
import torch
from plain import tokens

from stepline import Pipeline, Stage
from stepline.ipc.host import HostReader

WIDTH = 512


class Widen(torch.nn.Module):
    def forward(self, x):
        return x[:, None] * WIDTH + torch.arange(WIDTH)


class DropOdd(torch.nn.Module):
    def initial_state(self, n):
        return ()

    def step(self, x, state):
        return x, state, x % 2 == 0


@pytest.fixture(autouse=True)
def slow_copies(monkeypatch):
    """Every third copy is overtaken by the next."""
    scatter, copies = HostReader.scatter, []

    def late(*arguments):
        if threading.current_thread().name == "stepline-copier":
            copies.append(1)
            time.sleep(0.02 * (len(copies) % 3 == 1))
        scatter(*arguments)

    monkeypatch.setattr(HostReader, "scatter", late)
    yield
    assert copies
    assert "stepline-copier" not in {thread.name for thread in threading.enumerate()}


def pipeline(*models, **settings):
    return Pipeline([Stage(m, **{"device": "cpu", "slots": 32, "chunk": 16} | settings) for m in models])


@pytest.mark.parametrize("settings", [{}, {"replicas": 2}, {"slots": 1500, "chunk": 1}], ids=str)
def test_outputs_of_known_length(settings):
    queries = [
        tokens(seed % 7 if "slots" in settings else seed % 70, seed) for seed in range(settings.get("slots", 200))
    ]
    with pipeline(Widen(), takes="int64", **settings) as pipe:
        for query, output in zip(queries, pipe.map(queries), strict=True):
            assert torch.equal(output, Widen()(query))


def test_outputs_that_outgrow_their_memory():
    queries = [tokens(300, seed) for seed in range(64)]
    with pipeline(DropOdd(), Widen()) as pipe:
        for query, output in zip(queries, pipe.map(queries), strict=True):
            assert torch.equal(output, Widen()(query[query % 2 == 0]))


def test_cancels_and_streams_leave_their_neighbours_whole():
    with pipeline(Widen(), takes="int64") as pipe:
        for _ in range(4):
            queries = [tokens(100 + seed, seed) for seed in range(90)]
            futures, stream = [pipe.submit(query) for query in queries], pipe.stream(queries[0])
            pieces = [next(stream)]
            for future in futures[::3]:
                future.cancel()
            for query, future in zip(queries, futures, strict=True):
                assert future.cancelled() or torch.equal(future.result(), Widen()(query))
            assert torch.equal(torch.cat([*pieces, *stream]), Widen()(queries[0]))
