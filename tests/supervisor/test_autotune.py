"""Choosing sizes. The timings are made up, so nothing here depends on this machine's speed."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from stepline import Pipeline, Stage
from stepline.config import Config
from stepline.ipc.control import ModelSpec
from stepline.ipc.costs import Costs, Timing
from stepline.ipc.layout import Layout
from stepline.supervisor.autotune import Tuner, Workload
from stepline.supervisor.placement import place
from stepline.supervisor.sizing import StagePlan, cpu_work, slots_limit, tuners
from stepline.workers.cuda.device import Cpu
from stepline.workers.engine.timing import TimingCache, search
from stepline.workers.models.load import as_model

WIDTHS = [64, 128, 256, 512, 1024, 2048, 4096]
LONG, SHORT = tuple(range(100, 1001, 10)), tuple(range(5, 41))


def costs(least, per_row, gpu_sharers=2, widths=WIDTHS):
    """A step takes `least` microseconds plus `per_row` for each row, and moving the state half as long."""
    steps = [(least + per_row * width) * 1e-6 for width in widths]
    return Costs(tuple(Timing(width, step / 2, step) for width, step in zip(widths, steps, strict=True)), gpu_sharers)


LARGE, SMALL, ON_CPU = costs(20, 0.08), costs(5, 0.005), costs(200, 50, gpu_sharers=0, widths=WIDTHS[:3])


def tuner(lengths=LONG, count=None, usual=1024, most=4096, free=2**36, gives="float32[80]", **settings):
    spec = ModelSpec(Layout.parse("int64"), Layout.parse(gives), {}, False, operations=10, state_bytes=12288)
    return Tuner(Stage("m.py:M", **settings).settings, spec, Workload(lengths, count), usual, most, free)


def test_a_large_job_gets_wide_batches():
    assert tuner(count=32768).choose(LARGE)[0] >= 1024


def test_only_a_short_job_takes_shorter_chunks_for_want_of_compiled_kernels():
    def chunk(count):
        warm = tuner(count=count)
        return replace(warm, spec=replace(warm.spec, uncompiled_operations=400)).choose(None)[1]

    assert (chunk(8), chunk(32768), chunk(None)) == (4, 16, 16)


def test_a_small_model_gets_long_chunks_unless_its_queries_are_short():
    assert tuner(slots=64).choose(SMALL) == (64, 64)
    assert tuner().choose(SMALL)[1] in (32, 64)
    assert tuner(SHORT).choose(LARGE)[1] <= 8


def test_a_batch_is_no_wider_than_pays():
    assert tuner(usual=64).choose(costs(0, 50, gpu_sharers=0, widths=WIDTHS[:3]))[0] == 64


def test_outside_a_job_a_slow_batch_lasts_no_longer_than_it_would_untimed():
    heavy = costs(5000, 50, gpu_sharers=0)
    slots, chunk = tuner(usual=64).choose(heavy)
    assert slots > 64 and heavy.seconds(slots, chunk) <= heavy.seconds(64, 16)
    assert tuner(usual=64, count=10**6).choose(heavy)[0] >= 1024


def test_outside_a_job_a_lone_query_waits_for_no_long_chunk():
    small = costs(100, 0.1, gpu_sharers=0)
    assert tuner(usual=64, most=64).choose(small) == (64, 16)
    assert tuner(usual=64, most=64, count=10**6).choose(small)[1] > 16


def test_outside_a_job_a_cpu_does_not_count_on_full_batches_to_pay_for_a_short_chunk():
    model = costs(150, 10, gpu_sharers=0)
    assert tuner(tuple(range(30, 300)), usual=64, count=10**6).choose(model)[1] == 8
    assert tuner(tuple(range(30, 300)), usual=64).choose(model)[1] == 16


def test_a_shared_card_is_timed_beyond_the_widest_batch():
    chooser = tuner(most=1024)
    timed = costs(20, 0.08, widths=chooser.widths_to_time(gpu_sharers=2))
    assert timed.timings[-1].rows == 2048 and chooser.choose(timed)[0] == 1024


def test_given_sizes_and_limits_are_kept_whatever_the_timings():
    draw = random.Random(0)
    for _ in range(200):
        given = {key: draw.choice(["auto", 1, 3, 100]) for key in ("slots", "chunk")}
        most, free = draw.choice([1, 5, 256, 4096]), 2 ** draw.randrange(10, 37)
        chooser = tuner(draw.choice([(), (1,), SHORT, LONG]), most=most, free=free, **given)
        timed = costs(draw.uniform(1, 1e4), draw.uniform(0, 10), draw.randrange(3), chooser.widths_to_time())
        slots, chunk = chooser.choose(draw.choice([timed, None]))
        assert given["slots"] in ("auto", slots) and given["chunk"] in ("auto", chunk) and min(slots, chunk) >= 1
        if given["slots"] == "auto":
            assert slots <= most and (slots == 1 or 3 * slots * (12288 + 4 * chunk * 328) <= free)


def made_up_chain(workload, *settings, gives="float32[80]"):
    stations = place(Config(stages=[Stage("m.py:M", **each).settings for each in settings]), [])
    spec = [ModelSpec(Layout.parse("int64"), Layout.parse(gives), {}, False)] * len(stations)
    loaded = [[SimpleNamespace(slots=None, chunk=None, free_bytes=2**40)]] * len(stations)
    return stations, tuners(stations, spec, loaded, [slots_limit(each, workload.count) for each in stations], workload)


def test_lengths_hold_until_a_stage_changes_them():
    _, found = made_up_chain(Workload(SHORT), {}, {"per": "query"}, {"keep": "last"}, {})
    assert [each.workload.lengths for each in found] == [SHORT, SHORT, (), (1,)]


@pytest.mark.parametrize(
    ("workload", "keep", "most"),
    [
        (Workload(LONG), "all", 1024),
        (Workload((10**5,)), "all", 64),
        (Workload((10**5,)), "last", 512),
        (Workload((), 9), "all", 16),
    ],
)
def test_slots_are_bounded_by_the_queries_and_by_what_the_supervisor_holds_of_them(workload, keep, most):
    assert made_up_chain(workload, {"keep": keep})[1][0].most_slots == most


def test_cores_follow_the_timings_only_where_the_stages_take_equally_many_steps():
    def work(first):
        stations, found = made_up_chain(Workload(), first, {})
        stages = [
            StagePlan(s, t.spec, 64, 16, costs(0, c, 0)) for s, t, c in zip(stations, found, (400, 100), strict=True)
        ]
        return cpu_work(stages, {"s0r0": 2, "s1r0": 1})

    assert work({})["s0r0"] / work({})["s1r0"] == pytest.approx(8, 0.01)
    assert work({"keep": "last"}) is None and work({"generate": {"max_steps": 9}}) is None


def test_a_short_job_is_not_timed():
    assert tuner(count=100).widths_to_time() == [] and tuner(count=100).choose(None) == (1024, 16)
    assert tuner(count=4096).widths_to_time() == tuner().widths_to_time() == WIDTHS


def test_a_batch_of_short_queries_takes_fewer_steps():
    assert ON_CPU.best_steps(np.array([32] * 60 + [3] * 4), 32) == 32
    assert ON_CPU.best_steps(np.array([32] * 4 + [8] * 60), 32) == 8
    assert ON_CPU.best_steps(np.array([2] + [1] * 63), 32) == 1


@pytest.mark.parametrize(
    ("step", "widest"),
    [
        (lambda width: 1e-5, 4096),
        (lambda width: 1e-6 * max(width, 256), 1024),
        (lambda width: 1.0, 64),
        (lambda width: 1e-5 / (width < 512), 256),
    ],
    ids=["ever cheaper", "levels off", "slow", "raises"],
)
def test_the_search_stops_where_more_rows_bring_nothing(step, widest):
    assert search(WIDTHS, lambda width: Timing(width, 0, step(width)))[-1].rows == widest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cached_step(step, width=8, **settings):
    """What the cache answers, where measuring would give `step`."""
    model = as_model(nn.GRUCell(4, width), Stage("m.py:M", **settings).settings, Cpu())
    return TimingCache(model).timing(64, lambda rows: Timing(rows, 0.0, step)).step


def test_a_relative_cache_starts_from_the_working_folder_and_not_from_the_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPLINE_CACHE", "cache")
    (project := tmp_path / "project").mkdir()
    (project / "job.yaml").write_text("stages: [{model: 'model.py:where', per: query, takes: int64}]")
    (project / "model.py").write_text(
        "import torch\nfrom stepline.workers.disk_cache import cache_folder\n"
        "def where(x):\n    return torch.tensor([list(bytes(cache_folder()))])"
    )
    with Pipeline.from_config(project / "job.yaml") as pipe:
        assert bytes(pipe.submit([1]).result().tolist()) == bytes(tmp_path / "cache")


def test_timings_are_kept_for_the_same_shapes_and_settings(folder):
    assert [cached_step(1.0), cached_step(2.0, name="other", slots=3)] == [1.0, 1.0]
    assert [cached_step(3.0, width=9), cached_step(4.0, keep="last")] == [3.0, 4.0]
    assert [path.suffix for path in folder.iterdir()] == [".json"] * 3


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"64": [0, 0]}', b'{"64": [NaN, 1]}', b'{"64": [1]}'])
def test_a_damaged_cache_is_measured_again(folder, damage):
    cached_step(1.0)
    next(folder.iterdir()).write_bytes(damage)
    assert [cached_step(2.0), cached_step(3.0)] == [2.0, 2.0]


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("not a folder")
    assert [cached_step(1.0), cached_step(2.0)] == [1.0, 2.0]


class Sum(nn.Module):
    """Fails in a batch of more than 256."""

    def initial_state(self, n):
        return torch.zeros(n)

    def step(self, x, total):
        total = total + x * torch.ones(256)[: len(x)]
        return total, total


def test_a_pipeline_follows_its_timings_and_gives_the_same_results(folder, device):
    queries = [torch.arange(float(1 + i % 5 if i % 50 else 300)) for i in range(600)]

    def run():
        with Pipeline([Stage(Sum(), takes="float32", device=device)]) as pipe:
            assert all(torch.equal(y, x.cumsum(0)) for x, y in zip(queries, pipe.map(queries), strict=True))
            return pipe.report().stages[0].slots

    assert run() <= 256
    (path,) = folder.iterdir()
    timed = list(json.loads(path.read_text()))
    # On a GPU that other tests share, a batch may look slow enough to end the search.
    assert timed == ["64", "128", "256"] or (device == "cuda" and timed in (["64"], ["64", "128"]))
    path.write_text(json.dumps({64: [0, 1e-4], 128: [0, 1e-4], 256: [0, 9e-3]}))
    assert run() == 128
