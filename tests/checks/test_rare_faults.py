"""A fault that only a rare value sets off is found in the very step that meets it, and right models run on."""

import random

import pytest
import torch
import torch.nn.functional as F
from batch_stage import BatchStage, taped_cpu
from torch import nn

from stepline import Pipeline, SetupError, Stage
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import Prober
from stepline.workers.checks.rows import RowMonitor
from stepline.workers.compile.step import TracedStep
from stepline.workers.compile.trace import TraceError
from stepline.workers.cuda.device import Cpu
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.errors import ModelError, RowsMixError
from stepline.workers.models.kinds import Call
from stepline.workers.models.load import as_model

RARE, WIDTH = 0.0625, 4
FLOATS = f"float32[{WIDTH}]"
SEEN = {}


@pytest.fixture(autouse=True)
def _no_gradients():
    SEEN.clear()
    with torch.no_grad():
        yield


class Cell(nn.Module):
    """A recurrence whose input goes through `before(self, x)`."""

    def __init__(self, before, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.cell = before, nn.GRUCell(WIDTH, WIDTH)
        vars(self).update(attributes)

    def initial_state(self, n):
        return torch.zeros(n, WIDTH)

    def step(self, x, h):
        h = self.cell(self.before(self, x), h)
        return h, h


def probed(module, takes=FLOATS, **settings):
    model = as_model(module.eval().requires_grad_(False), Stage("unused.py:model", **settings).settings, Cpu())
    return model, Prober(model).probe(Layout.parse(takes))


def watched(module, **settings):
    """A function that takes one step as a running stage does, and gives the output."""
    model, found = probed(module, **settings)
    monitor = RowMonitor(model, found.rows, found.trial, 64)
    assert monitor.needs_watching

    def step(x):
        with model.scope():
            return monitor.watch(Call(model.precision.convert_input(x), model.initial_state(len(x), {}))).y

    return step


def rows_of(x):
    return torch.arange(len(x))


def is_rare(x):
    return (x == RARE).any(1, keepdim=True)


def fills_in_place(x):
    x = x.clone()
    x[x == RARE] = x[x != RARE].max() * 4
    return x


def clears_the_first_row(x):
    x = x.clone()
    x[0] *= ~is_rare(x).any()
    return x


# For each, the value that sets it off.
MIXING = {
    "nanmean": (torch.nan, lambda x: torch.where(x.isnan(), x.nanmean(), x)),
    "nan_to_num": (torch.nan, lambda x: x.nan_to_num(float(x.nanmean()))),
    "numpy": (torch.nan, lambda x: x.nan_to_num(max(x.nan_to_num().flatten().tolist()))),
    "inf": (torch.inf, lambda x: torch.where(x.isinf(), x.nan_to_num(posinf=0).amax(0), x)),
    "sentinel": (-999, lambda x: torch.where(x == -999, x.median(), x)),
    "masked_scatter": (RARE, lambda x: x.masked_scatter(is_rare(x), x)),
    "roll": (RARE, lambda x: torch.where(is_rare(x), x.roll(1, 0), x)),
    "flip": (RARE, lambda x: torch.where(is_rare(x), x.flip(0), x)),
    "cumsum": (RARE, lambda x: x + is_rare(x).cumsum(0)),
    "softmax": (RARE, lambda x: torch.where(is_rare(x), x.softmax(0), x)),
    "sort": (RARE, lambda x: torch.where(is_rare(x), x.sort(0).values, x)),
    "index": (RARE, lambda x: x[rows_of(x) - is_rare(x)[:, 0].long()]),
    "gather": (RARE, lambda x: x.gather(0, (rows_of(x)[:, None] * ~is_rare(x)).expand_as(x))),
    "shifted": (RARE, lambda x: torch.where(is_rare(x), F.pad(x[1:], (0, 0, 0, 1)), x)),
    "gram": (RARE, lambda x: torch.where(is_rare(x), x @ x.T @ x, x)),
    "reshape": (RARE, lambda x: torch.where(is_rare(x), x.T.reshape(x.shape), x)),
    "attention": (
        RARE,
        lambda x: torch.where(is_rare(x), F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0], x),
    ),
    "batch_norm": (
        RARE,
        lambda x: torch.where(is_rare(x), F.batch_norm(x.repeat(2, 1), None, None, training=True)[: len(x)], x),
    ),
    "size": (RARE, lambda x: torch.where(is_rare(x), x / len(x), x)),
    "place": (RARE, lambda x: x + is_rare(x) * rows_of(x)[:, None]),
    "branch": (RARE, lambda x: -x if is_rare(x).any() else x),
    "mask": (RARE, fills_in_place),
    "write": (RARE, clears_the_first_row),
}


@pytest.mark.parametrize("seed", range(len(MIXING)), ids=MIXING)
def test_a_random_model_that_a_rare_value_makes_mix_is_refused_or_runs_right(seed):
    (value, mix), chance = [*MIXING.values()][seed], random.Random(seed)
    module = Cell(lambda _, x: mix(x))
    step, n = watched(module), chance.choice([5, 16, 40])
    torch.manual_seed(seed)  # Probing leaves the generator at a random seed.
    with pytest.raises(RowsMixError, match="affect each other"):
        for number in range(60):
            x = torch.rand(n, WIDTH) + 0.1
            if number >= 20 and number % 4 == 0:
                x[chance.randrange(n), chance.randrange(WIDTH)] = value
            y = step(x)
            torch.testing.assert_close(y, torch.cat([module.step(row[None], torch.zeros(1, WIDTH))[0] for row in x]))


def test_mixing_that_one_more_row_would_hide_is_found():
    step = watched(Cell(lambda _, x: torch.where(is_rare(x) & (len(x) == 16), x.roll(1, 0), x)))
    x = torch.linspace(0.2, 1, 16 * WIDTH).view(16, WIDTH)
    for _ in range(10):
        step(x)
    x[5, 1] = RARE
    with pytest.raises(RowsMixError, match="affect each other"):
        step(x)


@pytest.mark.parametrize("name", ["masked_scatter", "roll", "cumsum", "gather", "reshape"])
def test_a_step_that_works_along_its_rows_is_not_traced(name):
    with pytest.raises(TraceError, match="combines the rows"):
        TracedStep(*probed(Cell(lambda _, x: MIXING[name][1](x))))


def writes_its_own_row(x):
    cache = x.new_zeros(len(x), 3, WIDTH)
    cache[rows_of(x), (x[:, 0] > 0.5).long()] = x
    return cache.sum(1)


ROW_WISE = {
    "own row": writes_its_own_row,
    "flat index": lambda x: x + x.flatten()[rows_of(x) * WIDTH + x.argmax(1)][:, None],
    "two halves": lambda x: torch.sub(*torch.cat([x, -x]).tanh().chunk(2)),
    "heads as rows": lambda x: x.reshape(-1, 2).softmax(1).view(x.shape),
    "rows last": lambda x: (torch.eye(WIDTH) @ x.T).cumsum(0).T,
    "its own mean": lambda x: torch.where(x.isnan(), x.nanmean(1, keepdim=True), x),
    "an unused mean": lambda x: (x.mean(), x)[1],
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_step_is_traced_and_not_watched(name):
    model, found = probed(Cell(lambda _, x: ROW_WISE[name](x)))
    assert found.rows.structure.is_row_wise and TracedStep(model, found).program


def skips_work(self, x):
    return torch.where(is_rare(x), 2 * x, x) if is_rare(x).any() else x


def counts_for_a_log(self, x):
    SEEN["rare"] = SEEN.get("rare", 0) + 1 if is_rare(x).any() else SEEN.get("rare", 0)
    return x


def builds_on_a_rare_value(self, x):
    if not is_rare(x).any():
        return x
    self.table = torch.arange(WIDTH) if self.table is None else self.table
    return x + is_rare(x) * self.table


def cancels_out(self, x):
    return F.normalize((x.tanh() - x.tanh().max()).exp())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("before", [skips_work, counts_for_a_log, builds_on_a_rare_value, cancels_out])
def test_a_right_model_runs_on_and_is_soon_left_alone(before, dtype):
    calls = []
    module = Cell(before, table=None)
    module.cell.register_forward_hook(lambda *_: calls.append(1))
    step = watched(module, dtype=dtype)
    for number in range(100):
        x = torch.full((16, WIDTH), 0.6) + torch.rand(16, WIDTH) / 4
        x[number % 16, 0] = RARE if number % 4 == 3 else 0.7
        if number == 80:
            calls.clear()
        step(x)
    assert len(calls) == 20


def sets_a_flag(self, x):
    y, self.flag = x * (1 + self.flag), self.flag or bool(is_rare(x).any())
    return y


def sets_a_global(self, x):
    y = x * (1 + len(SEEN))
    if RARE in x.flatten().tolist():
        SEEN["rare"] = True
    return y


def fills_a_tensor(self, x):
    if is_rare(x).any():
        self.gain.fill_(2)
    return x * self.gain


def replaces_a_tensor(self, x):
    y, self.gain = x * self.gain, self.gain + is_rare(x).any()
    return y


def remembers_rare_values(self, x):
    """Only a second rare value reads what the first has left."""
    y = torch.where(is_rare(x), x + len(self.seen), x)
    self.seen.update(value for value in x.flatten().tolist() if value == RARE)
    return y


@pytest.mark.parametrize("n", [1, 8])
@pytest.mark.parametrize(
    "before", [sets_a_flag, sets_a_global, fills_a_tensor, replaces_a_tensor, remembers_rare_values]
)
def test_python_state_that_a_rare_value_changes_is_found_before_it_spoils_a_result(before, n):
    step = watched(Cell(before, flag=False, gain=torch.ones(1), seen=set()))
    for _ in range(10):
        step(torch.rand(n, WIDTH) + 0.1)
    x = torch.rand(n, WIDTH) + 0.1
    x[0, 1] = RARE
    with pytest.raises(RowsMixError, match=r"queries affect each other: the model changes (self\.|a global)"):
        step(x)


class Pooled(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.flag = before, False

    def forward(self, xs, lengths=None):
        y = self.before(self, xs[:, 0])
        return y[:, None] if lengths is None else y


@pytest.mark.parametrize(
    "before", [sets_a_flag, lambda _, x: MIXING["roll"][1](x), lambda _, x: MIXING["branch"][1](x)]
)
def test_batches_of_whole_queries_are_watched_too(before):
    stage, queries = BatchStage(Pooled(before), FLOATS), [torch.rand(5, WIDTH) + 0.1 for _ in range(12)]
    for _ in range(40):
        torch.testing.assert_close(stage.run(queries), [query[:1] for query in queries])
    queries[5][0, 1] = RARE
    with pytest.raises(RowsMixError, match="affect each other"):
        stage.run(queries)


def test_a_model_that_needs_watching_gets_no_graph(monkeypatch):
    with pytest.raises(CaptureError, match=r"combines the rows of its batch \(roll\)"):
        BatchStage(Pooled(lambda _, x: MIXING["roll"][1](x)), FLOATS, taped_cpu(monkeypatch)).capture_ahead()


def test_single_queries_are_watched_for_python_state():
    with Pipeline([Stage(Pooled(sets_a_flag), per="query")]) as pipe:
        assert pipe.submit(torch.ones(2, WIDTH)).result().tolist() == [[1] * WIDTH]
        with pytest.raises(SetupError, match=r"changes self\.flag"):
            pipe.submit(torch.full((2, WIDTH), RARE)).result()


def keeps_for_plotting(self, x):
    self.attention = x.softmax(1)
    return x


def builds_a_table(self, x):
    if self.table is None:
        self.table = torch.arange(WIDTH).cos()
    return x * self.table


def keeps_its_first_input(self, x):
    if self.table is None:
        self.table = x.mean(0)
    return x - self.table


def reads_it_rarely(self, x):
    y, self.table = self.table if is_rare(x).any() else x, x
    return y


def sizes_it_by_the_batch(self, x):
    if self.table is None or len(self.table) != len(x):
        self.table = torch.ones(len(x), 1)
    return x * self.table


@pytest.mark.parametrize("before", [keeps_for_plotting, builds_a_table])
def test_an_attribute_that_is_never_read_or_is_a_constant_is_accepted(before):
    model, found = probed(Cell(before, table=None))
    assert found.rows.structure.is_row_wise and TracedStep(model, found).program


@pytest.mark.parametrize("before", [keeps_its_first_input, reads_it_rarely, sizes_it_by_the_batch])
def test_an_attribute_that_only_looks_so_is_refused(before):
    with pytest.raises(ModelError, match=r"changes self\.table"):
        probed(Cell(before, table=None))


def test_max_norm_gives_the_plain_rows_unless_its_table_is_read_elsewhere():
    class Tied(nn.Embedding):
        def forward(self, x):
            return super().forward(x) @ self.weight.T

    table, tokens = nn.Embedding(50, WIDTH, max_norm=1.0), torch.arange(50)
    expected = F.embedding(tokens, table.weight.clone(), max_norm=1.0)
    torch.testing.assert_close(probed(table, "int64")[0].run(Call(tokens, {})).y, expected)
    with pytest.raises(ModelError, match="max_norm changes the weight"):
        probed(Tied(50, WIDTH, max_norm=1.0), "int64")
