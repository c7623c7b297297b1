"""Classifiers and embedders give what transformers and the sentence-transformers files say."""

import json

import pytest
import torch
import transformers
from hf.encoder_helpers import load, random_model, random_texts, word_tokenizer
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence

from stepline import Pipeline, Stage
from stepline.errors import QueryError
from stepline.workers.errors import ModelError
from stepline.workers.values import each, to_tensors

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
CLASSIFIER = transformers.AutoModelForSequenceClassification
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.2}


def save(folder, auto_class, family="bert", **options):
    model = random_model(auto_class, family, **SIZES, intermediate_size=48, initializer_range=0.2, **options)
    model.save_pretrained(folder)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    word_tokenizer(model_input_names=names).save_pretrained(folder)
    return model


def save_recipe(folder, pooling, modules=(), **transformer):
    names = ["Transformer", "Pooling", *modules]
    listed = [{"path": name * bool(i), "type": f"sentence_transformers.models.{name}"} for i, name in enumerate(names)]
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))


def in_one_batch(folder, values, **keys):
    model, codec = load(folder, **keys)
    encoded = [to_tensors(codec.encode(value)) for value in values]
    lengths = torch.tensor([len(x["ids"] if isinstance(x, dict) else x) for x in encoded])
    padded = each(lambda *xs: pad_sequence(xs, batch_first=True), *encoded)
    return [codec.decode(y) for y in model.forward(padded, lengths).ys]


def scored(folder, values, device="cpu", **options):
    within = 1e-2 if device == "cuda" else 1e-5
    classify = transformers.pipeline("text-classification", str(folder), top_k=None, device="cpu")
    inputs = [value if isinstance(value, str) else {"text": value[0], "text_pair": value[1]} for value in values]
    return [
        {
            "label": ranked[0]["label"],
            "score": pytest.approx(ranked[0]["score"], abs=within),
            "scores": pytest.approx({one["label"]: one["score"] for one in ranked}, abs=within),
        }
        for ranked in classify(inputs, **options)
    ]


def token_vectors(model, text):
    return model.base_model(**word_tokenizer()(text, return_tensors="pt"))[0][0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"num_labels": 1}),
        ("bert", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("roberta", {"num_labels": 2, "problem_type": "regression"}),
        ("gpt2", {"num_labels": 3, "pad_token_id": None}),
        ("gpt2", {"num_labels": 3}),
        ("bart", BART),
    ],
)
def test_padded_texts_and_pairs_are_scored_as_transformers_pipeline_does(family, options, tmp_path):
    save(tmp_path, CLASSIFIER, family, **options)
    texts = random_texts(4, 20)
    values = [*texts, texts[1:3], texts[2:]]
    assert in_one_batch(tmp_path, values) == scored(tmp_path, values)


def test_a_classifier_runs_in_a_pipeline_and_refuses_bad_queries(device, tmp_path):
    save(tmp_path, CLASSIFIER, num_labels=3)
    texts = random_texts(40)
    values = [*texts, *zip(texts[:8], texts[8:], strict=False)]
    bad = [("w1 " * 70, "72 tokens, and the stage takes 64"), (["w1"] * 3, "not a list of 3"), (7, "text, not int")]
    with Pipeline([Stage(f"hf:{tmp_path}", device=device)], tf32=False) as pipe:
        refused = [(pipe.submit(value), cause) for value, cause in bad]
        assert list(pipe.map(values)) == scored(tmp_path, values, device)
        assert [pipe.submit({"question": "w1", "answer": "w2"}).result()] == scored(tmp_path, [("w1", "w2")], device)
        assert pipe.submit({"text_pair": "w2", "text": "w1"}).result() == pipe.submit(["w1", "w2"]).result()
        for future, cause in refused:
            with pytest.raises(QueryError, match=cause):
                future.result()
        # Texts of one `map` share requests and commands, and a bad one still fails alone.
        many = pipe.map([*texts, *texts, bad[0][0], *texts])
        assert [next(many) for _ in range(80)] == 2 * scored(tmp_path, texts, device)
        with pytest.raises(QueryError, match=bad[0][1]):
            next(many)
        assert list(many) == scored(tmp_path, texts, device)


def test_truncate_cuts_texts_and_pairs_as_transformers_does(tmp_path):
    save(tmp_path, CLASSIFIER, "roberta")
    word_tokenizer(model_max_length=62, model_input_names=["input_ids", "attention_mask"]).save_pretrained(tmp_path)
    long = " ".join(f"w{i % 9 + 1}" for i in range(99))
    values = [long, [long, "w2 w3"]]
    assert in_one_batch(tmp_path, values, truncate=True) == scored(tmp_path, values, truncation=True)
    assert in_one_batch(tmp_path, [long], truncate=True, max_input=5) == scored(tmp_path, ["w1 w2 w3"])


@pytest.mark.parametrize(
    ("auto_class", "keys", "value", "cause"),
    [
        (transformers.AutoModel, {}, {"text": "w1", "text_pair": "w2"}, "text_pair would be lost"),
        (transformers.AutoModel, {"prompt": "w3 {input}"}, {"text": "w1", "text_pair": "w2"}, "text_pair would be"),
        (CLASSIFIER, {}, [{"role": "user", "content": "w1"}], "not messages; .*apply_chat_template"),
        (CLASSIFIER, {}, [{"role": "user", "content": "w1"}] * 2, "not messages"),
        (CLASSIFIER, {}, "w1 " * 70, "set truncate: true"),
        (CLASSIFIER, {}, "\udce9", "lone surrogate"),
        (CLASSIFIER, {"truncate": True, "max_input": 5}, " " * 2000 + "w1", "remove its padding"),
    ],
    ids=range(7),
)
def test_a_query_that_cannot_be_read_whole_is_told_the_way_out(auto_class, keys, value, cause, tmp_path):
    save(tmp_path, auto_class)
    with pytest.raises(ValueError, match=cause):
        in_one_batch(tmp_path, [value], **keys)


def test_an_encoder_without_a_recipe_gives_the_mean(device, tmp_path):
    model, texts = save(tmp_path, transformers.AutoModelForMaskedLM, "roberta"), random_texts(20)
    with Pipeline([Stage(f"hf:{tmp_path}", device=device, prompt="w7 {input}")]) as pipe:
        found = torch.stack([torch.as_tensor(vector) for vector in pipe.map(texts)])
        with pytest.raises(QueryError, match="62"):  # RoBERTa's first two positions are not for tokens.
            pipe.submit("w1 " * 60).result()
    expected = torch.stack([token_vectors(model, f"w7 {text}").mean(0) for text in texts])
    torch.testing.assert_close(found, expected, atol=1e-2 if device == "cuda" else 1e-5, rtol=0)


def test_each_pooling_mode_is_followed_and_a_long_text_is_cut_as_the_files_say(tmp_path):
    model, texts = save(tmp_path, transformers.AutoModel), random_texts(5)
    modes = ["lasttoken", "cls", "max", "mean_sqrt_len_tokens", "weightedmean"]
    save_recipe(tmp_path, {"pooling_mode": modes}, max_seq_length=12, do_lower_case=True)
    for text, found in zip(texts, in_one_batch(tmp_path, [text.upper() for text in texts]), strict=True):
        x = token_vectors(model, " ".join(text.split()[:10]))
        weights = torch.arange(1.0, len(x) + 1)
        expected = [x[-1], x[0], x.amax(0), x.sum(0) / len(x) ** 0.5, weights @ x / weights.sum()]
        torch.testing.assert_close(found, torch.cat(expected))
    with pytest.raises(ValueError, match="32 tokens, and the stage takes 20"):
        in_one_batch(tmp_path, texts, max_input=20)


def test_dense_layers_normalizing_and_the_default_prompt_apply_to_a_decoder_too(tmp_path):
    model, texts = save(tmp_path, transformers.AutoModelForCausalLM, "llama"), random_texts(4)
    save_recipe(tmp_path, {"pooling_mode_lasttoken": True}, ["Dense", "Normalize"])
    prompts = {"prompts": {"query": "w3 "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (tmp_path / "Dense").mkdir()
    (tmp_path / "Dense/config.json").write_text(json.dumps({"in_features": 32, "out_features": 8, "bias": False}))
    save_file({"linear.weight": (weight := torch.randn(8, 32) / 8)}, tmp_path / "Dense/model.safetensors")
    for text, found in zip(texts, in_one_batch(tmp_path, texts), strict=True):
        expected = (weight @ token_vectors(model, f"w3 {text}")[-1]).tanh()
        torch.testing.assert_close(found, expected / expected.norm())


def test_what_cannot_run_is_named(tmp_path):
    save(tmp_path, transformers.AutoModelForTokenClassification)
    with pytest.raises(ModelError, match="is a BertForTokenClassification, and hf: has no stage for that head"):
        load(tmp_path)
    save(tmp_path, transformers.AutoModel)
    for keys, cause in (({"generate": {"max_steps": 3}}, "generates nothing"), ({"max_input": 99}, "64 positions")):
        with pytest.raises(ModelError, match=cause):
            load(tmp_path, **keys)
    save_recipe(tmp_path, {"pooling_mode": "mean"}, ["Router"])
    with pytest.raises(ModelError, match=r"models\.Router, and hf: runs"):
        load(tmp_path)
