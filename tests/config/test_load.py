from pathlib import Path

import pytest

from stepline.config import load_config
from stepline.errors import SetupError

STAGE = "stages:\n  - model: models.py:First\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, overrides)

    return load


def test_scalars_follow_yaml_1_2(load):
    args = "{rate: 1e-3, country: no, switch: on, mode: 010, day: 2024-01-02, time: 1:30, yes: true, none: ~}"
    config = load(f"mps: off\n{STAGE}    fuse: off\n    args: {args}\n")
    assert (config.mps, config.stages[0].fuse) == ("off", "off")
    assert config.stages[0].args == {
        **{"rate": 0.001, "country": "no", "switch": "on", "mode": 10},
        **{"day": "2024-01-02", "time": "1:30", "yes": True, "none": None},
    }


def test_paths_are_relative_to_the_file(load, tmp_path):
    config = load(f"input: data/in.jsonl\noutput: ~/out.jsonl\n{STAGE}")
    assert (config.folder, config.input) == (tmp_path, tmp_path / "data/in.jsonl")
    assert config.output == Path.home() / "out.jsonl"


def test_a_file_from_windows_reads_the_same(load):
    assert load(("\ufeff" + STAGE).replace("\n", "\r\n")) == load(STAGE)


def test_an_empty_value_is_the_default(load):
    assert load(f"fields:\nseed: ~\n{STAGE}    args:\n    slots: ~\n").model_dump() == load(STAGE).model_dump()


def test_merged_keys_yield_to_a_stage_s_own(load):
    config = load("stages:\n  - &first {model: a.py:A, slots: 4, chunk: 2}\n  - {slots: 8, <<: *first}\n")
    assert [(stage.slots, stage.chunk) for stage in config.stages] == [(4, 2), (8, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{STAGE}    slot: 4\n", "line 3: unknown key 'slot'; did you mean slots?"),
        (f"{STAGE}    Slots:\n", "line 3: unknown key 'Slots'; did you mean slots?"),
        (f"{STAGE}slots: 4\n", "line 3: unknown key 'slots'; it belongs in a stage"),
        (f"{STAGE}    generate:\n      max_step: 4\n", "line 4: unknown key 'max_step'; did you mean max_steps?"),
        (f"folder: /\n{STAGE}", "line 1: unknown key 'folder'"),
        (f"seed: 1\n{STAGE}seed: 2\n", "line 4: seed is repeated (first at"),
        (f"{STAGE}    args:\n      a: 1\n      a: 2\n", "line 5: a is repeated"),
        (f"{STAGE}    slots: 0\n", "line 3: stages.0.slots: expected greater than 0 or 'auto', got 0"),
        (f"{STAGE}    chunk: 1.5\n", "line 3: stages.0.chunk: expected a valid integer or 'auto', got 1.5"),
        (f"{STAGE}    takes: long\n", "line 3: stages.0.takes: 'long' is not a type"),
        (f"{STAGE}    takes:\n      a: long\n", "line 4: stages.0.takes.a: 'long' is not a type"),
        (f"{STAGE}    generate: {{stop: 3}}\n", "line 2: stages.0: generate needs max_steps"),
        (f"{STAGE}  - name: second\n", "line 3: stages.1: the key model is required"),
        ("stages:\n  - model: 3\n", "line 2: stages.0.model: expected a valid string, got 3"),
        ("stages:\n  - a.py:A\n", "line 2: stages.0: expected a mapping"),
        ("seed: 1\n", "the key stages is required"),
        ("", "a config is a mapping"),
        (f"{STAGE}\tslots: 4\n", "line 3: not valid YAML"),
        (f"{STAGE}    args: !!python/object/apply:os.getcwd []\n", "line 3: the tag"),
        (f"{STAGE}    slots: !!int many\n", "line 3: cannot read 'many'"),
        (STAGE.encode() + b"    name: caf\xe9\n", "line 3: not UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_line(load, text, message):
    with pytest.raises(SetupError) as caught:
        load(text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def doubling_aliases(first):
    return f"      a0: &a0 {first}\n" + "".join(f"      a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    "args",
    [
        doubling_aliases("x"),
        doubling_aliases("x" * 100_000),
        "      loop: &loop [*loop]\n",
        "      &loop\n      <<: *loop\n",
        "      deep: " + "[" * 600,
        "      text: " + "x" * 300_000,
    ],
    ids=["aliases", "long aliases", "cycle", "merge cycle", "depth", "size"],
)
def test_a_config_past_a_limit_is_refused(load, args):
    with pytest.raises(SetupError, match=r"limit|at most|nested over"):
        load(f"{STAGE}    args:\n{args}")


def test_set_changes_and_adds_values(load):
    config = load(
        f"{STAGE}    args: &args {{a: 1}}\n  - {{name: lm, model: 'hf:gpt2', args: *args}}\n",
        *("stages.0.slots=64", "mps=off", "stages.0.args.a=1e-3", "stages.0.state=[h, c]", "stages.0.name='7'"),
        *("stages.lm.generate.max_steps=9", "stages.1.prompt=Say: {input} #1", "stages.1.args.b="),
    )
    first, second = config.stages
    assert (config.mps, first.slots, first.args, first.state, first.name) == ("off", 64, {"a": 0.001}, ["h", "c"], "7")
    assert (second.max_steps, second.prompt, second.args) == (9, "Say: {input} #1", {"a": 1, "b": None})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed", "expected KEY=VALUE"),
        ("input=5", "input: expected a file's name, got 5"),
        (r'output="a\0.jsonl"', "output: expected a file's name"),
        ("stages.1.slots=4", "stages has no item 1"),
        ("stages.0.slot=4", "unknown key 'slot'"),
        ("stages.0.slots=many", "stages.0.slots: expected"),
        ("stages.0.model.x=1", "stages.0.model is a single value"),
        ("stages.0.state=[h", "not valid YAML"),
    ],
)
def test_a_bad_set_is_named(load, override, message):
    with pytest.raises(SetupError) as caught:
        load(f"{STAGE}    slots: 2\n", override)
    assert str(caught.value).startswith(f"--set {override}: {message}")
