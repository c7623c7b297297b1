"""The benchmark matrix runs, and its check can tell a wrong output."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import click
import pytest
import torch

SCRIPTS = Path(__file__).parents[2] / "scripts" / "bench"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def test_a_row_becomes_a_bar(script, tmp_path):
    figures = tmp_path / "figures.json"
    command = [sys.executable, SCRIPTS / "matrix.py", "--small", "--out", figures, "reference-64-fp32"]
    subprocess.run(command, check=True)
    saved = json.loads(figures.read_text())
    (row,) = saved["rows"].values()
    seconds = {name: run["seconds"] for name, run in row["runs"].items()}
    speedup = min(seconds["series"], seconds["streams"], seconds["compiled"]) / seconds["stepline"]
    assert f">{speedup:.2f}x<" in script("chart").draw(saved)


def test_two_swapped_queries_fail_the_check_in_bfloat16(script):
    workloads, timing = script("workloads"), script("timing")
    with torch.no_grad():
        outputs = script("baselines").eager(workloads.chain(width=128), workloads.token_queries(3, 100, 100), 3)
    expected = timing.Expected(outputs, "cpu", timing.TOLERANCE["bfloat16"])
    assert expected.check("rounded", [output.bfloat16() for output in outputs]) > 0
    with pytest.raises(click.ClickException, match="is wrong"):
        expected.check("swapped", [outputs[1], outputs[0], outputs[2]])
