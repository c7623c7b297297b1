"""What travels between two stages, and the settings and members that cannot apply."""

import json

import pytest
import torch
import zoo
from click.testing import CliRunner
from torch import nn

from stepline import Pipeline, QueryError, SetupError, Stage
from stepline.cli import main


class Letters(nn.Module):
    """Adds `shift` to each letter's code, which it holds `base` lower than Unicode's."""

    def __init__(self, shift=1, base=0):
        super().__init__()
        self.shift, self.base = shift, base

    def encode(self, text):
        if "!" in text:
            raise ValueError("no shouting")
        return torch.tensor([ord(letter) - self.base for letter in text], dtype=torch.long)

    def forward(self, x):
        return x + self.shift

    def decode(self, steps):
        return "".join(chr(code + self.base) for code in steps.tolist())


def test_a_value_passes_through_decode_and_encode():
    second = Stage(Letters(2, base=30), via="value", replicas=2, slots=2)
    with Pipeline([Stage(Letters(), slots=2), second]) as pipe:
        texts = ["abc" * (number % 9) for number in range(1, 200)]
        assert list(pipe.map(texts)) == [text.replace("abc", "def") for text in texts]
        with pytest.raises(QueryError, match="encode: ValueError: no shouting"):
            pipe.submit("a b").result()  # The first stage makes "!" of the space.
        live = pipe.stream(iter(["ab", "c"]))
        assert torch.cat(list(live)).tolist() == [ord(letter) - 30 for letter in "def"]
        for future in [pipe.submit("abc" * 500) for _ in range(40)]:
            future.cancel()
        assert pipe.submit("x").result() == "{"


def test_steps_pass_as_they_are():
    with Pipeline([Letters(), Stage(Letters(0, base=1), via="steps")]) as pipe:
        assert pipe.submit("a").result() == "c"


def test_verify_follows_a_value(tmp_path):
    stages = [{"model": f"{__file__}:Letters"}, {"model": f"{__file__}:Letters", "args": {"base": 9}, "via": "value"}]
    (tmp_path / "job.yaml").write_text(json.dumps({"input": "q.txt", "stages": stages}))
    (tmp_path / "q.txt").write_text("abc\nhello\n")
    done = CliRunner().invoke(main, ["verify", str(tmp_path / "job.yaml")])
    assert done.exit_code == 0 and "2 match" in done.output


class ForgetsItsState(nn.Module):
    def forward(self, x, h=None):
        return x


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        (lambda: [Letters(), Letters()], "Give it via: steps"),
        (lambda: [zoo.Hash(), Stage(Letters(), via="value")], "Hash has no decode method"),
        (lambda: [Stage(Letters(), via="steps")], "there is none"),
        (lambda: [zoo.Talker()], "done method would never be called"),
        (lambda: [Stage(zoo.Burster(), generate={"max_steps": 3})], "flush method would never be called"),
        (lambda: [ForgetsItsState()], r"rename the method to step\(x, h\)"),
    ],
)
def test_what_cannot_apply_is_an_error_at_start(stages, cause):
    with pytest.raises(SetupError, match=cause), Pipeline(stages()):
        pass
