"""Each template runs as `stepline init` writes it, and gives what the manual shows."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from stepline.tools.init import FOLDER

ROOT = Path(__file__).parents[2]
PAGES = {"recordings": "README.md", "judge": "docs/graphs.md"}


def shown(template, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / PAGES[template]).read_text(), re.S)[1]


@pytest.fixture
def run(stepline, tmp_path):
    def run(template):
        stepline("init", tmp_path, "--template", template)
        done = stepline("run", tmp_path / "job.yaml")
        assert done.exit_code == 0, done.stderr
        return [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]

    return run


def test_the_transformer_writes_dates(run):
    assert [record["output"] for record in run("transformer")] == [
        "The twenty-first of March, nineteen eighty-seven.",
        "The eighteenth of June, eighteen fifteen.",
        "The second of December, nineteen hundred.",
        "The fourth of January, twenty twenty-seven.",
        "The fifth of November, sixteen oh five.",
    ]


@pytest.mark.sweep(first=0)
def test_the_transformer_trains_in_its_own_folder(stepline, tmp_path):
    stepline("init", tmp_path, "--template", "transformer")
    weights = tmp_path / "writer.safetensors"
    weights.unlink()
    briefly = "import train; train.UPDATES, train.SCORED = 2, 2; train.main()"
    subprocess.run([sys.executable, "-c", briefly], cwd=tmp_path, check=True)
    assert stepline("check", tmp_path / "job.yaml").exit_code == 0


@pytest.mark.parametrize("template", PAGES)
def test_the_manual_shows_the_template_as_it_is(template):
    assert YAML().load(shown(template, "yaml")) == YAML().load(FOLDER / template / "job.yaml")


@pytest.mark.sweep(first=0)
@pytest.mark.timeout(1200)  # It may download its models.
@pytest.mark.parametrize("template", PAGES)
def test_real_models_give_what_the_manual_shows_and_what_transformers_gives(run, stepline, tmp_path, template):
    records = [json.loads(line) for line in shown(template, "json").splitlines()]
    assert run(template)[: len(records)] == records
    assert stepline("verify", tmp_path / "job.yaml").exit_code == 0
