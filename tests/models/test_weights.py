"""Weights in the forms in which training leaves them."""

import argparse
import collections
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from stepline.workers.errors import ModelError, explain
from stepline.workers.models.weights import load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm)")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def net():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def holding(**modules):
    return nn.ModuleDict(modules)


def assert_loads(reference, source, model=None):
    model = net() if model is None else model
    load_weights(model, reference)
    torch.testing.assert_close(list(model.state_dict().values()), list(source.state_dict().values()), rtol=0, atol=0)


def refusal(reference, model=None):
    with pytest.raises(ModelError) as caught:
        load_weights(net() if model is None else model, reference)
    assert "weights_only" not in explain(caught.value)
    return str(caught.value)


def advised(reference):
    return re.search(r"as in weights: (\S+)", refusal(reference))[1]


@pytest.mark.parametrize("reference", ["w.safetensors", "w.pt", "c.pt:state", "c.pt:ema.inner", "c.pt:a.b.0", "~/w.pt"])
def test_weights_load_from_each_form(reference, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = net()
    weights = source.state_dict()
    save_file(weights, "w.safetensors")
    torch.save(weights, "w.pt")
    torch.save({"state": weights, "ema": {"inner": weights}, "a.b": {0: weights}, "epoch": 3}, "c.pt")
    assert_loads(reference, source)


WRAPPINGS = {
    "compiled": lambda model: holding(_orig_mod=model),
    "parallel": nn.DataParallel,
    "both": lambda model: holding(_orig_mod=nn.DataParallel(model)),
    "Lightning": lambda model: holding(model=holding(_orig_mod=model)),
    "each layer": lambda model: nn.Sequential(*(holding(_fsdp_wrapped_module=layer) for layer in model)),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_wrapper_on_either_side_is_seen_through(wrap):
    source = net()
    torch.save(wrap(source).state_dict(), "wrapped.pt")
    save_file(source.state_dict(), "bare.safetensors")
    assert_loads("wrapped.pt", source)
    assert_loads("bare.safetensors", source, wrap(net()))


def test_a_child_that_is_really_called_module_keeps_its_own_weights():
    def build():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    torch.save(nn.DataParallel(source := build()).state_dict(), "w.pt")
    assert_loads("w.pt", source, build())


def test_a_modules_saved_version_follows_its_renamed_keys():
    class Migrating(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, weights, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2 and f"{prefix}weight" in weights:
                weights[f"{prefix}weight"] = -weights[f"{prefix}weight"]
            super()._load_from_state_dict(weights, prefix, metadata, *rest)

    source = nn.Sequential(Migrating(2, 2))
    torch.save(holding(net=nn.DataParallel(source), loss=nn.Linear(1, 1)).state_dict(), "w.pt")
    assert_loads("w.pt:net", source, nn.Sequential(Migrating(2, 2)))


def test_keys_that_a_models_own_hooks_convert_still_load():
    old = nn.utils.weight_norm(nn.Linear(2, 3))
    torch.save(old.state_dict(), "w.pt")
    load_weights(new := nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)), "w.pt")
    torch.testing.assert_close(new.weight, old.weight)


def test_a_choice_between_weights_is_left_to_the_user_with_advice_that_works():
    first, second = net(), net()
    # The average fits as it is, and the model only without its prefix.
    torch.save({"model": nn.DataParallel(first).state_dict(), "ema": second.state_dict()}, "two.pt")
    torch.save({"state_dict": holding(student=first, teacher=second).state_dict()}, "pair.pt")
    torch.save(holding(model=first, loss=nn.Linear(1, 1)).state_dict(), "extra.pt")
    Path("run").mkdir()
    torch.save(first.state_dict(), "run/best.pt")
    torch.save(second.state_dict(), "run/last.pt")
    for reference in ("two.pt", "pair.pt", "extra.pt", "run"):
        assert_loads(advised(reference), first)
    assert_loads("pair.pt:state_dict.teacher", second)


def test_modules_of_different_names_are_not_taken_for_each_other():
    torch.save(holding(encoder=net()).state_dict(), "w.pt")
    assert "it lacks decoder.0.weight" in refusal("w.pt", holding(decoder=net()))
    torch.save(net().state_dict() | nn.DataParallel(net()).state_dict(), "twice.pt")
    assert "the model has no module.0.weight" in refusal("twice.pt")


class Settings(dict):
    class Nested:
        pass


class Sneaky:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}], ids=["zip", "old", "protocol 5"]
)
def test_a_training_checkpoint_gives_its_weights_and_runs_nothing(options):
    source = net()
    optimizer = torch.optim.Adam(source.parameters())
    source(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    extras = [
        *(argparse.Namespace(rate=0.1), np.float64(0.3), np.arange(3), np.random.default_rng(0), Path("data"), {1, 2}),
        *(Settings(a=1), Settings.Nested(), collections.defaultdict(list, a=[1]), collections.deque([1]), Sneaky()),
        *(source, torch.device("cpu"), torch.bfloat16, b"bytes", torch.ones(2, dtype=torch.uint16)),
    ]
    saved = Settings(extras=extras, optimizer=optimizer.state_dict(), loss=torch.ones(()), net=source.state_dict())
    torch.save(saved, "w.ckpt", **options)
    assert_loads("w.ckpt", source)
    assert_loads("w.ckpt:net", source)
    assert not Path("ran").exists()


def test_tied_weights_may_be_saved_once_but_untied_ones_may_not():
    def tied():
        model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
        model[1].weight = model[0].weight
        return model

    save_model(source := tied(), "w.safetensors")
    torch.save({"module.1.weight": source[1].weight}, "w.pt")
    assert_loads("w.safetensors", source, tied())
    assert_loads("w.pt", source, tied())
    assert "it lacks 1.weight" in refusal("w.safetensors", nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, False)))


@pytest.mark.parametrize(("name", "save"), [("model{}.safetensors", save_file), ("pytorch_model{}.bin", torch.save)])
def test_shards_load_by_their_folder_their_index_or_their_numbers(name, save):
    source, index, first = net(), Path(name.format("") + ".index.json"), name.format("-00001-of-00002")
    files = {key: first if key < "1" else name.format("-00002-of-00002") for key in source.state_dict()}
    for file in set(files.values()):
        save({key: value for key, value in source.state_dict().items() if files[key] == file}, file)
    torch.save(argparse.Namespace(), "training_args.bin")
    index.write_text(json.dumps({"weight_map": files}))
    for reference in (".", str(index), first):
        assert_loads(reference, source)
    index.unlink()
    assert_loads(".", source)
    Path(first).unlink()
    assert "it lacks 0.weight" in refusal(".")


def test_bad_weights_name_the_cause():
    torch.save({"state": net().state_dict()}, "c.pt")
    torch.save(nn.Sequential(nn.Linear(5, 3), *net()[1:]).state_dict(), "wide.pt")
    torch.save(net(), "whole.pt")
    torch.save({"0.weight": Sneaky()}, "sneaky.pt")
    torch.save([1], "list.pt")
    torch.jit.script(net()).save("script.pt")
    Path("plain.pkl").write_bytes(pickle.dumps(Sneaky()))
    Path("cut.pt").write_bytes(Path("c.pt").read_bytes()[:200])
    Path("lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("config.json").write_text("{}")
    Path("empty").mkdir()
    causes = {
        "c.pt:model": "has no key 'model'; it has state",
        "wide.pt": "size mismatch",
        "absent.pt": "there is no weights file",
        "whole.pt": "holds a torch.nn.modules.container.Sequential, and code in weights is never run",
        "sneaky.pt": "holds a posix.mkdir",
        "list.pt": "holds a list, and no state dict",
        "script.pt": "return torch.jit.load of it",
        "plain.pkl": "torch.save did not write it",
        "cut.pt": "is damaged",
        "lfs.pt": "git lfs pull",
        "config.json": "has no weight_map",
        "empty": "holds no .safetensors",
    }
    for reference, cause in causes.items():
        assert cause in refusal(reference)
    assert not Path("ran").exists()


def test_extra_state_may_hold_numpy_numbers_and_says_what_else_to_do(tmp_path):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": 1}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    model, file = Scaled(1, 1), tmp_path / "w.pt"
    torch.save(model.state_dict() | {"_extra_state": {"scale": np.float32(3)}}, file)
    load_weights(model, str(file))
    assert model.scale == 3
    torch.save(model.state_dict() | {"_extra_state": {"scale": np.ones(2)}}, file)
    with pytest.raises(ModelError, match="it is in _extra_state, so have get_extra_state return only tensors"):
        load_weights(model, str(file))
