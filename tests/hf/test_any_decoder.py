"""transformers' own modules on the paged cache equal generate(), or are refused. scripts/stress has all types."""

import pytest
import torch
from hf.language_helpers import batched, generated, load, random_queries, run, save_type
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding

from stepline.workers.errors import ModelError
from stepline.workers.hf import paged, survey

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.5] * 8,
    "long_factor": [9.0] * 8,
    "original_max_position_embeddings": 64,
}
TYPES = {
    "gemma2": {},  # a soft cap, and sliding windows in every other layer
    "mistral": {},  # a window in every layer, so pages are given back
    "gpt_oss": {},  # sinks and experts
    "deepseek_v3": {},  # narrower values than keys
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "lfm2": {},
    "mamba": {},
    "qwen3_5_text": {},
}


@pytest.mark.parametrize("model_type", TYPES)
def test_each_kind_of_layer_is_traced_and_equals_generate(model_type, device, tmp_path, monkeypatch):
    monkeypatch.setitem(paged._PROMPT_CHUNK, device, 50)
    folder, queries = save_type(tmp_path, model_type, **TYPES[model_type]), random_queries(6, longest=45)
    stage = load(folder, device)
    outputs, runner = run(stage, queries, 3)
    assert outputs == generated(folder, queries, device)
    assert stage.traced
    if device == "cuda" and model_type not in ("gpt_oss", "deepseek_v3"):  # Experts need bfloat16 for a graph.
        assert runner._graphs


@pytest.mark.parametrize("model_type", ["gemma2", "lfm2"])
def test_an_untraced_model_equals_generate(model_type, device, tmp_path):
    folder, queries = save_type(tmp_path, model_type), random_queries(5)
    assert batched(load(folder, device, compile="off"), queries, 2) == generated(folder, queries, device)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", [pytest.param("qwen3", marks=pytest.mark.slow), "qwen3_moe", "qwen3_5_text"])
def test_in_bfloat16_compiled_graphs_mostly_choose_the_same_tokens(model_type, tmp_path):
    folder, queries = save_type(tmp_path, model_type), [(prompt, 2) for prompt, _ in random_queries(20)]
    stage = load(folder, "cuda", dtype="bfloat16", compile="on" if model_type == "qwen3" else "auto")
    outputs, runner = run(stage, queries, 4)
    assert sum(ours == theirs for ours, theirs in zip(outputs, generated(folder, queries), strict=True)) >= 12
    assert runner._graphs or torch.cuda.get_device_capability() < (9, 0)
    assert stage.traced.compiled == "yes" or model_type != "qwen3"


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("bloom", {}, "'bloom' model that hf: stages cannot run"),
        ("falcon", {"alibi": True}, "'falcon' model that hf: stages cannot run"),
        ("rwkv", {"attention_hidden_size": 64}, "attention or state of its own making"),
        ("recurrent_gemma", {}, "'recurrent_gemma' model that hf: stages cannot run"),
        ("moshi", {}, "its cache keeps 12 positions and its mask more|a mask or a bias of its own"),
        ("gemma2", {"is_causal": False}, "neither causal nor a sliding window"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(model_type, options, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        load(save_type(tmp_path, model_type, **options))


def test_a_window_too_long_to_try_at_load_is_read_from_the_mask(tmp_path):
    folder = save_type(tmp_path, "gemma2", sliding_window=200)
    stage, queries = load(folder), [(list(range(1, 251)), 6)]
    assert [layer.window for layer in stage.model.attention] == [200, None, 200, None]
    assert batched(stage, queries, 1) == generated(folder, queries)


def test_a_mask_that_looks_its_tokens_up_is_read_beyond_them():
    images = torch.tensor([[-1]])

    def sees(row, head, query, key):
        in_one_image = (images[row, query] == images[row, key]) & (images[row, key] >= 0)
        return ((key <= query) & (key > query - 5)) | in_one_image

    assert survey._window(survey._Mask(sees), 100, torch.device("cpu")) == 5


def test_the_context_ends_where_longrope_would_change_its_angles(tmp_path):
    with pytest.raises(ModelError, match=r"at most 64 positions \(longrope's"):
        load(save_type(tmp_path, "phi3", **TYPES["phi3"]), max_input=100)


def test_a_faint_state_outside_attention_is_refused_even_in_16_bits(llama, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x + 1e-4 * x.cumsum(1)))
    with pytest.raises(ModelError, match="carries state from token to token outside attention"):
        load(llama, dtype="bfloat16")


def test_angles_that_follow_the_oldest_row_are_refused(llama, monkeypatch):
    forward = LlamaRotaryEmbedding.forward

    def stretched(self, x, position_ids):
        return forward(self, x, position_ids / (1 + (position_ids.max() > 200)))

    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", stretched)
    with pytest.raises(ModelError, match="position changes the other rows"):
        load(llama)


def test_a_step_that_differs_from_the_forward_is_refused(llama, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x) * (1.05 if x.shape[1] > 1 else 1))
    with pytest.raises(ModelError, match="differs from its own forward"):
        load(llama)


def test_state_too_large_to_gather_stays_in_place(device, tmp_path):
    folder, queries = save_type(tmp_path, "jamba", mamba_d_state=512), random_queries(5, longest=9)
    outputs, runner = run(load(folder, device, generate={"repetition_penalty": 1.5}), queries, 3)
    assert runner.store.large
    assert outputs == generated(folder, queries, device, repetition_penalty=1.5)


def test_a_history_too_long_to_gather_stays_in_place(device, tmp_path):
    folder, queries = save_type(tmp_path, "gemma2", max_position_embeddings=2**18), random_queries(6)
    outputs, runner = run(load(folder, device, max_input=2**17, generate={"repetition_penalty": 1.5}), queries, 3)
    assert runner.store.large
    assert outputs == generated(folder, queries, device, repetition_penalty=1.5)


@pytest.mark.parametrize("model_type", ["gpt2", "lfm2"])
def test_generation_ends_where_the_context_does(model_type, device, tmp_path):
    folder = save_type(tmp_path, model_type, max_position_embeddings=16)
    prompts = [list(range(1, length)) for length in (16, 13, 4)]
    expected = generated(folder, [(prompt, 16 - len(prompt)) for prompt in prompts])
    assert batched(load(folder, device), [(prompt, 99) for prompt in prompts], 3) == expected
