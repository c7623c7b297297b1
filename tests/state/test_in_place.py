"""Large state stays in its slot, and is held only for the queries that run."""

import random

import numpy as np
import pytest
import torch
from plain import assert_matches, stages, tokens
from step_models import FlushingNotebook, Notebook

from stepline import Pipeline
from stepline.workers.cuda.device import Cpu
from stepline.workers.state.in_place import InPlaceState


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (Notebook(), {"slots": 5, "chunk": 4}),
        (FlushingNotebook(), {"slots": 3, "chunk": 7, "compile": "off"}),
        (Notebook(), {"slots": 6, "chunk": 3, "generate": {"max_steps": 9, "stop": 4}}),
    ],
)
def test_queries_and_streams_equal_the_plain_loop(device, model, settings):
    chain = [(Notebook(), {"slots": 7, "chunk": 2}), (model, settings)]
    sequences = [tokens(1 + 7 * number % 30, number) for number in range(30)]
    with Pipeline(stages(chain, device)) as pipe:
        futures = [pipe.submit(sequence) for sequence in sequences]
        futures.pop(8).cancel(), sequences.pop(8)
        assert_matches(torch.cat(list(pipe.stream(iter(tokens(12))))), chain, tokens(12))
        for sequence, future in zip(sequences, futures, strict=True):
            assert_matches(future.result(), chain, sequence)


def test_each_request_finds_its_own_state_whatever_the_batches():
    """As under CUDA graphs: steps change the rows themselves, and padding tramples the rows up to a graph's width."""
    chance, counts = random.Random(0), {}
    store = InPlaceState({"s": torch.zeros(1, 2)}, {"s": torch.full((1, 2), -1.0)}, Cpu(), slots=8, max_requests=20)
    store.is_shared, store.width_for = True, lambda n: next(width for width in (1, 4, 8) if width >= n)
    for _ in range(500):
        requests = store.arrange(np.array(chance.sample(range(20), chance.randint(1, 8))))
        rows = store.read(store.width_for(len(requests)), copy=False)["s"]
        assert rows[:, 0].tolist() == [counts.get(each, 0) for each in requests] + [-1] * (len(rows) - len(requests))
        rows += 1000
        for row, request in zip(rows, requests.tolist(), strict=False):
            counts[request] = row[:] = chance.randrange(1000)
        store.release(gone := np.array(chance.sample(range(20), 2)))
        counts = {request: count for request, count in counts.items() if request not in gone}


def test_no_more_requests_start_than_there_are_slots():
    store = InPlaceState({"s": torch.zeros(1)}, {"s": torch.zeros(1)}, Cpu(), slots=3, max_requests=9)
    assert store.admit(np.arange(5)).tolist() == [True] * 3 + [False] * 2
    store.arrange(np.arange(3))
    store.release(np.array([1]))
    assert store.admit(np.array([4, 3, 2])).tolist() == [True, False, True]
