"""A traced step gives what single steps give, and takes as much of a chunk at once as its cycles allow."""

import time

import pytest
import torch
from plain import assert_matches, stages, tokens
from step_models import Notebook, RandomGraph
from torch import nn
from traced import assert_equals_single_steps, traced

from stepline import Pipeline
from stepline.workers.compile.trace import TraceError
from stepline.workers.models.kinds import Call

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


def one_hot(m, x, g, h):
    g = g / 2 + nn.functional.one_hot(x, 50)[:, :WIDTH] + nn.functional.one_hot(g.argmax(1), num_classes=WIDTH)
    return g, (g, h)


def under_autocast(m, x, g, h):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.head(g := g / 2 + m.embed(x))
    return y, (g, h)


def scores(m, x, g, h):
    """A rare token makes the scale negative."""
    g = g / 2 + torch.distributions.Normal(m.embed(x), rarely(x, -h, h)).log_prob(g.tanh())
    return g, (g, h)


def solves(m, x, g, h):
    """A rare token makes the matrix singular, which the step handles."""
    matrices, g = rarely(x, 0, h).diag_embed(), g / 2 + m.embed(x)
    try:
        g = torch.linalg.solve(matrices, g[:, :, None])[:, :, 0]
    except torch.linalg.LinAlgError:
        g = (matrices.pinverse() @ g[:, :, None])[:, :, 0]
    return g, (g, h)


class Scan(nn.Module):
    """Layers of a state-space model that changes its state in place, and keeps all layers' in one tensor."""

    def __init__(self, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.ups, self.downs = (
            nn.ModuleList(nn.Linear(*sizes) for _ in range(layers)) for sizes in ((6, 272), (256, 6))
        )
        self.decay = nn.Parameter(torch.rand(256, 16))

    def initial_state(self, n):
        return torch.zeros(n, len(self.ups), 256, 16)

    def step(self, x, state):
        new = []
        for up, down, s in zip(self.ups, self.downs, state.unbind(1), strict=True):
            u, b = up(x.tanh() * 2).split([256, 16], 1)
            s = s * torch.exp(-u.sigmoid()[:, :, None] * self.decay.exp())
            s += u[:, :, None] * b[:, None]
            x = x + down(torch.einsum("bdn,bn->bd", s, b) / 4)
            new.append(s)
        return x, torch.stack(new, 1)


def calls_of(step, name, steps=8):
    """The rows in each call of a large operation, over a chunk of three queries."""
    rows, trial = [], step.trial
    spy = lambda x, weight, *rest, **options: rows.append(len(x)) or original(x, weight, *rest, **options)  # noqa: E731
    original, call = getattr(nn.functional, name), trial.calls[0].rows(range(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.functional, name, spy)
        step.run(Call(call.x.expand(steps, *call.x.shape), call.state), fused=False)
    return rows


@pytest.fixture(autouse=True)
def exact_cudnn():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("build", "takes"),
    [
        (lambda: Model(stock_layers, (2, WIDTH)), "int64"),
        (lambda: nn.LSTM(6, WIDTH, 3), "float32[6]"),
        (lambda: nn.RNN(6, WIDTH, 2, nonlinearity="relu", bias=False), "float32[6]"),
        (lambda: nn.GRUCell(6, WIDTH), "float32[6]"),
        (lambda: nn.Linear(6, 3), "float32[6]"),
        (Scan, "float32[6]"),
        (Notebook, "int64"),
    ],
)
def test_a_chunk_equals_single_steps(device, build, takes):
    assert_equals_single_steps(traced(build(), takes, device))


@pytest.mark.parametrize(
    "step",
    [
        *(two_cells, reads_the_new_memory, feedback, state_as_input, unseen_feedback, gives_the_old_state),
        *(swaps_states, steps_twice, keeps_a_constant, one_hot),
        *(rare_reset_before, rare_reset_after, rare_reset_in_place, rare_second_reader),
    ],
)
def test_any_use_of_the_state_is_followed(step):
    assert_equals_single_steps(traced(Model(step)))


def test_a_trace_holds_the_casts_of_autocast():
    assert_equals_single_steps(traced(Model(under_autocast)), tolerance=2e-2)


def test_a_failed_check_in_a_trace_does_what_it_does_in_the_step():
    good, bad, chain = torch.tensor([1, 2, 3] * 4), torch.tensor([1, 2, 3, RARE, 4, 5]), [(Model(solves), {})]
    with Pipeline(stages(chain, slots=2, chunk=4)) as pipe:
        for sequence, output in zip((good, bad), pipe.map([good, bad]), strict=True):
            assert_matches(output, chain, sequence)
        assert pipe.report().stages[0].layer_by_layer > 0
    with Pipeline(stages(chain := [(Model(scores), {})], slots=2, chunk=4)) as pipe:
        futures = [pipe.submit(each) for each in (good, bad)]
        assert_matches(futures[0].result(), chain, good)
        assert "Expected parameter scale" in str(futures[1].exception())
        assert pipe.report().stages[0].layer_by_layer > 0


def test_a_step_without_pieces_says_that_it_needs_no_compiler():
    assert traced(nn.Linear(6, 3), "float32[6]").compiled == "not needed"


def test_random_graphs_equal_single_steps(device):
    for seed in range(60 if device == "cpu" else 12):
        assert_equals_single_steps(traced(RandomGraph(seed), device=device), steps=1 + seed % 23, rows=1 + seed % 5)


def test_only_what_feeds_back_goes_step_by_step():
    def head_feeds_back(m, x, g, h):
        g = m.a(m.embed(x) + h, g)
        return m.head(g), (g, m.head(g).repeat(1, 6))

    assert calls_of(traced(Scan(), "float32[6]"), "linear") == [24] * 8
    assert calls_of(traced(Model(two_cells)), "linear") == [24]
    assert sorted(calls_of(traced(Model(head_feeds_back)), "linear")) == [3] * 8 + [24]


def test_each_layer_of_a_stock_stack_is_a_loop_of_its_own(monkeypatch):
    step, asked = traced(Model(stock_layers, (2, WIDTH))), []
    monkeypatch.setattr(
        "stepline.workers.compile.step._Layers.cell_steps", lambda _, kind, xs, *rest: asked.append(len(xs))
    )
    calls_of(step, "linear")
    assert asked == [24, 24]


def test_an_input_with_a_leading_time_dimension_stays_out_of_the_loop():
    def time_first(m, x, h, c):
        h, c = m.cell(m.embed(x[None])[0], (h, c))
        return h, (h, c)

    step = traced(Model(time_first))
    assert step.program.layerwise_share > 0.5
    assert_equals_single_steps(step)


def test_equal_layers_share_their_pieces_and_keep_outer_products_in_their_loops():
    shallow, deep = (traced(Scan(layers), "float32[6]").program for layers in (3, 9))
    assert shallow.pieces.keys() == deep.pieces.keys()
    assert deep.row_bytes == 256 * 4 + 16 * 4


def test_a_large_intermediate_shortens_the_span():
    step = traced(nn.Sequential(nn.Linear(2, 2**19), nn.Linear(2**19, 2)), "float32[2]")
    assert calls_of(step, "linear") == [6] * 8
    assert_equals_single_steps(step, steps=5)


def test_a_write_into_large_state_copies_nothing():
    step = traced(Notebook())
    call = step.trial.calls[0].copy()
    result = step.run(Call(call.x[None], call.state, active=torch.ones(1, call.size, dtype=torch.bool)), fused=False)
    assert result.state["state[1]"] is call.state["state[1]"]


def counts_its_calls(m, x, g, h):
    global calls
    calls = 1
    return g + 1, (g, h)


def catches_the_refusal(m, x, g, h):
    try:
        return g + len(x.tolist()) * 0, (g, h)
    except Exception:
        return g, (g, h)


class WritesThroughAView(Notebook):
    def step(self, x, state):
        state[1][:, 3].copy_(x[:, None])
        return x, state


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Model(limits_its_batch), "depends on how its batch lies in memory"),
        (Model(lambda m, x, g, h: (g if (x == RARE).any() else g + 0, (g, h))), r"values.*\(test_step.py:\d+\)$"),
        (Model(lambda m, x, g, h: (g + torch.zeros(1).add_(x.float()[0] * 0), (g, h))), r"\(test_step.py:\d+\)$"),
        (Model(catches_the_refusal), "with tolist"),
        (Model(lambda m, x, g, h: (torch.tensor([i + 1 for i in x.tolist()]), (g, h))), "with tolist"),
        (Model(lambda m, x, g, h: (torch.stack([row + 1 for row in g]), (g, h))), "depend on the batch size"),
        (Model(lambda m, x, g, h: (g + torch.randn_like(g), (g, h))), "global generator"),
        (Model(lambda m, x, g, h: time.sleep(0) or (g + 1, (g, h))), r"calls sleep\(\)"),
        (Model(counts_its_calls), "sets a global variable"),
        (WritesThroughAView(), "would copy all of it"),
    ],
)
def test_a_step_that_no_graph_holds_is_not_traced(model, reason):
    with pytest.raises(TraceError, match=reason):
        traced(model)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [{"slots": 5, "chunk": 16}, {"slots": 64, "chunk": 45}])
def test_a_chain_of_stock_cells_equals_the_plain_loop(sizes):
    chain = [(Model(stock_layers, (2, WIDTH)), {}), (nn.GRU(4, 40, 2), {}), (nn.Linear(40, 3), {"keep": "last"})]
    sequences = [tokens(1 + 7 * number % 120, number) for number in range(150)]
    with Pipeline(stages(chain, "cuda", **sizes), placement="streams") as pipe:
        outputs = list(pipe.map(sequences))
        assert all(stage.graphs for stage in pipe.report().stages)
    for sequence, output in list(zip(sequences, outputs, strict=True))[::5]:
        assert_matches(output, chain, sequence)
