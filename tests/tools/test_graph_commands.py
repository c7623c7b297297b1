"""One graph, through every command."""

import json
import re

import graph_models as models
import numpy as np
import pytest
from serve_client import Served, ask

from stepline.workers.splitting import sentences

CPU = {"device": "cpu", "compile": "off", "slots": 4, "chunk": 2}
FILE = models.__file__
STAGES = [
    {"name": "codes", "model": f"{FILE}:Read", "reads": "text", "save": "codes/{id}.npy", **CPU},
    {"name": "back", "model": f"{FILE}:Reverse", "per": "query", "device": "cpu"},
    {"name": "spelled", "model": f"{FILE}:Spell", "reads": ["codes", "back"], **CPU},
    {"name": "windows", "model": f"{FILE}:Windows", "split": "sentences", **CPU},
    {"model": f"{FILE}:shout", "per": "value", "reads": ["windows", "topic"]},
]
RECORDS = [{"id": "a", "text": "Some words. " * 4, "topic": "x"}, {"id": "b", "text": "Others", "topic": "y"}]
CONFIG = {"stages": STAGES, "columns": ["topic", "spelled"], "placement": "streams"}


def expected(record):
    codes = models.Read().plain(record["text"])
    text = spelled = models.Spell().plain({"codes": codes, "back": codes[::-1]})
    windows = ""
    for part in sentences(spelled):
        before, _, text = text.partition(part)
        windows += before + models.Windows().plain(part)
    output = models.shout({"windows": windows + text, "topic": record["topic"]})
    saved = f"codes/{record['id']}.npy"
    return {"id": record["id"], "output": output, "topic": record["topic"], "codes": saved, "spelled": spelled}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    (tmp_path / "job.yaml").write_text(json.dumps({"input": "in.jsonl", "output": "out.jsonl", **CONFIG}, indent=1))
    return tmp_path / "job.yaml"


def test_run_carries_and_saves(stepline, config, tmp_path):
    result = stepline("run", config)
    assert result.exit_code == 0, result.output
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == list(map(expected, RECORDS))
    assert np.load(tmp_path / "codes/b.npy").tolist() == models.Read().plain("Others")


def test_check_draws_each_edge(stepline, config):
    lines = [re.sub("-+>", "->", " ".join(line.split())) for line in stepline("check", config).stdout.splitlines()]
    assert [line for line in lines if " -> " in line][:3] == [
        "text -> codes value, through encode to steps of int64",
        "codes -> back steps of int64, streamed",
        "codes -> spelled steps of int64, streamed, zipped",
    ]
    assert "spelled -> windows value, from decode, split into sentences, through encode to steps of int64" in lines
    assert "codes -> [codes] steps of int64, saved as codes/{id}.npy" in lines


def test_verify_and_profile_follow_the_graph_and_write_no_values(stepline, config, tmp_path):
    result = stepline("verify", config)
    assert result.exit_code == 0 and "2 queries: 2 match" in result.stdout, result.output
    result = stepline("profile", config, "-o", tmp_path / "profile")
    assert result.exit_code == 0 and "Bottleneck" in result.stdout, result.output
    assert not (tmp_path / "codes").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("stages.4.reads=[windows, topics]", "shout: reads names topics, which is neither"),
        ("stages.1.reads=spelled", "back: reads names spelled, which is a later stage"),
        ("stages.0.save=codes.npy", "codes: save needs {id}"),
    ],
)
def test_a_bad_graph_is_exit_2_and_says_where(stepline, config, change, cause):
    result = stepline("check", config, "--set", change)
    assert result.exit_code == 2 and f"--set {change}: {cause}" in " ".join(result.stderr.split())


def test_a_type_that_does_not_fit_is_exit_2_with_the_line(stepline, config):
    config.write_text(f"stages:\n- {{model: '{FILE}:Mix', takes: int64}}\n- {{model: '{FILE}:Delay', takes: float32}}")
    result = stepline("check", config)
    assert result.exit_code == 2 and "line 3: Delay: takes is float32, which does not fit" in " ".join(
        result.stderr.split()
    )


def test_a_server_s_answers_carry_the_columns(tmp_path):
    with Served(tmp_path, CONFIG) as server:
        server.wait_for("Ready")
        assert ask(server, "/run", RECORDS[0]) == (200, expected(RECORDS[0]))
        last = {**expected(RECORDS[1]), "done": True}
        assert ask(server, "/stream", RECORDS[1]) == (200, [{"steps": [], "text": last["output"]}, last])
        status, answer = ask(server, "/run", {"id": 1, "text": "odd!", "topic": "z"})
        assert (status, answer) == (422, {"id": 1, "error": "codes: encode: ValueError: no shouting", "topic": "z"})
