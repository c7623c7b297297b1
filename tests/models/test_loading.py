import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from stepline import Stage
from stepline.workers.errors import ModelError, explain
from stepline.workers.models.load import load_model

LINEAR = {"model": "torch.nn:Linear", "args": {"in_features": 2, "out_features": 3}}


def load(seed=0, **settings):
    return load_model(Stage(**settings).settings, seed)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("reference", ["w.safetensors", "w.pt", "checkpoint.pt:model_state", "checkpoint.pt:ema.inner"])
def test_weights_load_from_each_form(reference):
    weights = nn.Linear(2, 3).state_dict()
    save_file(weights, "w.safetensors")
    torch.save(weights, "w.pt")
    torch.save({"model_state": weights, "ema": {"inner": weights}, "epoch": 3}, "checkpoint.pt")
    torch.testing.assert_close(load(**LINEAR, weights=reference).state_dict(), weights)


def test_bad_weights_name_the_cause():
    torch.save({"model_state": {}}, "checkpoint.pt")
    torch.save(nn.Linear(5, 3).state_dict(), "wide.pt")
    causes = {
        "checkpoint.pt": "as in weights: checkpoint.pt:model_state",
        "checkpoint.pt:state": "has no key 'state'; it has model_state",
        "wide.pt": "size mismatch",
        "absent.pt": "there is no weights file",
    }
    for reference, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            load(**LINEAR, weights=reference)


def test_weights_never_run_pickled_code(tmp_path):
    class Sneaky:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"weight": Sneaky()}, "w.pt")
    with pytest.raises(ModelError, match="failed to load"):
        load(**LINEAR, weights="w.pt")
    assert not (tmp_path / "ran").exists()


def test_every_replica_draws_the_same_initial_weights():
    assert torch.equal(load(**LINEAR).weight, load(**LINEAR).weight)
    assert not torch.equal(load(**LINEAR).weight, load(seed=1, **LINEAR).weight)


def test_files_of_one_name_stay_apart(tmp_path):
    for factor in (2, 3):
        (tmp_path / str(factor)).mkdir()
        (tmp_path / str(factor) / "pipeline.py").write_text(f"def scale(x, plus):\n    return {factor} * x + plus\n")
    models = [load(model=f"{factor}/pipeline.py:scale", per="step", args={"plus": 1}) for factor in (2, 3)]
    assert [model(10) for model in models] == [21, 31]


def test_a_failure_to_load_shows_the_users_line_and_none_of_ours(tmp_path):
    (tmp_path / "broken.py").write_text("def build():\n    return 1 / 0\n")
    with pytest.raises(ModelError) as caught:
        load(model="broken.py:build")
    text = explain(caught.value)
    assert 'broken.py", line 2' in text and "ZeroDivisionError" in text and "load.py" not in text
