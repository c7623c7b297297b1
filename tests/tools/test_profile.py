import json
import re
import time
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

from stepline.config import load_config
from stepline.console import Console
from stepline.ipc.control import Activity, Recording, StartProfile, StopProfile
from stepline.signals import Signals
from stepline.tools.profile import measure
from stepline.tools.profile.measure import Timeline
from stepline.tools.session import read_sample, started

BUSY, STARVED, BLOCKED, OVERHEAD = Activity


@pytest.fixture(autouse=True)
def one_pass(monkeypatch):
    monkeypatch.setattr(measure, "_MOST_PASSES", 1)


@pytest.mark.parametrize("waits_on_device", [False, True])
def test_every_moment_has_one_activity(waits_on_device):
    # The second batch runs right behind the first. The third is launched at 16, and starts at 18.
    launched, starts, ends = np.array([[11, 11.5, 16], [11, 12, 18], [12, 13, 19]])
    changes = [(0, STARVED), (11, OVERHEAD), (12.5, BLOCKED), (15, OVERHEAD), (18.5, STARVED)]
    recording = Recording(launched, starts, ends, np.array([4, 3, 2]), 0, changes, waits_on_device, 0, 0)
    timeline = Timeline.of("stage", recording, 10, 20)
    waiting = [(5, 6, OVERHEAD, 0), (6, 8, STARVED, 0)] if waits_on_device else [(5, 8, OVERHEAD, 0)]
    before = [(0, 1, STARVED, 0), (1, 2, BUSY, 4), (2, 3, BUSY, 3), (3, 5, BLOCKED, 0)]
    np.testing.assert_allclose(timeline.spans(), [*before, *waiting, (8, 9, BUSY, 2), (9, 10, STARVED, 0)], atol=1e-4)
    assert timeline.share(BUSY) == pytest.approx(0.3) and sum(map(timeline.share, Activity)) == pytest.approx(1)


def test_a_replica_that_never_ran_is_starved_throughout():
    nothing = np.zeros(0)
    recording = Recording(nothing, nothing, nothing, nothing.astype(int), 0, [(0, STARVED)], True, 0, 0)
    assert Timeline.of("stage", recording, 1, 3).spans() == [(0, 2, STARVED, 0)]


def test_stages_in_turns_never_overlap_on_the_shared_clock(job, tmp_path, device):
    stages = [{"model": "zoo:Tagger", "slots": 4, "chunk": 8}, {"model": "zoo:Splitter", "slots": 4, "chunk": 8}]
    config = load_config(job(stages, [[1] * 80] * 12, device))
    (tmp_path / "lock").touch()
    with started(config, Console(), Signals()) as session:
        session.call_stages(StartProfile(tmp_path / "lock"))
        began = time.monotonic()
        assert not any(event.error for event in session.run(read_sample(config, 12)))
        ended = time.monotonic()
        recordings = [replicas[0] for replicas in session.call_stages(StopProfile())]
    assert [(each.steps, 8 * each.rows.sum()) for each in recordings] == [(960, 960)] * 2
    times = [began, *np.ravel(sorted(span for r in recordings for span in zip(r.starts, r.ends, strict=True))), ended]
    assert np.diff(times).min() >= (0 if device == "cpu" else -2e-4)


def test_profile_names_the_slow_stage_and_draws_the_run(stepline, job, tmp_path):
    name = "<b>&\x07"
    stages = [
        {"model": "zoo:Hash", "slots": 2, "chunk": 4, "name": name},
        {"model": "zoo:Slow", "args": {"seconds": 0.004}, "slots": 2, "chunk": 4},
        {"model": "zoo:Double", "slots": 2, "chunk": 4, "replicas": 2},
    ]
    result = stepline("profile", job(stages, [[1] * 20] * 20 + [["bad"]]), "-o", tmp_path / "out")
    assert result.exit_code == 0, result.output
    for text in ("N + M + P", "max(N, M, P)", "Bottleneck: Slow, busy", "Raise replicas on Slow", "1 of them failed"):
        assert text in result.stdout
    value, unit = result.stdout.partition("M = ")[2].split()[:2]
    assert float(value) / (1000 if unit == "ms" else 1) >= 400 / 2 * 0.004

    events = json.loads((tmp_path / "out/trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert list(tracks) == [f"{each} on cpu" for each in (name, "Slow", "Double #0", "Double #1")]
    first, slow, last, _ = ([e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid in tracks.values())
    assert all(a["ts"] + a["dur"] == b["ts"] for spans in (first, slow, last) for a, b in pairwise(spans))
    assert 4 * sum(span["args"].get("queries", 0) for span in slow) == 400
    assert [
        max(spans, key=lambda span: span["dur"] * (span["cat"] != "overhead"))["cat"] for spans in (slow, last)
    ] == [
        "busy",
        "starved",
    ]
    assert any(span["cat"] == "blocked" for span in first)

    texts = [each.text for each in ElementTree.parse(tmp_path / "out/timeline.svg").iterfind(".//{*}text")]
    assert {"<b>& ", "Slow", "Double #1"} <= set(texts)


def test_profile_says_what_is_compiled_and_what_goes_layer_by_layer(stepline, job, tmp_path):
    stages = [{"model": "zoo:Double", "slots": 2}, {"model": "zoo:Double", "slots": 2, "name": "Off", "compile": "off"}]
    lines = stepline("profile", job(stages, [[1] * 20] * 4), "-o", tmp_path).stdout.splitlines()
    assert [re.split(r"\s{2,}", line)[4:6] for line in lines[:3]] == [
        ["compiled", "by layer"],
        ["not yet", "100%"],
        ["no", "0%"],
    ]


@pytest.mark.parametrize(("model", "method"), [("SlowReader", "encode"), ("SlowWriter", "decode")])
def test_profile_finds_a_bottleneck_outside_the_stages(stepline, job, tmp_path, model, method):
    config = job([{"model": f"odd_models:{model}", "slots": 4}], [[1, 2]])
    text = stepline("profile", config, "-o", tmp_path, "--queries", 24).stdout
    assert f"Bottleneck: the {method} method of {model}" in text and "24 queries" in text


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["processes", "streams"])
def test_profile_on_a_gpu(stepline, job, tmp_path, placement):
    stages = [{"model": "zoo:Prefilled", "generate": {"max_steps": 50}}, {"model": "zoo:Tagger", "dtype": "bfloat16"}]
    config = job(stages, [[n] * 30 for n in range(100)], "cuda", placement=placement)
    result = stepline("profile", config, "-o", tmp_path)
    assert result.exit_code == 0 and "max(N, M)" in result.stdout, result.output
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event.get("cat") == "busy"} == {"Prefilled", "Tagger"}


def test_a_per_batch_stage_is_profiled_with_its_padding(stepline, job, tmp_path):
    config = job([{"model": "zoo:total", "per": "batch", "slots": 2}], [[1] * 9, [2] * 3])
    result = stepline("profile", config, "-o", tmp_path / "profile")
    assert result.exit_code == 0 and re.search(r"total +cpu +2 +1 .* 67%", result.stdout), result.output
    assert "per: query" not in result.stdout
