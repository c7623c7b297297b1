"""A checkpoint that would run wrongly, or run code, is refused with the cause."""

import json
import logging
import re
import sys
from pathlib import Path

import pytest
import torch
from hf.language_helpers import batched, generated, load, random_queries, save_tiny, settings_for
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaMLP

from stepline.ipc.settings import StageSettings
from stepline.workers.errors import ModelError, explain
from stepline.workers.hf.text import Text
from stepline.workers.models.load import load_model


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "keys", "cause"),
    [
        ({"model_type": "novel"}, {}, "'novel' model, and hf: runs those that transformers has"),
        ({"model_type": "vit"}, {}, "'vit' model, which is of no kind"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized"),
        ({"rope_parameters": {"rope_type": "spiral"}}, {}, "spiral"),
        ({"num_hidden_layers": 3}, {}, "lacks 9 of its weights, such as model.layers.2"),
        ({}, {"max_input": 300}, r"at most 256 positions \(max_position_embeddings\)"),
        ({}, {"generate": {"stop": 999}}, "generate.stop has 999"),
        ({}, {"truncate": True}, "has no text encoder"),
        ({}, {"args": {"max_new_tokens": 5}}, "no effect in args; set max_steps under"),
        ({}, {"args": {"attn_implementation": "eager"}}, "cannot set attn_implementation to 'eager'.*remove it"),
        ({}, {"args": {"device_map": "auto"}}, "set the stage's device"),
        ({}, {"args": {"weights_only": False}}, "never runs; remove it"),
        ({}, {"args": {"torch_dtype": "float16"}, "dtype": "float32"}, "the stage's dtype is float32; keep one"),
        ({}, {"args": {"generation_config": {"temperature": 2}}}, "sampling belongs in generate:"),
        ({}, {"args": {"generation_config": {"repetition_penalty": 0}}}, "a number above 0"),
    ],
)
def test_what_is_unsupported_is_named(changes, keys, cause, tmp_path):
    edit_config(save_tiny(tmp_path), **changes)
    with pytest.raises(ModelError, match=cause):
        load(tmp_path, **keys)


def test_args_may_repeat_what_the_stage_uses_anyway(llama):
    args = {"attn_implementation": "sdpa", "trust_remote_code": False, "device_map": None, "dtype": torch.float64}
    assert load(llama, args=args, dtype="float64").model.dtype == torch.float64


def test_a_generation_setting_that_is_not_applied_is_refused_until_switched_off(llama, tmp_path):
    folder, queries = save_tiny(tmp_path, generation={"suppress_tokens": [2]}), random_queries(2)
    with pytest.raises(ModelError, match=r"generation_config: \{suppress_tokens: null\}"):
        load(folder)
    model = load(folder, args={"generation_config": {"suppress_tokens": None}})
    assert batched(model, queries, 2) == generated(llama, queries)


def test_args_override_the_repetition_penalty(llama, tmp_path):
    queries = random_queries(6)
    expected = generated(save_tiny(tmp_path, generation={"repetition_penalty": 2.0}), queries)
    model = load(llama, args={"generation_config": {"repetition_penalty": 2.0}})
    assert batched(model, queries, 2) == expected != generated(llama, queries)


def test_a_layer_that_another_package_put_in_is_refused(llama, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "__module__", "peft.tuners.lora")
    with pytest.raises(ModelError, match=r"layer from peft at model\.layers\.0\.mlp"):
        load(llama)


def test_weights_that_give_nan_are_refused(tmp_path):
    path = Path(save_tiny(tmp_path), "model.safetensors")
    save_file(load_file(path) | {"model.norm.weight": torch.full([48], torch.nan)}, path)
    with pytest.raises(ModelError, match="NaN"):
        load(tmp_path)


def test_a_checkpoints_own_code_never_runs(tmp_path):
    folder, marker = save_tiny(tmp_path / "model"), tmp_path / "ran"
    Path(folder, "own.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Own: ...\n")
    edit_config(folder, auto_map={"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own"})
    for build in (load, lambda name, **keys: Text(settings_for(name, **keys))):
        build(folder)
        with pytest.raises(ModelError, match="cannot set trust_remote_code"):
            build(folder, args={"trust_remote_code": True})
    assert not marker.exists()


def test_a_folder_without_a_model_or_a_tokenizer_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"config\.json"):
        load(tmp_path)
    with pytest.raises(ModelError, match="there is no folder"):
        load(tmp_path / "absent")
    save_tiny(tmp_path, "gpt2")
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        Text(settings_for(tmp_path))


def test_a_mistake_in_the_config_gets_one_line_and_no_traceback(llama):
    for build, message in (
        (lambda: load("./absent"), "cannot load hf:./absent, as there is no folder .*/absent"),
        (lambda: load(llama, args={"layers": 1}), "args has layers, which is neither .*; remove it"),
        (lambda: load_model(StageSettings(model="some/name"), 0), ".*checkpoint, write hf:some/name"),
    ):
        with pytest.raises(ModelError) as caught:
            build()
        assert re.fullmatch(message, explain(caught.value))


def test_a_head_that_the_config_wrongly_calls_tied_is_used_without_a_warning(llama, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    edit_config(save_tiny(tmp_path), tie_word_embeddings=True)
    stage, queries = load(tmp_path), random_queries(2)
    assert not caplog.text
    assert batched(stage, queries, 2) == generated(llama, queries)


def test_missing_transformers_names_the_install_command(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match="pip install transformers"):
        load(llama)
