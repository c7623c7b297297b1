"""A key that we do not have gets the same advice in a config and in Python."""

import json

import pytest

from stepline import Pipeline, Stage
from stepline.config import load_config
from stepline.errors import SetupError


@pytest.mark.parametrize(
    ("job", "stage", "advice"),
    [
        ({}, {"generate": {"max_new_tokens": 5}}, "did you mean max_steps?"),
        ({}, {"generate": {"stop_token_ids": [5]}}, "did you mean stop?"),
        ({}, {"generate": {"num_beams": 5}}, "did you mean beams?"),
        ({}, {"generate": {"length_penalty": 2}}, "args: {generation_config: {length_penalty: ...}}"),
        ({}, {"max_tokens": 5}, "did you mean max_steps, under a stage's generate?"),
        ({}, {"torch_dtype": "float16"}, "did you mean dtype?"),
        ({}, {"temperature": 1}, "it belongs under a stage's generate"),
        ({}, {"slot": 1}, "did you mean slots?"),
        ({}, {"repetition_penalty": 2}, "it belongs under a stage's generate"),
        ({"batch_size": 8}, {}, "did you mean slots, in a stage?"),
        ({"fields": {"inputs": "text"}}, {}, "did you mean input?"),
    ],
)
def test_an_unknown_key_leads_to_ours(job, stage, advice, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps({**job, "stages": [{"model": "hf:gpt2", **stage}]}))
    for build in (lambda: load_config(tmp_path / "job.yaml"), lambda: Pipeline([Stage("hf:gpt2", **stage)], **job)):
        with pytest.raises(SetupError) as caught:
            build()
        assert str(caught.value).endswith(advice)
