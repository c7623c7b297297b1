"""The model side of an hf: stage equals generate(), whoever shares the batch."""

import sys

import pytest
import torch
from hf.language_helpers import END, GPT2, SMOL, batched, generated, load, random_queries, save_tiny, settings_for

from stepline.workers.cuda.graphs import capture
from stepline.workers.hf.text import Text

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 64}),
    "qwen2-penalty": ("qwen2", {"generation": {"repetition_penalty": 1.5, "do_sample": True, "temperature": 0.7}}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_equals_generate(variant, device, tmp_path):
    family, options = VARIANTS[variant]
    folder, queries = save_tiny(tmp_path, family, **options), random_queries(10)
    model = load(folder, device)
    assert model._fused == (device == "cuda")
    assert batched(model, queries, 3, device) == generated(folder, queries, device)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_weights_equal_generate(name):
    text = Text(settings_for(name, chat=name == SMOL))
    prompts = {"Hi": 5, "Say only the word yes.": 8, "In 1969, after a long trip, two men walked on": 3, "1, 2,": 6}
    queries = [(text.encode(prompt).tolist(), steps) for prompt, steps in prompts.items()]
    assert batched(load(name, dtype="float32"), queries, 2) == generated(name, queries)


def test_prompts_too_many_for_a_graph_equal_generate(device, tmp_path):
    folder = save_tiny(tmp_path)
    queries = [(prompt * 3, 2) for prompt, _ in random_queries(90, longest=80)]
    assert batched(load(folder, device), queries, 90, device) == generated(folder, queries, device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes_mostly_choose_the_same_tokens(dtype, llama, device):
    queries = [(prompt, 2) for prompt, _ in random_queries(20)]
    pairs = zip(batched(load(llama, device, dtype=dtype), queries, 4, device), generated(llama, queries), strict=True)
    assert sum(ours == theirs for ours, theirs in pairs) >= 14


@pytest.mark.gpu
def test_without_triton_it_says_so_and_still_equals_generate(llama, monkeypatch, caplog):
    monkeypatch.delattr("stepline.workers.hf.kernels", raising=False)
    monkeypatch.setitem(sys.modules, "stepline.workers.hf.kernels", None)
    queries = random_queries(10)
    assert batched(load(llama, "cuda"), queries, 3, "cuda") == generated(llama, queries, "cuda")
    assert "plain torch" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", ["auto", "off"])
def test_a_captured_step_equals_the_eager_one(fuse, llama):
    model = load(llama, "cuda", fuse=fuse)
    model.allocate(3)
    x, rows = torch.tensor([[5, 9], [1, 2]], device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def two_steps():
        return model.step(*model.step(x, model.initial_state(2, rows), None), None)[0]

    with torch.cuda.stream(stream):
        eager = two_steps()
        graph, captured = capture(two_steps, stream)
        model._cache.fill_(torch.nan)
        graph.replay()
        assert captured.tolist() == eager.tolist()


def test_stop_replaces_the_end_of_text_token(llama):
    assert load(llama).stop_tokens == [END]
    assert load(llama, generate={"stop": 7}).stop_tokens == [7]
    assert load(llama, generate={"stop": []}).stop_tokens == []


@pytest.mark.parametrize(
    ("family", "options", "keys", "expected"),
    [
        ("llama", {"max_position_embeddings": 131072}, {}, (2048, 2304)),
        ("llama", {}, {"max_input": 10, "generate": {"max_steps": 5}}, (10, 15)),
        ("gpt2", {}, {}, (255, 256)),
        ("mistral", {"sliding_window": 64}, {}, (63, 64)),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": False}, {}, (255, 256)),
        ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}, {}, (63, 64)),
    ],
)
def test_a_row_holds_what_the_stage_needs_and_the_model_allows(family, options, keys, expected, tmp_path):
    model = load(save_tiny(tmp_path, family, **options), **keys)
    model.allocate(3)
    assert (model.max_input, model.capacity) == expected
    assert model._cache.nbytes == 3 * model.row_bytes
