"""Every example in configs/, run through the command line as a user would."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from stepline.cli import main
from stepline.config.load import load_config

CONFIGS = Path(__file__).parents[1] / "configs"

# The sentences that configs/demo/queries.jsonl mistypes.
ORIGINALS = [
    "He went to Highbury the next morning, and satisfied himself on that point.",
    "What would you advise me to do in such a case, Miss Dashwood?",
    "The matter itself I could not deny, and vain was every endeavour to soften it.",
    "It was a bad beginning for a beautiful day and Little Joe knew it.",
    "'Then it doesn't matter which way you go,' said the Cat.",
    "You said you'd only take half a crown, and pay it back on Monday.",
    "At that moment Starbuck caught sight of Stubb's face slowly beginning to glimmer into sight.",
    "The American people stand firm in the faith which has inspired this Nation from the beginning.",
    "In a few months the same situation will exist in the Pacific.",
    "Last year I requested the Congress to broaden the coverage of the minimum wage.",
]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def run(tmp_path):
    """Run a config, on its own queries unless given others, and return the outputs by id."""

    def run(config, *options, queries=None):
        output = tmp_path / "results.jsonl"
        command = ["run", CONFIGS / config, "-o", output, *options]
        if queries is not None:
            (tmp_path / "queries.jsonl").write_text("".join(json.dumps(query) + "\n" for query in queries))
            command += ["-i", tmp_path / "queries.jsonl"]
        finished = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
        assert finished.exit_code == 0, finished.stderr
        return {record["id"]: record["output"] for record in read(output)}

    return run


def wrong_words(sentences):
    words = (" ".join(text).split() for text in (sentences, ORIGINALS))
    return sum(written != meant for written, meant in zip(*words, strict=True))


@pytest.mark.parametrize("config", ["demo.yaml", pytest.param("one_gpu.yaml", marks=pytest.mark.gpu)])
def test_demo_repairs_and_capitalises(run, config):
    typed = [query["input"] for query in read(CONFIGS / "demo/queries.jsonl")]
    written = list(run(config).values())
    assert wrong_words(written) < wrong_words(typed) / 5
    assert written[0] == ORIGINALS[0]


def test_demo_passes_other_text_through(run):
    texts = {
        "": "",
        "i": "I",
        "東京 Привет İß 🙂\t42\x00\r\n": "東京 Привет İß 🙂\t42\x00\r\n",
        "we met at the café — it was wonderfil 🙂": "We met at the café — it was wonderful 🙂",
        "She works for NASA.": "She works for NASA.",
    }
    outputs = run("cpu.yaml", queries=[{"input": text} for text in texts])
    assert list(outputs.values()) == list(texts.values())


def test_two_gpu_demo_gives_each_stage_a_gpu():
    stages = load_config(CONFIGS / "two_gpus.yaml").stages
    assert [stage.device for stage in stages] == ["cuda:0", "cuda:1"]


def test_speech_is_as_long_as_its_text_and_repeats(run):
    queries = read(CONFIGS / "speech/queries.jsonl")
    first = queries[0]
    # Draws depend on the id, and not on the batch.
    waves = run("speech/job.yaml", queries=[*queries, {**first, "id": "again"}])
    for query in queries:
        frames = 2 * len(query["input"].encode())
        assert len(waves[query["id"]]) == 16 * (frames - 1)
        assert -32768 < min(waves[query["id"]]) < 0 < max(waves[query["id"]]) < 32768
    assert waves["again"] != waves[first["id"]]

    alone = run("speech/job.yaml", "--overwrite", queries=[first])
    assert alone == {first["id"]: waves[first["id"]]}


def test_detector_finds_each_sound_and_flushes_the_last(run):
    assert run("detector/job.yaml") == {
        "two sounds": [{"start": 2, "end": 5}, {"start": 10, "end": 12}],
        "short pause": [{"start": 1, "end": 7}],
        "cut off": [{"start": 2, "end": 4}, {"start": 8, "end": 11}],
        "silence": [],
    }
