"""The keys of `generate` give what transformers does, with attention alone and with recurrent layers."""

import random

import pytest
import torch
from hf.language_helpers import END, GPT2, batched, generated, load, random_queries, save_type, settings_for
from pydantic import ValidationError

from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.hf import stops
from stepline.workers.hf.columns import row_context
from stepline.workers.hf.reference import PlainGeneration
from stepline.workers.hf.text import Text


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    return save_type(tmp_path_factory.mktemp("lfm2"), "lfm2")


@pytest.fixture(params=["attention", "recurrent"])
def folder(request, llama, lfm2):
    return llama if request.param == "attention" else lfm2


def plainly(folder, queries, generate):
    plain = PlainGeneration(settings_for(folder, generate=generate), 0, torch.device("cpu"))
    steps = [
        plain.outputs(list(torch.tensor(prompt)[:, None]), i, {}, most) for i, (prompt, most) in enumerate(queries)
    ]
    return [
        [tuple(map(torch.Tensor.item, y.values())) if isinstance(y, dict) else y.item() for y in ys] for ys in steps
    ]


@pytest.mark.parametrize(
    "keys", [{"repetition_penalty": 0.3}, {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2}], ids=len
)
def test_repetition_keys_equal_generate(keys, folder, device):
    queries = random_queries(6, longest=12)
    expected = generated(folder, queries, **keys)
    assert batched(load(folder, device, generate=keys), queries, 2) == expected
    assert expected != generated(folder, queries, **dict(list(keys.items())[:-1]))


def test_min_steps_holds_off_the_stop_tokens(folder, device):
    queries = [(prompt, 12) for prompt, _ in random_queries(6, longest=12)]
    stop = list(range(0, END, 2))
    found = batched(load(folder, device, generate={"min_steps": 3, "stop": stop}), queries, 2)
    expected = generated(folder, queries, min_new_tokens=3, eos_token_id=stop)
    assert found == [[token for token in tokens if token not in stop] for tokens in expected]
    assert min(map(len, found)) == 3


def test_samples_and_their_logprobs_equal_the_plain_loop(folder, device):
    queries = random_queries(6, longest=12)
    generate = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3, "logprobs": True}
    found, expected = (
        batched(load(folder, device, generate=generate), queries, 3),
        plainly(folder, queries, generate),
    )
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), atol=1e-3, rtol=0)


def test_a_stop_string_ends_generation_and_the_text_before_it(folder, device):
    queries = [(prompt, 30) for prompt, _ in random_queries(5, longest=12)]
    free = [Text(settings_for(folder)).decode(tokens) for tokens in generated(folder, queries)]
    pairs = [[text[i : i + 2] for i in range(2, len(text) - 6) if "\ufffd" not in text[i : i + 2]] for text in free]

    generate = {"stop": [each[0] for each in pairs if each][:3]}
    found = batched(load(folder, device, generate=generate), queries, 2)
    assert found == plainly(folder, queries, generate)
    assert sum(len(tokens) < 27 for tokens in found) >= 2
    texts = [Text(settings_for(folder, generate=generate)).decode(tokens) for tokens in found]
    assert texts == [text[: stops.first_stop(text, generate["stop"])] for text in free]


def test_the_table_sees_stop_strings_across_and_inside_real_tokens():
    wanted, draw = ["\n\n", "abab!", "é😀", "the"], random.Random(0)
    text = Text(settings_for(GPT2))
    table = stops.transitions(wanted, text.token_bytes())
    for _ in range(300):
        tokens = text.encode("".join(draw.choices(["\n", "ab", "a", "!", "é", "😀", " t", "he", "r"], k=12))).tolist()
        state = 1
        for count, token in enumerate(tokens, 1):
            state = table[state, token]
            assert (state == stops.STOPPED) == any(stop in text.decode(tokens[:count]) for stop in wanted)


@pytest.mark.parametrize(
    ("model", "generate", "cause"),
    [
        ("hf:a", {"stop": [""]}, "at least 1 character"),
        ("hf:a", {"stop": ["x" * 600]}, "may have 512"),
        ("hf:a", {"n": 2}, "n would give the same greedy output"),
        ("hf:a", {"top_p": "heat"}, "neither a number nor a column's name in braces"),
        ("a.py:A", {"max_steps": 1, "stop": "x"}, "a string in stop is only for hf: models"),
        ("a.py:A", {"max_steps": 1, "logprobs": True}, "logprobs is only for hf: models"),
    ],
)
def test_keys_that_cannot_apply_are_refused(model, generate, cause):
    with pytest.raises(ValidationError, match=cause):
        StageSettings(model=model, generate=generate)


def test_a_column_is_read_as_its_key_would_be():
    def read(**names):
        context = row_context(Generate(top_k="{k}", repetition_penalty="{r}"), names)
        return {key: value.item() for key, value in context.items()}

    assert read(k=" 5", r=1.5) == {"top_k": 5, "repetition_penalty": 1.5}
    for bad, cause in ((0, "greater than 0"), (1.5, "a valid integer"), ("", "a number"), ([1], "a number")):
        with pytest.raises(ValueError, match=f"its k is .*, and top_k should be {cause}"):
            read(k=bad)
    with pytest.raises(ValueError, match="the record has no r, from which the stage takes its repetition_penalty"):
        read(k=5)
