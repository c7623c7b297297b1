"""A model that mixes rows is refused or runs right, and a model that does not is never refused."""

import itertools
import json
import random
import subprocess
import sys

import pytest
import torch
from plain import assert_matches, stages
from torch import nn

from stepline import Pipeline, PipelineError, SetupError, Stage
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import Prober
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.errors import ModelError
from stepline.workers.models.kinds import Call
from stepline.workers.models.load import as_model

WIDTH = 4


def probed(model, takes=f"float32[{WIDTH}]", device="cpu", **settings):
    with torch.no_grad():
        stepper = as_model(
            model.eval(), Stage("unused.py:model", **settings).settings, Gpu() if device == "cuda" else Cpu()
        )
        return stepper, Prober(stepper).probe(Layout.parse(takes))


class Faulty(nn.Module):
    """A small recurrence. `leak` makes one number, or a row, of the batch's input, state or ages."""

    def __init__(self, source, leak, trigger=None, gain=1.0):
        super().__init__()
        self.source, self.leak, self.trigger, self.gain = source, leak, trigger, gain
        self.mix = nn.Linear(WIDTH, WIDTH)

    def initial_state(self, n):
        return torch.zeros(n, WIDTH), torch.zeros(n, 1)

    def step(self, x, state):
        h, age = state
        leaked = LEAKS[self.leak]({"input": x[:, :1], "state": h[:, :1], "age": age}[self.source])
        if self.trigger is not None:
            leaked = (leaked - self.trigger).clamp(min=0)
        h = torch.tanh(self.mix(x.clamp(-1, 1)) + h / 2)
        return h + self.gain * leaked, (h, age + 1)


LEAKS = {
    "first": lambda v: v[0],
    "last": lambda v: v[-1],
    "max": lambda v: v.max(),
    "min": lambda v: v.min(),
    "mean": lambda v: v.mean(0),
    "host max": lambda v: v.new_full((), float(v.abs().max())),
    "neighbour": lambda v: v.roll(1, 0),
    "running sum": lambda v: v.cumsum(0),
    "softmax": lambda v: v.softmax(0),
    "sorted": lambda v: v.sort(0).values,
    "own": lambda v: v,
}
MIXING = [leak for leak in LEAKS if leak != "own"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("source", ["input", "state", "age"])
def test_every_way_of_mixing_is_refused_at_start(device, source, dtype):
    for leak, gain in itertools.product(MIXING, (1.0, 0.05)):
        with pytest.raises(ModelError, match="affect each other"):
            probed(Faulty(source, leak, gain=gain), device=device, dtype=dtype)
    probed(Faulty(source, "own"), device=device, dtype=dtype)


@pytest.mark.parametrize("leak", ["max", "host max", "neighbour", "mean"])
def test_mixing_that_only_a_loud_neighbour_sets_off_is_refused_at_start(device, leak):
    with pytest.raises(ModelError, match="when only other rows do"):
        probed(Faulty("input", leak, trigger=500.0), device=device)


def test_mixing_that_only_one_token_sets_off_is_refused_at_start():
    class Resets(nn.Embedding):
        def forward(self, x):
            return super().forward(x) * (x.roll(1) != 49)[:, None]

    with pytest.raises(ModelError, match="when only other rows do"):
        probed(Resets(50, WIDTH), "int64")


@pytest.mark.parametrize("seed", range(8))
def test_a_random_faulty_model_is_refused_or_runs_right(seed):
    """Its fault lies beyond what start-up tries: in old rows, or in inputs louder than the extremes."""
    chance = random.Random(seed)
    source = ("age", "input")[seed % 2]
    trigger = chance.choice([10.0, 50.0]) if source == "age" else 1e5
    model = Faulty(
        source, chance.choice(["first", "last", "max", "host max"]), trigger, 1e-2 if seed % 2 == 0 else 1e-6
    )
    chain = [
        (model, {"takes": f"float32[{WIDTH}]", "slots": chance.choice([3, 8, 32]), "chunk": chance.choice([1, 8])})
    ]
    queries = [torch.rand(chance.randint(5, 150), WIDTH) * (1e7 if i % 7 == 6 else 1) for i in range(60)]
    try:
        with Pipeline(stages(chain)) as pipe:
            outputs = list(pipe.map(queries))
    except SetupError as error:
        assert "affect each other" in str(error) and isinstance(error, PipelineError)
        return
    for query, output in zip(queries, outputs, strict=True):
        assert_matches(output, chain, query, 1e-3)


def test_a_fault_that_makes_no_single_number_is_found_by_sampling(device):
    chain = [(Faulty("age", "neighbour", trigger=40.0), {"takes": f"float32[{WIDTH}]", "slots": 8, "chunk": 4})]
    lengths = itertools.cycle([30, 500, 70, 900, 200])
    with pytest.raises(SetupError, match="failed a check while it ran"), Pipeline(stages(chain, device)) as pipe:
        for _ in pipe.map(torch.rand(length, WIDTH) for length in lengths):
            pass


def test_a_fault_of_wide_batches_alone_is_refused():
    def late_rows(x):
        return x + (torch.arange(len(x)) >= 20)[:, None]

    with (
        pytest.raises(SetupError, match="when a row runs alone"),
        Pipeline([Stage(late_rows, takes="float32[2]", slots=32)]),
    ):
        pass


def test_a_job_that_fails_a_check_publishes_nothing_and_keeps_nothing(tmp_path):
    (tmp_path / "m.py").write_text("def reset(x):\n    return x * ~(x == 7).any()\n")
    (tmp_path / "job.yaml").write_text("input: q.jsonl\noutput: o.jsonl\nstages: [{model: 'm.py:reset', per: step}]\n")
    rows = [[1, 2, 3]] * 3000 + [[1, 7, 3], [4, 5, 6]] * 50
    (tmp_path / "q.jsonl").write_text("".join(json.dumps({"input": row}) + "\n" for row in rows))
    done = subprocess.run(
        [sys.executable, "-m", "stepline", "run", tmp_path / "job.yaml"], capture_output=True, text=True
    )
    assert done.returncode == 2 and "affect each other" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "o.jsonl").exists() and not (tmp_path / "o.jsonl.job/journal").exists()


class Chaotic(nn.Module):
    """One step magnifies a rounding error a millionfold."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, 64)

    def forward(self, x):
        y = self.mix(x).sigmoid()
        for _ in range(25):
            y = 3.9 * y * (1 - y)
        return y


class Ties(nn.Module):
    """All its scores are equal but for rounding."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(WIDTH, 512)
        self.scores = nn.Parameter(1 + 1e-7 * torch.randn(512, 50))

    def forward(self, x):
        return (self.wide(x) @ self.scores).argmax(1)


class Experts(nn.Module):
    """Which rows share a product depends on all of them."""

    def __init__(self):
        super().__init__()
        self.wide, self.route = nn.Linear(WIDTH, 256), nn.Linear(256, 3)
        self.experts = nn.ModuleList(nn.Linear(256, 40) for _ in range(3))

    def forward(self, x):
        x = self.wide(x * 8 - 4)
        choice, y = self.route(x).argmax(1), x.new_zeros(len(x), 40)
        for number, expert in enumerate(self.experts):
            if (mine := choice == number).any():
                y[mine] = expert(x[mine])
        return {"y": y, "best": y.argmax(1)}


class TrimmedCache(nn.Module):
    """It reads its cache up to the oldest row's position, and masks the rest."""

    def __init__(self):
        super().__init__()
        self.key = nn.Linear(WIDTH, 16)

    def initial_state(self, n):
        return torch.zeros(n, 64, 16), torch.zeros(n, dtype=torch.long)

    def step(self, x, state):
        (keys, at), query = state, self.key(x)
        keys[torch.arange(len(x)), at] = query
        seen = keys[:, : int(at.max()) + 1]
        mask = torch.arange(seen.shape[1]) <= at[:, None]
        return nn.functional.scaled_dot_product_attention(query[:, None], seen, seen, mask[:, None])[:, 0], (
            keys,
            at + 1,
        )


class Strict(nn.Linear):
    def forward(self, x):
        assert (x.abs() < 100).all(), "out of range"
        return super().forward(x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("make", [Chaotic, Ties, Experts, TrimmedCache, lambda: Strict(WIDTH, 3)])
def test_a_right_model_is_never_refused(device, make, dtype):
    for seed in range(2):
        torch.manual_seed(seed)
        _, found = probed(make(), device=device, dtype=dtype)
        with torch.no_grad():
            found.rows.at_full_width(found.trial, 70)
            for size in (2, 7, 33, 64):
                mixed = found.trial.of_mixed_ages().rows([row % 5 for row in range(size)])
                found.rows.while_running(Call(torch.randn_like(mixed.x), mixed.state), [0, size - 1])


class Aliased(nn.Module):
    def __init__(self, halves):
        super().__init__()
        self.halves = halves

    def initial_state(self, n):
        return torch.zeros(n, WIDTH), torch.zeros(n, WIDTH)

    def step(self, x, state):
        total = state[0].clamp_(max=100) + x
        return total - state[1], torch.cat([total, total], 1).chunk(2, 1) if self.halves else (total, total[:])


def test_state_tensors_may_overlap_only_if_none_changes_in_place():
    with pytest.raises(ModelError, match=r"state\[0\] and state\[1\] are the same memory"):
        probed(Aliased(halves=False))
    assert probed(Aliased(halves=True))[1].trial.changed == {"state[0]"}
