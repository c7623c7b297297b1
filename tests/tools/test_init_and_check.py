import json
import subprocess
import sys

import pytest


def test_the_example_runs_checks_and_verifies(stepline, tmp_path, device):
    folder = tmp_path / "new" / "my job"
    assert f"stepline run '{folder}/job.yaml'" in stepline("init", folder).stdout
    config = [folder / "job.yaml", "--set", f"stages.0.device={device}", "--set", f"stages.1.device={device}"]
    assert stepline("run", *config).exit_code == 0
    assert [json.loads(line)["output"] for line in (folder / "results.jsonl").read_text().splitlines()] == [
        "Hello, world!",
        "Is anyone there? We hear you.",
        "The quick brown fox jumps over the lazy dog.",
        "Wind 25 knots. Rain by 1830. Stay in port.",
    ]
    assert "4 queries: 4 match." in stepline("verify", *config).stdout


@pytest.mark.parametrize("name", ["job.yaml", "models.py", "queries.jsonl"])
def test_init_writes_nothing_beside_a_file_that_it_would_replace(stepline, tmp_path, name):
    (tmp_path / name).write_text("mine")
    result = stepline("init", tmp_path)
    assert result.exit_code == 2 and name in result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_init_names_the_libraries_that_are_missing(stepline, tmp_path, monkeypatch):
    monkeypatch.setattr("stepline.tools.init.find_spec", lambda library: library != "soxr")
    assert "  pip install soxr\n" in stepline("init", tmp_path, "--template", "recordings").stdout


def test_init_refuses_a_file_as_its_folder(stepline, tmp_path):
    (tmp_path / "file").touch()
    assert stepline("init", tmp_path / "file").exit_code == 2


def test_check_shows_shapes_placement_and_memory(stepline, job, device):
    stages = [{"model": "zoo:Tagger", "slots": 8, "chunk": 4, "dtype": "bfloat16"}, {"model": "zoo:Splitter"}]
    result = stepline("check", job(stages, [[1, 2]], device))
    tagger, splitter = result.stdout.splitlines()[1:3]
    assert result.exit_code == 0
    place = "cpu" if device == "cpu" else "cuda:0"
    assert tagger.split()[:7] == ["Tagger", "int64", "bfloat16[6]", place, "bfloat16", "8", "4"]
    assert "rest: bfloat16[5]" in splitter and int(tagger.split()[-2].replace(",", "")) > 0


def test_check_needs_no_input_and_reports_a_refusal(stepline, job):
    result = stepline("check", job([{"model": "zoo:Tagger", "takes": "float32[3]"}], [], input=None))
    assert result.exit_code == 2 and "Tagger: the model fails on input of type float32[3]" in result.stderr


def test_help_imports_nothing_heavy():
    code = "import sys, stepline.cli; sys.exit(bool({'torch', 'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0
