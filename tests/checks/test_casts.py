"""A value is cast only where the model would otherwise raise."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import zoo
from torch import nn

from stepline import Pipeline, QueryError, SetupError, Stage
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import Prober
from stepline.workers.cuda.device import Cpu
from stepline.workers.errors import ModelError
from stepline.workers.models.kinds import Call
from stepline.workers.models.load import as_model


def probed(model, takes, **settings):
    with torch.no_grad():
        stepper = as_model(model, Stage("unused.py:model", **settings).settings, Cpu())
        return stepper, Prober(stepper).probe(Layout.parse(takes))


class Clock(nn.Module):
    """It counts its steps, and the gaps between time stamps, and feeds both to layers."""

    def __init__(self):
        super().__init__()
        self.cell, self.stack = nn.GRUCell(3, 8), nn.LSTM(8, 8)
        self.register_buffer("epoch", torch.tensor(1.7e9, dtype=torch.float64))

    def initial_state(self, n):
        # Past 2,048, neither float16 nor bfloat16 can count in ones.
        return {"count": torch.full([n], 2030.0), "last": self.epoch.expand(n), "h": torch.zeros(n, 8)}

    def step(self, x, state):
        count, gap = state["count"] + 1, x[:, 0] - state["last"]
        h = self.cell(torch.stack([count / 1000, gap, x[:, 1]], 1), state["h"])
        y = {"count": count, "gap": gap, "h": self.stack(h[None] + torch.zeros(8))[0][0]}
        return y, {"count": count, "last": x[:, 0], "h": h}


class ClockOnSelf(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.count = torch.zeros(1)

    def step(self, x):
        self.count = self.count + 1
        return {"count": self.count, "y": self.forward(x)}


@pytest.mark.parametrize(
    ("own", "dtype"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.float32, "bfloat16"), (torch.float64, "float16")],
)
def test_counters_and_time_stamps_keep_their_precision(device, own, dtype):
    clock = Clock()
    clock.cell.to(own), clock.stack.to(own)
    gaps = torch.arange(70.0, dtype=torch.float64) % 7
    xs = torch.stack([1.7e9 + gaps.cumsum(0), gaps / 7], 1)
    with Pipeline([Stage(clock, device=device, dtype=dtype)]) as pipe:
        for output in pipe.map([xs, xs.numpy(), xs.tolist()]):
            assert output["count"].tolist() == list(range(2031, 2101)) and output["gap"].tolist() == gaps.tolist()
            assert output["h"].dtype == (getattr(torch, dtype) if dtype else own)


def test_a_counter_on_self_keeps_its_precision():
    _, found = probed(ClockOnSelf(), "float32[2]", dtype="bfloat16", state=["count"])
    assert str(found.spec.gives) == "{count: float32, y: bfloat16[1]}"


def test_a_model_that_runs_as_written_gets_no_cast():
    model, found = probed(zoo.Tagger(), "int64")
    assert isinstance(model.precision.mode, nullcontext) and not model.precision.pinned
    assert str(found.spec.gives) == "float32[6]"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 8)
        self.register_buffer("projection", torch.randn(8, 3))

    def initial_state(self, n):
        return torch.zeros(n, 16, 8), torch.zeros(n)

    def step(self, x, state):
        (keys, at), query = state, self.key(x)
        keys[torch.arange(len(x)), at.long()] = query
        return nn.functional.scaled_dot_product_attention(query[:, None], keys, keys)[:, 0] @ self.projection, (
            keys,
            at + 1,
        )


@pytest.mark.parametrize(
    ("make", "takes", "state"),
    [(zoo.Tagger, "int64", [torch.bfloat16] * 2), (Attention, "float32[4]", [torch.bfloat16, torch.float32])],
)
def test_what_every_use_would_cast_is_converted_once(make, takes, state):
    model, found = probed(make(), takes, dtype="bfloat16")
    assert [leaf.dtype for leaf in found.trial.fresh.values()] == state
    assert isinstance(model.precision.mode, nullcontext)
    assert all(buffer.dtype == torch.bfloat16 for buffer in model.module.buffers())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_gets_its_casts_too():
    class Scripted(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.jit.script(nn.Linear(1, 2))

        def initial_state(self, n):
            return torch.zeros(n, 1)

        def step(self, x, count):
            return {"y": self.inner(x + count), "count": count}, count + 1

    assert (
        str(probed(Scripted(), "float32[1]", dtype="bfloat16")[1].spec.gives) == "{y: bfloat16[2], count: float32[1]}"
    )


@pytest.mark.parametrize(("takes", "cause"), [("float64", "would round its float64 input"), ("int64", "cannot apply")])
def test_dtype_is_refused_where_a_model_without_weights_cannot_honour_it(takes, cause):
    with pytest.raises(ModelError, match=cause):
        probed(zoo.Double(), takes, dtype="bfloat16")


def test_no_query_changes_anothers_type():
    def double(x):
        return x * 2

    with Pipeline([double]) as pipe:
        assert pipe.submit(np.uint8([3])).result().dtype == torch.uint8
        for other in ([200], torch.tensor([200]), np.float32([2])):
            with pytest.raises(QueryError, match="other queries have set the stage's type to uint8"):
                pipe.submit(other).result()
    with Pipeline([double]) as pipe:
        assert pipe.submit([0.5, 1]).result().tolist() == [1, 2] and pipe.submit([3]).result().tolist() == [6]
        for other in (np.float64([1 + 1e-12]), [1.7e9 + 5], torch.tensor([1])):
            with pytest.raises(QueryError, match="choose it, as in takes: "):
                pipe.submit(other).result()


def test_a_model_with_weights_takes_any_width_that_keeps_the_digits():
    model = nn.Sequential(nn.Linear(1, 1))
    with Pipeline([model]) as pipe, torch.no_grad():
        for kind in (np.float32, np.float64, np.float16, np.int16):
            torch.testing.assert_close(pipe.submit(kind([[3]])).result(), model(torch.tensor([[3.0]])))
        assert "takes: float64[1]" in str(pipe.submit(np.float64([[1.7e9 + 5]])).exception())


def test_a_refusal_at_the_first_query_is_both_kinds_of_error():
    with Pipeline([lambda x: x - x.mean()]) as pipe:
        error = pipe.submit([1.0, 2.0]).exception()
    assert isinstance(error, SetupError) and isinstance(error, QueryError)


class Counts(nn.Module):
    """`update(self, t, y)` gives the next value of `t`, which starts in the weights' type, as its other state does."""

    def __init__(self, update, width=1, dtype=None, show=lambda self, t, y: t):
        super().__init__()
        self.update, self.width, self.dtype, self.show = update, width, dtype, show
        self.rnn, self.one = nn.GRU(4, 32), nn.Parameter(torch.ones(1, 1))

    def initial_state(self, n):
        return self.one.new_zeros(n, self.width, dtype=self.dtype), self.one.new_zeros(n, 32)

    def step(self, x, state):
        h = self.rnn(x[None], state[1][None])[0][0]
        t = self.update(self, state[0], h)
        return self.show(self, t, h), (t, h)


@pytest.mark.parametrize(
    ("update", "width", "dtype", "after_600"),
    [
        (lambda self, t, y: t + 1, 1, None, 600),
        (lambda self, t, y: t.add_(1), 3, None, 600),
        (lambda self, t, y: 0.998 * t + 0.002 * (y * 0 + 10), 32, None, 10 * (1 - 0.998**600)),
        (lambda self, t, y: torch.lerp(t, y[:, :1] * 0 + 10, 0.002), 1, torch.float32, 10 * (1 - 0.998**600)),
    ],
)
def test_counters_and_slow_averages_do_not_stall_and_other_state_stays_narrow(update, width, dtype, after_600):
    model, _ = probed(Counts(update, width, dtype), "float32[4]", dtype="bfloat16")
    with torch.no_grad(), model.scope():
        x, state = model.precision.convert_input(torch.rand(1, 4)), model.initial_state(1, {})
        for _ in range(600):
            y, state, _ = model.run(Call(x, state))
    assert y[0].tolist() == pytest.approx([after_600] * width, rel=5e-3)
    assert state["state[1]"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("update", "dtype", "show", "cause"),
    [
        (lambda self, t, y: t.type_as(y) + 1, torch.float32, lambda self, t, y: t, "in which it stalls"),
        (lambda self, t, y: (t.type_as(y) + 1).float(), torch.float32, lambda self, t, y: t, "in which it stalls"),
        (lambda self, t, y: t @ self.one + 1, torch.float32, lambda self, t, y: t, "in which it stalls"),
        (lambda self, t, y: t + 1, torch.int64, lambda self, t, y: (t * self.one).sin(), "before its sin"),
        (lambda self, t, y: t + 1, torch.float32, lambda self, t, y: (t @ self.one).cos(), "before its cos"),
        (lambda self, t, y: t + 1, torch.int64, lambda self, t, y: torch.cat([y, t], 1), "in the output"),
    ],
)
def test_a_counter_that_the_model_rounds_is_refused(update, dtype, show, cause):
    with pytest.raises(ModelError, match=cause):
        probed(Counts(update, 1, dtype, show), "float32[4]", dtype="bfloat16")
    probed(Counts(update, 1, dtype, show), "float32[4]")


def test_an_angle_in_float32_is_accepted():
    model = Counts(lambda self, t, y: t + 1, 1, torch.int64, lambda self, t, y: y * (t.float() * self.one).sin().to(y))
    assert str(probed(model, "float32[4]", dtype="bfloat16")[1].spec.gives) == "bfloat16[32]"
