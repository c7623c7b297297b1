"""The adapter on the architecture page gives a new form of model all that the page promises."""

import re
from pathlib import Path

import pytest
import torch
from plain import plain, tokens
from torch import nn
from traced import assert_equals_single_steps, traced

from stepline.workers.models import adapters

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


class Hidden(nn.Module):
    def init_hidden(self, n):
        return torch.zeros(n, 4)

    def forward(self, x, hidden, rng, kv):
        hidden = hidden / 2 + x[:, None] + rng.uniform(4)
        return kv.attend(*[hidden[:, None]] * 3)[:, 0] + kv.position[:, None], hidden

    def flush(self, hidden):
        return -hidden, hidden[:, 0] >= 0


class Explicit(Hidden):
    initial_state, step, init_hidden = Hidden.init_hidden, Hidden.forward, None


@pytest.fixture(autouse=True)
def the_adapter_from_the_page(monkeypatch):
    names = dict(vars(adapters))
    exec(re.search(r"```python\n(class HiddenArgument.*?)```", PAGE.read_text(), re.S)[1], names)
    monkeypatch.setattr(adapters, "ADAPTERS", [*adapters.ADAPTERS[:-1], names["HiddenArgument"], adapters.Stateless])


def test_a_new_form_gets_flush_rng_and_kv():
    step = traced(Hidden())
    assert step.model.has_flush and step.model.uses_rng and step.model.attention
    assert_equals_single_steps(step)


def test_the_plain_loop_runs_a_new_form_as_it_does_the_explicit_one():
    new, explicit = (plain([(model, {})], tokens(5))[0] for model in (Hidden(), Explicit()))
    assert len(new) == 6
    torch.testing.assert_close(new, explicit)
