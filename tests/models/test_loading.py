"""Building a model from its settings, and sending a live one to a worker."""

import functools

import pytest
import torch
from torch import nn

from stepline import Pipeline, Stage
from stepline.workers.errors import ModelError, explain
from stepline.workers.models.load import load_model

LINEAR = {"model": "torch.nn:Linear", "args": {"in_features": 2, "out_features": 3}}


def load(seed=0, **settings):
    return load_model(Stage(**settings).settings, seed)


def test_every_replica_draws_the_same_initial_weights():
    assert torch.equal(load(**LINEAR).weight, load(**LINEAR).weight)
    assert not torch.equal(load(**LINEAR).weight, load(seed=1, **LINEAR).weight)


def test_a_failure_to_load_shows_the_users_line_and_none_of_ours(tmp_path):
    (tmp_path / "broken.py").write_text("def build():\n    import faulty_helper\n")
    (tmp_path / "faulty_helper.py").write_text("1 / 0\n")
    with pytest.raises(ModelError) as caught:
        load(model=f"{tmp_path}/broken.py:build")
    text = explain(caught.value)
    assert 'broken.py", line 2' in text and "ZeroDivisionError" in text and "workers/" not in text


def test_compiled_models_reach_a_worker_with_their_options():
    def marking(graph, inputs):
        """A backend whose use shows in the results."""
        return lambda *args: [each + 100 for each in graph(*args)]

    compiled = functools.partial(torch.compile, backend="eager")

    class Sum(nn.Module):
        def initial_state(self, n):
            return torch.zeros(n)

        def step(self, x, total):
            return total + x, total + x

    class Decorated(Sum):
        @compiled
        def step(self, x, total):
            return total + x, total + x

    assigned = Sum()
    assigned.step = compiled(assigned.step)
    marked = Stage(torch.compile(lambda x: 2 * x, backend=marking), per="step")
    with Pipeline([assigned, Decorated(), compiled(Sum()), compiled(nn.ReLU()), marked], placement="streams") as pipe:
        assert pipe.submit([1.0, 1.0, 1.0]).result().tolist() == [102, 108, 120]


@pytest.mark.parametrize("rnn", [nn.GRU(2, 3), nn.LSTMCell(2, 3)], ids=["layers", "cell"])
def test_a_compiled_stock_rnn_is_still_known_as_one(rnn):
    loaded = load(model=torch.compile(rnn, backend="eager"))
    assert type(loaded) is type(rnn)
    torch.testing.assert_close(loaded.state_dict(), rnn.state_dict())
