"""Records through graphs of stages, in real processes."""

import itertools
import random
import threading
import wave

import graph_models as models
import numpy as np
import pytest
import random_graphs
import torch
from torch import nn

from stepline import Part, Pipeline, QueryError, SetupError, Stage

CPU = {"device": "cpu", "compile": "off", "slots": 4, "chunk": 2}


@pytest.mark.parametrize(("seed", "crash"), [(1, False), (3, True), (4, False), (7, False)])
def test_a_random_graph_equals_plain_python(seed, crash):
    random_graphs.check(seed, 30, crash)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [1, 3, 7, 8])
def test_a_random_graph_on_a_gpu_equals_plain_python(seed):
    random_graphs.check(seed, 60, device="cuda")


def test_a_diamond_with_a_whole_input_branch_runs_queries_far_longer_than_any_window(device):
    keys = CPU | {"device": device}
    stages = [
        Stage(models.Mix(), name="top", **keys),
        Stage(models.Reverse(), name="whole", per="query", **keys),
        Stage(models.Delay(), name="late", reads="top", replicas=2, **keys),
        Stage(models.Mix(5), reads=["whole", "late", "top"], **keys),
    ]
    queries = [list(range(length)) for length in (700, 0, 1, 300, 5, 450)]
    with Pipeline(stages, placement="streams") as pipe:
        outputs = [output.tolist() for output in pipe.map(queries)]
        live = torch.cat(list(pipe.stream(iter(queries[3])))).tolist()
    for query, output in zip(queries, outputs, strict=True):
        top = models.Mix().plain(query)
        assert output == models.Mix(5).plain({"whole": top[::-1], "late": top, "top": top})
    assert live == outputs[3]


def test_zipped_streams_of_unequal_length_fail_their_record_alone():
    stages = [Stage(models.Thin(), name="thin", **CPU), Stage(models.Mix(), reads=["thin", "query"], **CPU)]
    with Pipeline(stages, placement="streams") as pipe:
        good, bad, again = pipe.run({"input": steps} for steps in ([1, 4], [1, 3], [7, 1, 1]))
    assert good["output"].tolist() == [3, 21] and len(again["output"]) == 3
    assert bad["id"] == 1 and "equally long, but thin has 1 steps and query has more" in bad["error"]


def test_a_stage_starts_on_the_first_sentence_while_its_producer_still_writes(tmp_path):
    stages = [
        Stage(models.Waits(tmp_path / "go"), takes="int64", **CPU),
        Stage(models.Read(), split="sentences", **CPU),
        Stage(models.Mix(5), **CPU),
    ]
    sentences = ["One.", "Two and a few more words", f"{chr(models.POISON)} three."]
    expected = models.Mix(5).plain(
        [step for part in ("One.", " ".join(sentences[1:])) for step in models.Read().plain(part)]
    )
    with Pipeline(stages) as pipe:
        stream = pipe.stream(" ".join(sentences))
        first = next(stream)  # Without the file, the producer would give up, and write something else.
        (tmp_path / "go").touch()
        assert torch.cat([first, *stream]).tolist() == expected


class Counts(nn.Module):
    def step(self, x):
        return x + 1


class CountsAsTold(Counts):
    def encode(self, steps):
        return Part(torch.zeros(1, dtype=torch.long), max_steps=steps)


def test_a_limit_from_encode_holds_for_its_own_stage_only():
    stages = [Stage(model, generate={"max_steps": 5}, **CPU) for model in (CountsAsTold(), Counts())]
    with Pipeline(stages, placement="streams") as pipe:
        assert pipe.submit(2).result().tolist() == [3, 4, 5, 6, 7]
        assert pipe.submit(4, max_steps=3).result().tolist() == [4, 5, 6]


class Draws(nn.Module):
    def encode(self, text):
        return torch.zeros(len(text), dtype=torch.long)

    def step(self, x, rng):
        return x + (rng.uniform() * 2**20).long()


class Measures(Draws):
    def decode(self, steps):
        return {"steps": len(steps)}


@pytest.fixture(scope="module")
def splitting():
    stages = [
        Stage(lambda text: torch.tensor([len(text)]), per="value", name="sizes", split=lambda text: text.split(",")),
        Stage(Measures(), reads="query", split="lines", **CPU),
        Stage(Draws(), reads="query", split="sentences", **CPU),
    ]
    with Pipeline(stages) as pipe:
        yield pipe


def test_each_part_draws_for_itself_and_other_values_join_as_a_list(splitting):
    result = splitting.submit("Go. Go. Go, go.", id=7)
    first, second = result.result()[:6].view(2, 3).tolist()
    assert first != second and splitting.submit("Go. Go.", id=7).result().tolist() == first + second
    assert [type(each) for each in result.values["sizes"]] == [torch.Tensor] * 2
    assert torch.cat(result.values["sizes"]).tolist() == [10, 4]
    blank = splitting.submit(" \n")
    assert (blank.result().shape, blank.values["Measures"], result.values["Measures"]) == ((0,), [], [{"steps": 15}])
    with pytest.raises(QueryError, match=r"split: .*it takes text"):
        splitting.submit([1, 2]).result()


def test_live_text_is_split_as_it_comes(splitting):
    answered = threading.Event()

    def pieces():
        yield from ("Go", "! N")
        yield "ow." if answered.wait(20) else "o answer came in time."

    stream = splitting.stream(pieces(), id=1)
    first = next(stream)
    answered.set()
    assert torch.cat([first, *stream]).tolist() == splitting.submit("Go! Now.", id=1).result().tolist()


def test_more_parts_than_run_at_once(splitting):
    assert len(splitting.submit("Ab! " * 1200).result()) == 3 * 1200


def test_run_yields_what_a_job_writes_and_survives_a_function_s_crash(tmp_path):
    stages = [
        Stage(models.dies_once, per="value", name="same", args={"marker": str(tmp_path / "died")}, replicas=2),
        Stage(
            lambda text: np.full(4, 1 / len(text), np.float32),
            per="value",
            name="tone",
            save=f"{tmp_path}/{{id}}.wav",
            sample_rate=8000,
        ),
        Stage(lambda values: [type(values["tone"]).__name__, values["topic"]], per="value", reads=["tone", "topic"]),
    ]
    records = [
        {"key": "../a", "text": "boom", "topic": 1},
        {"key": "b", "text": "", "topic": 2},
        {"key": "c", "topic": 3},
    ]
    with Pipeline(stages, fields={"id": "key", "input": "text"}, columns=["topic", "same"]) as pipe:
        first, second, third = pipe.run(records)
        assert pipe.report().restarts == 1
        lacking, spelled = pipe.run([{"text": "a"}, {"Key": "d", " TEXT": "a", "Topic": 4, 5: 6}])
        with pytest.raises(SetupError, match="the first records have no 'text', but only topic"):
            next(pipe.run(itertools.repeat({"topic": 1})))
        assert len(list(itertools.islice(pipe.run(itertools.repeat(records[0])), 5))) == 5
        with pytest.raises(SetupError, match=r"reads names topic, which is neither .* did you mean topics"):
            next(pipe.run([{"text": "a", "topics": 1}]))
    path = f"{tmp_path}/%2E.%2Fa.wav"
    assert first == {"id": "../a", "output": ["ndarray", 1], "topic": 1, "same": "boom", "tone": path}
    with wave.open(path) as file:
        assert (file.getframerate(), np.frombuffer(file.readframes(9), np.int16).tolist()) == (8000, [8192] * 4)
    assert second == {"id": "b", "error": "tone: ZeroDivisionError: division by zero", "topic": 2}
    assert (third["id"], third["topic"]) == ("c", 3)
    assert third["error"].startswith("input: record 2: no field is called 'text'")
    assert lacking == {"id": 0, "error": "input: record 0: a stage reads topic, which is missing or null"}
    assert (spelled["id"], spelled["output"], spelled["topic"]) == ("d", ["ndarray", 4], 4)


def test_a_function_s_value_follows_from_its_own_record():
    stages = [
        Stage(lambda text: len(text.split()), per="value", name="words", split="sentences"),
        Stage(lambda text: random.random(), per="value", name="draw", reads="query", replicas=2),
        Stage(lambda values: f"{sum(values['words'])} by {values['author']}", per="value", reads=["words", "author"]),
    ]
    records = [{"input": "Hi there. Bye.", "author": "Ann"}, {"input": " ", "author": "Bo"}, {"input": "Hi."}]
    with Pipeline(stages) as pipe:
        full, blank, anonymous = pipe.run(records)
        (again,) = pipe.run([records[1] | {"id": 1}])
    assert (full["output"], blank["output"]) == ("3 by Ann", "0 by Bo")
    assert "a stage reads author, which is missing or null" in anonymous["error"]
    assert full["draw"] != blank["draw"] == again["draw"]


def test_a_record_that_fails_leaves_no_saved_file(tmp_path):
    stages = [
        Stage(lambda n: np.arange(n), per="value", name="first", save=f"{tmp_path}/a{{id}}.npy"),
        Stage(lambda x: "no array" if len(x) == 1 else [1 / len(x)], per="value", save=f"{tmp_path}/b{{id}}.npy"),
    ]
    with Pipeline(stages) as pipe:
        raises, cannot_save, good = pipe.run({"input": n} for n in range(3))
    assert "ZeroDivisionError" in raises["error"] and "save takes an array" in cannot_save["error"]
    assert sorted(map(str, tmp_path.iterdir())) == [good["first"], good["output"]]


def test_a_missing_split_function_is_named_with_its_line(tmp_path):
    (tmp_path / "job.yaml").write_text("stages:\n- model: string:capwords\n  per: value\n  split: string:nothing")
    with pytest.raises(SetupError, match=r"job.yaml, line 4: capwords: split names 'nothing'"):
        Pipeline.from_config(tmp_path / "job.yaml").report()


def test_text_for_a_model_without_encode_is_refused():
    stages = [Stage(str.upper, per="value", name="loud"), Stage(lambda x: x + 1, per="step")]
    with pytest.raises(SetupError, match="loud is text, and the model takes numbers"), Pipeline(stages) as pipe:
        pipe.submit("some words").result()
