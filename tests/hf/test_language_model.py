"""The model side of an hf: stage equals generate(), whoever shares the batch."""

import pytest
from hf.language_helpers import (
    END,
    GPT2,
    SMOL,
    START,
    batched,
    generated,
    load,
    random_queries,
    run,
    save_tiny,
    settings_for,
)

from stepline.workers.compile.fuse import runs_triton
from stepline.workers.hf.text import Text

PLAIN_CACHE = 2**26  # Without Triton, or in float64, a GPU gives the cache all its memory at once.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2-penalty": ("qwen2", {"generation": {"repetition_penalty": 1.5, "do_sample": True, "temperature": 0.7}}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_equals_generate(variant, device, tmp_path):
    family, options = VARIANTS[variant]
    folder, queries = save_tiny(tmp_path, family, **options), random_queries(10)
    assert batched(load(folder, device), queries, 3) == generated(folder, queries, device)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_weights_equal_generate(name):
    text = Text(settings_for(name, chat=name == SMOL))
    prompts = {"Hi": 5, "Say only the word yes.": 8, "In 1969, after a long trip, two men walked on": 3, "1, 2,": 6}
    queries = [(text.encode(prompt).tolist(), steps) for prompt, steps in prompts.items()]
    assert batched(load(name, dtype="float32"), queries, 2) == generated(name, queries)


def test_more_prompts_than_are_read_at_once_equal_generate(device, tmp_path):
    folder = save_tiny(tmp_path)
    queries = [(prompt * 3, 2) for prompt, _ in random_queries(90, longest=80)]
    assert batched(load(folder, device), queries, 90) == generated(folder, queries, device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes_mostly_choose_the_same_tokens(dtype, llama, device):
    queries = [(prompt, 2) for prompt, _ in random_queries(20)]
    stage = load(llama, device, dtype=dtype, kv_bytes=PLAIN_CACHE)
    pairs = zip(batched(stage, queries, 4), generated(llama, queries), strict=True)
    assert sum(ours == theirs for ours, theirs in pairs) >= 14


@pytest.mark.gpu
def test_without_triton_it_says_so_and_still_equals_generate(llama, monkeypatch, caplog, request):
    monkeypatch.setattr("triton.runtime.driver", None)
    runs_triton.cache_clear()
    request.addfinalizer(runs_triton.cache_clear)
    queries = random_queries(10)
    assert batched(load(llama, "cuda", kv_bytes=PLAIN_CACHE), queries, 3) == generated(llama, queries, "cuda")
    assert "plain torch" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", ["auto", "off"])
def test_captured_steps_equal_generate(fuse, llama):
    queries = random_queries(10)
    outputs, runner = run(load(llama, "cuda", fuse=fuse), queries, 3)
    assert runner._graphs
    assert outputs == generated(llama, queries, "cuda")


@pytest.mark.parametrize(
    ("stop", "tokens"), [(None, [END]), (7, [7]), ([], []), ("a", [END]), (["a", 7], [7]), (["<s>"], [END, START])]
)
def test_stop_tokens_replace_the_end_of_text_token_and_strings_do_not(stop, tokens, llama):
    assert load(llama, generate={"stop": stop}).model.stop_tokens == tokens


@pytest.mark.parametrize(
    ("family", "options", "keys", "expected"),
    [
        ("llama", {"max_position_embeddings": 131072}, {}, (2048, 2304)),
        ("llama", {}, {"max_input": 10, "generate": {"max_steps": 5}}, (10, 15)),
        ("gpt2", {}, {}, (255, 256)),
        ("mistral", {"sliding_window": 64}, {}, (255, 256)),
    ],
)
def test_a_query_may_have_what_the_stage_needs_and_the_model_allows(family, options, keys, expected, tmp_path):
    limits = load(save_tiny(tmp_path, family, **options), **keys).model.limits
    assert (limits.max_input, limits.capacity) == expected
