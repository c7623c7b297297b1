"""The benchmark matrix runs, its check can tell a wrong output, and the chart shows the manual's figures."""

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


def test_a_row_is_timed_beside_its_baselines(tmp_path):
    figures = tmp_path / "figures.json"
    command = [sys.executable, SCRIPTS / "matrix.py", "--small", "--out", figures, "reference-64-fp32"]
    subprocess.run(command, check=True)
    (row,) = json.loads(figures.read_text())["rows"].values()
    seconds = {name: run["seconds"] for name, run in row["runs"].items()}
    for baseline in ("series", "streams", "compiled"):
        assert row["speedups"][baseline] == seconds[baseline] / seconds["stepline"]


def test_the_chart_is_drawn_from_the_performance_page(script):
    chart = script("chart")
    page = (chart.DOCS / "performance.md").read_text()
    assert sum(map(len, chart.bars_of(page).values())) == page.count("x**")
    assert chart.draw(page) == (chart.DOCS / "benchmark.svg").read_text(), "run scripts/bench/chart.py"


def test_two_swapped_queries_fail_the_check_in_bfloat16(script):
    workloads, timing = script("workloads"), script("timing")
    with torch.no_grad():
        outputs = script("baselines").eager(workloads.chain(width=128), workloads.token_queries(3, 100, 100), 3)
    expected = timing.Expected(outputs, "cpu", timing.TOLERANCE["bfloat16"])
    assert expected.check("rounded", [output.bfloat16() for output in outputs]) > 0
    with pytest.raises(click.ClickException, match="is wrong"):
        expected.check("swapped", [outputs[1], outputs[0], outputs[2]])
