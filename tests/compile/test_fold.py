"""Which models take many steps in one call, and that they then give what single steps give."""

import pytest
import torch
from plain import assert_matches, stages, tokens
from torch import nn

from stepline import Pipeline, Stage
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import Prober
from stepline.workers.compile.fold import foldable_rows, take_folded
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.models.kinds import Call
from stepline.workers.models.load import as_model

WIDTH = 24
RARE = 7  # The trial's tokens are 0 and 1.


class Model(nn.Module):
    """Its state is two tensors, and its step the given function."""

    def __init__(self, step, shape=(WIDTH,)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 4)
        self.a, self.b, self.cell = nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)
        self._step, self._shape = step, shape

    def initial_state(self, n):
        return torch.zeros(n, *self._shape), torch.ones(n, *self._shape)

    def step(self, x, state):
        return self._step(self, x, *state)


def two_cells(m, x, g, h):
    g = m.a(m.embed(x), g)
    h = m.b(g.tanh() + m.embed(x), h)
    return {"y": m.head(h), "first": g}, (g, h)


def reads_the_new_memory(m, x, h, c):
    h, c = m.cell(m.embed(x), (h, c))
    return h * c, (h, c)


def stock_layers(m, x, h, c):
    y, state = m.lstm(m.embed(x)[:, None], (h.transpose(0, 1).contiguous(), c.transpose(0, 1).contiguous()))
    return m.head(y)[:, 0], tuple(part.transpose(0, 1) for part in state)


def rarely(x, then, otherwise):
    return torch.where(x[:, None] == RARE, then, otherwise)


def feedback(m, x, g, h):
    return two_cells_from(m, m.embed(x) + h, g, h)


def two_cells_from(m, x, g, h):
    g = m.a(x, g)
    h = m.b(g, h)
    return h, (g, h)


def state_as_input(m, x, g, h):
    return m.embed(x), two_cells_from(m, h, g, h)[1]


def rare_reset_before(m, x, g, h):
    return two_cells(m, x, rarely(x, 0, g), h)


def rare_reset_after(m, x, g, h):
    y, (g, h) = two_cells(m, x, g, h)
    return y, (rarely(x, 0, g), h)


def rare_reset_in_place(m, x, g, h):
    y, (g, h) = two_cells(m, x, g, h)
    g.view(-1, WIDTH).masked_fill_(x[:, None] == RARE, 0)
    return y, (g, h)


def rare_second_reader(m, x, g, h):
    """The extra cell reads a state that another one wrote."""
    y, state = two_cells(m, x, g, h)
    return rarely(x, m.b(m.embed(x), g), y["first"]), state


def gives_the_old_state(m, x, g, h):
    return h, two_cells(m, x, g, h)[1]


def swaps_states(m, x, g, h):
    y, (g, h) = two_cells(m, x, g, h)
    return y, (h, g)


def steps_twice(m, x, g, h):
    return two_cells(m, x, *two_cells(m, x, g, h)[1])


def keeps_a_constant(m, x, g, h):
    g = m.a(m.embed(x), g)
    return g * h, (g, h)


def unseen_feedback(m, x, g, h):
    with torch._C.DisableTorchFunction():  # As in TorchScript, or an extension.
        fed = m.embed(x) + h
    return two_cells_from(m, fed, g, h)


def limits_its_batch(m, x, g, h):
    return two_cells(m, x + torch.zeros(64, dtype=torch.int64)[: len(x)], g, h)


def prepared(model, takes="int64", device="cpu"):
    place = Gpu() if device == "cuda" else Cpu()
    stepper = as_model(model.eval(), Stage("unused.py:model").settings, place)
    return stepper, Prober(stepper).probe(Layout.parse(takes)).trial


@pytest.fixture(autouse=True)
def exact_cudnn():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(
    ("build", "takes"),
    [
        (lambda: Model(two_cells), "int64"),
        (lambda: Model(reads_the_new_memory), "int64"),
        (lambda: Model(stock_layers, (2, WIDTH)), "int64"),
        (lambda: nn.LSTM(6, WIDTH, 3), "float32[6]"),
        (lambda: nn.RNN(6, WIDTH, 2, nonlinearity="relu", bias=False), "float32[6]"),
        (lambda: nn.GRUCell(6, WIDTH), "float32[6]"),
        (lambda: nn.Linear(6, 3), "float32[6]"),
    ],
)
def test_folded_steps_equal_single_steps(device, build, takes):
    stepper, trial = prepared(build(), takes, device)
    assert foldable_rows(stepper, trial) >= 1024
    xs = (tokens(11 * 3).view(11, 3) if takes == "int64" else torch.randn(11, 3, 6)).to(device)
    with stepper.scope():
        state = stepper.initial_state(3, {})
        ys, last = take_folded(stepper, trial, xs, state)
        for t, x in enumerate(xs):
            y, state, _ = stepper.run(Call(x, state))
            torch.testing.assert_close({name: ys[name][t] for name in ys} if isinstance(ys, dict) else ys[t], y)
    torch.testing.assert_close(last, state)


@pytest.mark.parametrize(
    "step",
    [
        *(feedback, state_as_input, unseen_feedback, gives_the_old_state, swaps_states, steps_twice, keeps_a_constant),
        *(rare_reset_before, rare_reset_after, rare_reset_in_place, rare_second_reader, limits_its_batch),
    ],
)
def test_any_other_use_of_the_state_rules_folding_out(step):
    assert foldable_rows(*prepared(Model(step))) == 0


def test_a_large_intermediate_limits_the_rows():
    model = nn.Sequential(nn.Linear(2, 2**18), nn.Linear(2**18, 2))
    assert 16 <= foldable_rows(*prepared(model, "float32[2]")) <= 32


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [{"slots": 5, "chunk": 16}, {"slots": 64, "chunk": 45}])
def test_a_folded_chain_equals_the_plain_loop(sizes):
    chain = [(Model(stock_layers, (2, WIDTH)), {}), (nn.GRU(4, 40, 2), {}), (nn.Linear(40, 3), {"keep": "last"})]
    sequences = [tokens(1 + 7 * number % 120, number) for number in range(150)]
    with Pipeline(stages(chain, "cuda", **sizes), placement="streams") as pipe:
        outputs = list(pipe.map(sequences))
        assert all(stage.graphs for stage in pipe.report().stages)
    for sequence, output in list(zip(sequences, outputs, strict=True))[::5]:
        assert_matches(output, chain, sequence)
