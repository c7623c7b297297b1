import json

import pytest
from click.testing import CliRunner

from stepline.cli import main


@pytest.fixture
def stepline():
    """The command line, in this process so that torch is imported once. Its workers are real."""
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def job(tmp_path, request):
    """Write a config and its input. A model is named `zoo:Hash`, or `odd_models:Tied` for one beside the tests."""

    def write(stages, inputs, device="cpu", **settings):
        def locate(model):
            module, name = model.split(":")
            folder = request.path.parents[module == "zoo"]
            return model if module == "hf" else f"{folder / module}.py:{name}"

        stages = [{"device": device, **stage, "model": locate(stage["model"])} for stage in stages]
        records = [each if isinstance(each, dict) else {"input": each} for each in inputs]
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        (tmp_path / "job.yaml").write_text(json.dumps({"input": "in.jsonl", "stages": stages, **settings}))
        return tmp_path / "job.yaml"

    return write
