"""A model that would run wrongly is refused at start, with the cause and the fix."""

import random
from dataclasses import dataclass

import pytest
import torch
import zoo
from torch import nn

from stepline import Pipeline, SetupError, Stage
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import Prober
from stepline.workers.cuda.device import Cpu
from stepline.workers.errors import ModelError
from stepline.workers.models.load import as_model


def check(model, takes="float32[4]", **settings):
    settings = Stage("unused.py:model", **settings).settings
    with torch.no_grad():
        return Prober(as_model(model.eval(), settings, Cpu())).probe(Layout.parse(takes))


def stepper(step, start=lambda n: torch.zeros(n, 4), **members):
    """A module from plain functions. `step` is given the module too."""
    model = type("Model", (nn.Module,), {"step": step, "initial_state": staticmethod(start)})()
    for name, value in members.items():
        setattr(model, name, value)
    return model


def counts(self, x, state):
    self.count += 1
    return x * self.count, state


def remembers_first_call(self, x, state):
    y, self.first = x * self.first, False
    return y, state


def appends(self, x, state):
    self.seen.append(x)
    return x, state


@dataclass(slots=True)
class Counter:
    value: int = 0


def counts_in_a_slot(self, x, state):
    self.counter.value += 1
    return x, state


def bumps_buffer(self, x, state):
    return x + self.total.add_(1), state


def both_ways(self, x, state):
    return self.rnn(x[:, None])[0][:, 0], state


REFUSED = {
    "first dimension must be the batch": stepper(lambda _, x, s: (x, s), lambda n: torch.zeros(2, n, 128)),
    r"\[3, 5, 8\], but its first": stepper(lambda _, x, s: (x, s), lambda n: torch.zeros(3, n, 8)),
    "the output changes when only other rows do": stepper(lambda _, x, s: (x - x.mean(0), s)),
    "state changes when only other rows do": stepper(lambda _, x, s: (x, s + x.flip(0))),
    "changes when a row runs alone": stepper(lambda _, x, s: (x / len(x), s)),
    "place in the batch": stepper(lambda _, x, s: (x + s, s), lambda n: torch.arange(n * 4.0).view(n, 4)),
    "state must keep its shape": stepper(lambda _, x, s: (x, torch.cat([s, x], 1))),
    "structure changes": stepper(lambda _, x, s: (x, x), lambda n: None),
    "is a Python int": stepper(lambda _, x, s: (x, s + 1), lambda n: 0),
    "changes self.count": stepper(counts, count=0),
    "changes self.counter.value": stepper(counts_in_a_slot, counter=Counter()),
    "changes self.first": stepper(remembers_first_call, first=True),
    "changes self.seen": stepper(appends, seen=[]),
    "changes self.total": stepper(bumps_buffer, total=torch.zeros(1)),
    "differs between two calls": stepper(lambda _, x, s: (x + random.random(), s)),
    "bidirectional": stepper(both_ways, rnn=nn.GRU(4, 4, bidirectional=True, batch_first=True)),
    "set per: query": nn.LSTM(4, 4, bidirectional=True),
    "should return .y, state.": stepper(lambda _, x, s: x),
    "emit should be bool": stepper(lambda _, x, s: (x, s, x[:, 0])),
    "should start with": stepper(lambda _, x, s: (x.sum(0), s)),
    "squeeze": stepper(lambda _, x, s: (x[:, :1].squeeze(), s)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refused(cause):
    with pytest.raises(ModelError, match=cause):
        check(REFUSED[cause])


@pytest.mark.parametrize(
    "model",
    [
        *map(REFUSED.get, ["state must keep its shape", "is a Python int"]),
        stepper(lambda _, x, s: (x, x[:, None, None]), lambda n: None),
        stepper(lambda self, x, s: (self.cache.append(x) or x, s), cache=[]),
        stepper(lambda _, x, t: (x + t.item(), t + 1), lambda n: torch.zeros(n)),
        stepper(lambda _, x, t: (x + t[0], t + 1), lambda n: torch.zeros(n)),
        stepper(lambda _, x, t: (x + t, t + 1), lambda n: torch.tensor(0)),
    ],
)
def test_the_refusals_of_a_growing_state_and_a_shared_position_point_to_kv(model):
    with pytest.raises(ModelError, match="parameter kv"):
        check(model)


def test_a_refusal_holds_on_a_second_try():
    model = stepper(remembers_first_call, first=True)
    prober = Prober(as_model(model, Stage("unused.py:model").settings, Cpu()))
    for takes in ("int64", "float32"):
        with pytest.raises(ModelError, match=r"changes self\.first"):
            prober.probe(Layout.parse(takes))


def test_unlisted_state_on_self_is_refused():
    with pytest.raises(ModelError, match=r"changes self\.total.*list it under state:"):
        check(zoo.OnSelf(), "int64", state=["recent"])
    with pytest.raises(ModelError, match="listed under state:"):
        check(zoo.OnSelf(), "int64", state=["total"])


def test_a_prefill_that_reads_padding_is_refused():
    class Careless(zoo.Prefilled):
        def prefill(self, xs, lengths, state):
            return (xs + 1).sum(1), state

    with pytest.raises(ModelError, match="prefill reads padding"):
        check(Careless(), "int64", generate={"max_steps": 3})


def test_an_output_that_cannot_be_fed_back_is_refused():
    with pytest.raises(ModelError, match=r"generate\.feed"):
        check(zoo.Tagger(), "int64", generate={"max_steps": 3})


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sound_models_pass(dtype):
    class OverFrequencies(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.norm = nn.GRU(1, 3, bidirectional=True, batch_first=True), nn.BatchNorm1d(4)
            self.head, self.drop = nn.utils.weight_norm(nn.Linear(6, 2)), nn.Dropout()

        def forward(self, x):
            return self.head(self.drop(self.rnn(self.norm(x)[..., None])[0]))

    probed = check(OverFrequencies(), dtype=dtype)
    assert str(probed.spec.gives) == f"{dtype}[4, 2]" and probed.notes == []


def test_global_draws_run_with_a_note_and_are_still_checked():
    (note,) = check(stepper(lambda _, x, s: (x + torch.randn_like(x), s))).notes
    assert "will not repeat" in note
    with pytest.raises(ModelError, match="other rows"):
        check(stepper(lambda _, x, s: (x.softmax(0) + torch.randn_like(x), s)))


def test_stages_that_do_not_fit_name_both_and_show_the_traceback():
    stages = [Stage(zoo.Tagger(), name="tagger", takes="int64"), Stage(zoo.Joiner(), name="joiner")]
    with pytest.raises(SetupError) as caught, Pipeline(stages):
        pass
    message = str(caught.value)
    assert message.startswith("joiner: the model fails on input of type float32[6]")
    assert "output of tagger" in message and 'zoo.py", line' in message and "stepline/workers" not in message


@pytest.mark.parametrize("cause", ["structure changes", "changes self.count", "changes when a row runs alone"])
def test_other_refusals_do_not_mention_kv(cause):
    with pytest.raises(ModelError) as caught:
        check(REFUSED[cause])
    assert "kv" not in str(caught.value)


def test_a_setting_that_the_form_of_the_model_rules_out_is_refused():
    with pytest.raises(ModelError, match=r"context goes to initial_state\(n, speaker\)"):
        check(nn.Linear(4, 4), context={"speaker": "int64"})
    with pytest.raises(ModelError, match=r"per: step calls forward.*step method would never be called"):
        check(zoo.Tagger(), "int64", per="step")
