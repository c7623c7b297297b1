"""A CPU stage borrows the cores of those that are idle."""

from types import SimpleNamespace

import pytest
import torch

from stepline import Pipeline, Stage
from stepline.ipc.control import CoreShares
from stepline.supervisor import startup
from stepline.workers.engine import cores


@pytest.mark.parametrize(("limit", "threads"), [("", 4), ("3", 3)])
def test_a_stage_has_the_cores_of_one_that_waits_for_it(limit, threads, monkeypatch):
    monkeypatch.setattr(startup, "usable_cores", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    counter = Stage(lambda xs: xs * 0 + torch.get_num_threads(), per="query", takes="int64", device="cpu")
    with Pipeline([counter, Stage(lambda xs: xs, per="query", device="cpu")]) as pipe:
        assert pipe.submit([0]).result(30).tolist() == [threads]


def test_cores_are_lent_only_after_a_rest_and_are_divided_among_the_busy(tmp_path, monkeypatch):
    clock, used = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(torch, "set_num_threads", used.append)
    first, second, _ = (cores.SharedCores(tmp_path, CoreShares((1, 2, 4), own, 7)) for own in range(3))

    def threads_after(seconds):
        clock.now += seconds
        with first:
            return used[-1]

    assert threads_after(0) == 7
    with second:
        assert threads_after(60) == 3
    assert [threads_after(0.4), threads_after(0.2)] == [3, 7]
    first.give_back()
    assert used[-1] == 1
