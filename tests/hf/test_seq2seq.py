"""Encoder-decoders give what generate() gives each query alone, while queries join and leave the batch."""

import random
import time
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch
from hf.encoder_helpers import (
    END,
    GERMAN,
    PAD,
    load,
    random_texts,
    run_in_process,
    save_seq2seq,
    word_tokenizer,
)
from hf.language_helpers import settings_for
from transformers.models.bart.modeling_bart import BartDecoderLayer

from stepline import Pipeline, Stage
from stepline.errors import QueryError
from stepline.workers.errors import ModelError
from stepline.workers.hf.seq2seq.reference import PlainSeq2Seq
from stepline.workers.hf.seq2seq.slots import Slots

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length constraints")

TOKENIZER = word_tokenizer()
QUERIES = [*zip(random_texts(7), [12, 1, 20, 2, 16, 9, 20], strict=True), ("w1 <pad> w2 <pad> w3", 14)]
SUMMARIES = {"forced_bos_token_id": 7, "forced_eos_token_id": END, "min_length": 5, "no_repeat_ngram_size": 2}


def generated(model, queries=QUERIES, **options):
    outputs = []
    for text, steps in queries:
        inputs = TOKENIZER(text, return_tensors="pt", return_token_type_ids=False)
        tokens = model.generate(**inputs, max_new_tokens=steps, **options)[0, 1:].tolist()
        outputs.append(tokens[: len(tokens) - (tokens[-1] == END)])
    return outputs


def ours(folder, device="cpu", **keys):
    model, codec = load(folder, device, **keys | {"generate": {"max_steps": 20} | keys.get("generate", {})})
    return run_in_process(model, [(codec.encode(text), steps) for text, steps in QUERIES])


def plain(folder, **keys):
    loop = PlainSeq2Seq(settings_for(folder, **keys), 0, torch.device("cpu"))
    for key, (text, steps) in enumerate(QUERIES):
        tokens = loop.outputs(list(TOKENIZER(text, return_tensors="pt").input_ids.T), key, {}, steps)
        yield list(map(int, tokens)), loop.truncated


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("mt5", {}),
        ("bart", {}),
        ("mbart", {"scale_embedding": True}),
        ("marian", {"scale_embedding": True, "activation_function": "swish", "decoder_vocab_size": 64}),
        ("m2m_100", {}),
        ("pegasus", {}),
    ],
)
def test_each_family_equals_generate(family, options, device, tmp_path):
    model = save_seq2seq(tmp_path, family, **options)
    for beams in (1, 3) if family in ("t5", "marian", "m2m_100") else (1,):
        found = ours(tmp_path, device, generate={"beams": beams})
        assert [tokens for tokens, _ in found] == generated(model, num_beams=beams)


def test_an_input_may_be_longer_than_the_encoders_usual_batch(device, tmp_path, monkeypatch):
    for name in ("_CPU_PREFILL", "_GPU_PREFILL"):
        monkeypatch.setattr(f"stepline.workers.hf.seq2seq.network.{name}", 20)
    expected = generated(save_seq2seq(tmp_path, "t5"))
    assert [tokens for tokens, _ in ours(tmp_path, device)] == expected


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    model = save_seq2seq(tmp_path_factory.mktemp("bart"), "bart", vocab_size=300)
    return cache(lambda beams: generated(model, num_beams=beams))


@pytest.mark.parametrize(
    "generation",
    [
        SUMMARIES,
        SUMMARIES | {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 2, "min_new_tokens": 3},
        {"num_beams": 3, "length_penalty": 0.0, "repetition_penalty": 1.7},
        {"num_beams": 3, "renormalize_logits": True, "bad_words_ids": [[PAD], [END], *([i] for i in range(8, 40))]},
        # None begins with the start token, which older releases of transformers would pass over.
        {"num_beams": 2, "bad_words_ids": [[a] * (2 + a % 2) for a in range(3, 300)]},
        {"repetition_penalty": 3.0, "suppress_tokens": list(range(30, 50)), "begin_suppress_tokens": list(range(30))},
        {"no_repeat_ngram_size": 1, "forced_bos_token_id": 9, "begin_suppress_tokens": list(range(10, 60))},
    ],
)
def test_the_generation_config_is_followed(generation, unchanged, device, tmp_path):
    expected = generated(save_seq2seq(tmp_path, "bart", generation, vocab_size=300))
    found = ours(tmp_path, device)
    assert [tokens for tokens, _ in found] == expected != unchanged(generation.get("num_beams", 1))
    assert found[:2] == list(islice(plain(tmp_path, generate={"max_steps": 20}), 2))


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_beams_that_end_at_many_lengths_are_ranked_as_generate_does(early_stopping, tmp_path):
    model, found = save_seq2seq(tmp_path, "bart", init_std=0.15), []
    model.final_logits_bias[0, END] = 0
    model.save_pretrained(tmp_path)
    for beams, penalty in ((2, 2.0), (4, 1.0)):
        options = {"num_beams": beams, "length_penalty": penalty, "early_stopping": early_stopping}
        found += (own := [tokens for tokens, _ in ours(tmp_path, args={"generation_config": options})])
        assert own == generated(model, **options)
    assert len({len(tokens) for tokens in found} - {steps for _, steps in QUERIES}) > 1


def test_samples_follow_the_querys_key_and_queries_wait_for_room_in_a_small_cache(tmp_path):
    greedy = generated(save_seq2seq(tmp_path, "t5"))
    keys = {"generate": {"temperature": 30.0, "top_k": 9, "max_steps": 20}, "max_input": 32}
    found = ours(tmp_path, **keys, kv_bytes=60 * 576, slots=4)
    assert found == list(plain(tmp_path, **keys))
    assert [tokens for tokens, _ in found] != greedy


def test_a_stream_gets_its_first_token_ahead_of_the_chunk(device, tmp_path):
    expected = generated(save_seq2seq(tmp_path, "m2m_100", {}))
    with Pipeline([Stage(f"hf:{tmp_path}", device=device, slots=3, chunk=8)]) as pipe:
        streams = [pipe.stream(text, max_steps=steps) for text, steps in QUERIES]
        for stream, tokens in zip(streams, expected, strict=True):
            assert torch.cat(list(stream)).tolist() == tokens
        _, (longest, _) = max(zip(map(len, expected), QUERIES, strict=True))
        assert [len(piece) for piece in pipe.stream(longest, max_steps=12)] == [1, 8, 3]


def test_a_pipeline_translates_and_refuses_a_long_text(device, tmp_path):
    model = save_seq2seq(tmp_path, "m2m_100", {"num_beams": 2, "max_length": 12})
    queries = [(text, 1 + number % 11) for number, text in enumerate(random_texts(16))]
    expected = generated(model, [(f"w9 {text}", steps) for text, steps in queries], forced_bos_token_id=GERMAN)
    stage = Stage(f"hf:{tmp_path}", device=device, slots=5, prompt="w9 {input}", generate={"language": "deu_Latn"})
    with Pipeline([stage], tf32=False) as pipe:
        too_long = pipe.submit("w1 " * 70)
        futures = [pipe.submit(text, max_steps=None if steps == 11 else steps) for text, steps in queries]
        assert [future.result() for future in futures] == TOKENIZER.batch_decode(expected, skip_special_tokens=True)
        with pytest.raises(QueryError, match="73 tokens, and the stage takes 64"):
            too_long.result()

        # Cancelled at every point on their way, queries leave no slot or index behind.
        for number in range(60):
            future = pipe.submit(queries[1][0])
            time.sleep(number / 10000)
            future.cancel()
        with pipe.stream(queries[10][0]) as stream:
            assert torch.cat(list(stream)).tolist() == expected[10]
        assert list(pipe.map([queries[10][0]] * 40)) == [futures[10].result()] * 40 == [stream.output] * 40
        assert futures[0].truncated


def test_samples_come_with_their_log_probabilities(device, tmp_path):
    model, text = save_seq2seq(tmp_path, "bart", {"min_length": 4}), QUERIES[2][0]
    keys = {"generate": {"temperature": 2.0, "n": 3, "logprobs": True, "repetition_penalty": 1.5, "max_steps": 9}}
    with Pipeline([Stage(f"hf:{tmp_path}", device=device, **keys)], tf32=False) as pipe:
        samples = pipe.submit(text).result()
    assert len({sample["text"] for sample in samples}) == 3
    source = TOKENIZER(text, return_tensors="pt").input_ids
    for sample in samples:
        tokens = sample["tokens"]
        logits = model(source, decoder_input_ids=torch.tensor([[0, *tokens[:-1]]])).logits[0]
        assert sample["logprobs"] == pytest.approx(logits.log_softmax(1)[range(len(tokens)), tokens].tolist(), abs=1e-3)
    steps = list(PlainSeq2Seq(settings_for(tmp_path, **keys), 0, torch.device("cpu")).outputs(list(source.T), 0, {}, 3))
    assert [step["logprob"].shape for step in steps] == [(1,)] * 3


def test_verify_tells_a_near_tie_between_beams_from_a_fault(tmp_path):
    save_seq2seq(tmp_path, "bart", {"num_beams": 2, "min_length": 9})
    loop = PlainSeq2Seq(settings_for(tmp_path), 0, torch.device("cpu"))
    tokens = list(map(int, loop.outputs(list(torch.tensor([[0], [9], [2]])), 0, {}, 8)))
    other = [*tokens[:3], 3, *tokens[4:]]
    assert loop.near_tie(other, 3, 1e-4) is None
    assert "apart in log-probability" in loop.near_tie(other, 3, 1.0)


@pytest.mark.parametrize(
    ("generation", "keys", "cause"),
    [
        ({"encoder_no_repeat_ngram_size": 2}, {}, r"generation_config: \{encoder_no_repeat_ngram_size: null\}"),
        ({"num_beams": 2}, {"generate": {"top_p": 0.9}}, "set beams: 1 to sample"),
        ({}, {"generate": {"max_steps": 65}}, "room for 1 to 64"),
        ({}, {"generate": {"stop": 64}}, "ids run from 0 to 63"),
        ({}, {"generate": {"language": "w1"}}, "no token for the language 'w1'"),
        ({}, {"generate": {"source_language": "deu_Latn"}}, "takes no source_language"),
        ({}, {"args": {"generation_config": {"beams": 2}}}, "a mapping that may set"),
        ({"num_beams": 2}, {"generate": {"logprobs": True}}, "logprobs needs beams: 1"),
        ({}, {"generate": {"stop": "."}}, "generate.stop cannot be '.'"),
        ({}, {"chat": True}, "chat does not apply"),
        ({}, {"kv_bytes": 1000}, "kv_bytes is 1,000; raise it, or lower max_input"),
    ],
)
def test_what_cannot_be_followed_is_refused(generation, keys, cause, tmp_path):
    save_seq2seq(tmp_path, "bart", generation)
    with pytest.raises(ModelError, match=cause):
        load(tmp_path, **keys)


def test_a_forward_that_differs_is_refused(tmp_path, monkeypatch):
    save_seq2seq(tmp_path, "bart")
    forward = BartDecoderLayer.forward
    monkeypatch.setattr(BartDecoderLayer, "forward", lambda self, x, *a, **k: forward(self, 1.1 * x, *a, **k))
    with pytest.raises(ModelError, match="differs from its own forward"):
        load(tmp_path)


def test_a_causal_model_refuses_beams(llama):
    with pytest.raises(ModelError, match="beams is for encoder-decoders"):
        load(llama, generate={"beams": 2})


def test_each_request_gets_the_lowest_free_range_that_fits():
    slots, owners, draw = Slots(8, 100, 12), np.full(100, -1), random.Random(0)
    for _ in range(1000):
        waiting = np.setdiff1d(range(12), owners)[: draw.randint(1, 4)]
        sizes, rows = np.array([draw.randint(1, 30) for _ in waiting]), slots.free
        served = slots.reserve(waiting, sizes)
        for number, (request, size) in enumerate(zip(waiting[: served + 1], sizes, strict=False)):
            lowest = (owners < 0).tobytes().find(b"\1" * size)
            if number == served:
                assert lowest < 0 or served == rows
            else:
                assert slots.start[request] == lowest
                owners[lowest : lowest + size] = request
        slots.release(leaving := np.array(draw.sample(range(12), 3)))
        owners[np.isin(owners, leaving)] = -1
