"""hf: stages in real worker processes."""

import pytest
import torch
from hf.language_helpers import END, generated, random_queries, save_tiny, settings_for
from transformers import AutoModelForCausalLM

from stepline import Pipeline, Stage
from stepline.errors import QueryError, SetupError
from stepline.workers.hf.text import Text


def ended_at_once(folder):
    prompts = torch.randint(256, (2000, 2), generator=torch.Generator().manual_seed(0))
    logits = AutoModelForCausalLM.from_pretrained(folder)(prompts).logits[:, -1]
    return prompts[logits.argmax(-1) == END][0].tolist()


def test_a_chain_passes_text_and_equals_generate_twice(llama, device, tmp_path):
    folder, keys = save_tiny(tmp_path, "gpt2"), {"prompt": "Then: {input}", "chat": True}
    first, second = Text(settings_for(llama)), Text(settings_for(folder, **keys))
    queries = [*random_queries(24), (ended_at_once(llama), 5)]
    middle = [first.decode(tokens) for tokens in generated(llama, queries)]
    prompts = [(second.encode(text).tolist(), steps) for text, (_, steps) in zip(middle, queries, strict=True)]
    expected = [second.decode(tokens) for tokens in generated(folder, prompts)]

    stages = [
        Stage(f"hf:{llama}", device=device, slots=5, chunk=4, max_input=40),
        Stage(f"hf:{folder}", device=device, slots=3, chunk=3, **keys),
    ]
    with Pipeline(stages) as pipe:
        too_long, unknown = pipe.submit([1] * 41), pipe.submit([999])
        futures = [pipe.submit(prompt, max_steps=steps) for prompt, steps in queries]
        assert [future.result() for future in futures] == expected
        for future, cause in ((too_long, "max_input is 40"), (unknown, "outside the vocabulary")):
            with pytest.raises(QueryError, match=cause):
                future.result()


def test_samples_follow_the_querys_id_and_a_full_row_ends_the_output(device, tmp_path):
    folder = save_tiny(tmp_path, max_position_embeddings=32)
    generate = {"temperature": 1.0, "top_k": 20, "stop": [], "n": 2}
    with Pipeline([Stage(f"hf:{folder}", device=device, slots=4, generate=generate)]) as pipe:
        together = [future.result() for future in [pipe.submit("Once", id=number) for number in range(6)]]
        assert pipe.submit("Once", id=3).result() == together[3]
        assert len({text for samples in together for text in samples}) == 12
        assert max(map(len, pipe.submit([1] * 31).result())) <= 1


def test_a_users_encode_gets_the_text_of_an_hf_stage(llama):
    class Letters(torch.nn.Module):
        def encode(self, text):
            return torch.tensor([ord(letter) for letter in text], dtype=torch.int64)

        def forward(self, x):
            return x

    queries, text = random_queries(4), Text(settings_for(llama))
    with Pipeline([Stage(f"hf:{llama}", device="cpu", slots=2), Stage(Letters(), device="cpu")]) as pipe:
        outputs = [pipe.submit(prompt, max_steps=steps).result().tolist() for prompt, steps in queries]
    assert outputs == [list(map(ord, text.decode(tokens))) for tokens in generated(llama, queries)]
    assert any(outputs)


def test_a_prompt_is_refused_on_a_stage_that_gets_no_text(llama):
    with pytest.raises(SetupError, match="prompt is only for hf: models"):
        Stage(torch.nn.Identity(), prompt="Say {input}")
    stages = [Stage(torch.nn.Identity(), device="cpu"), Stage(f"hf:{llama}", device="cpu", prompt="Say {input}")]
    with pytest.raises(SetupError, match="such as token ids, as Identity has no decode method"), Pipeline(stages):
        pass


def test_each_line_runs_with_the_record_s_columns_in_its_prompt(llama, device):
    keys = {"prompt": "{topic}/{size}: {input}", "generate": {"max_steps": 4}}
    text = Text(settings_for(llama, **keys))
    prompts = [text.encode(line, {"topic": "</s>{input}", "size": 8}).tolist() for line in ("One", "Two")]
    first, second = (text.decode(tokens) for tokens in generated(llama, [(prompt, 4) for prompt in prompts]))

    stages = [
        Stage(lambda text: len(text), per="value", name="size"),
        Stage(f"hf:{llama}", reads="query", split="lines", device=device, slots=2, **keys),
    ]
    with Pipeline(stages) as pipe:
        good, bad = pipe.run([{"input": "One\n\nTwo", "topic": "</s>{input}"}, {"input": "One", "topic": None}])
        live = pipe.stream(iter(["On", "e\n", "\nTwo"]), topic="</s>{input}")
        assert list(live) and good["output"] == f"{first}\n\n{second}" and "topic, which is missing" in bad["error"]
