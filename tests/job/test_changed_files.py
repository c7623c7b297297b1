"""Whatever real workers read to make a job's results is either unchanged or noticed."""

import json
import shutil
import sqlite3
from pathlib import Path

import pytest
import safetensors.torch
import torch

from stepline import Pipeline, Stage
from stepline.config import Config, load_config
from stepline.console import Console
from stepline.errors import PipelineError, SetupError
from stepline.formats import InputFiles
from stepline.job import Job
from stepline.job.manifest import InputVersion, Manifest
from stepline.runtime import Runtime
from stepline.runtime.model_files import ModelFiles
from stepline.signals import Signals

HERE = Path(__file__).parent
RECORDS = [("a", "ann"), ("b", "bob"), ("c", "bob"), ("d", "dee"), ("e", "dee"), ("f", "dee"), ("g", "dee")]
# The model adds up eight files' numbers, and four more of each record's. Every one is 1.
TOTAL = 12


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(text))


def make_job(folder, inputs, model, **stage):
    stages = [{"model": f"models.py:{model}", "device": "cpu", "takes": "float32", "slots": 2, **stage}]
    config = json.dumps({"input": "in.jsonl", "output": "out.jsonl", "stages": stages})
    lines = "".join(f"{json.dumps({'input': each})}\n" for each in inputs)
    write(folder, {"job.yaml": config, "in.jsonl": lines, "models.py": (HERE / "reading_models.py").read_text()})


def run(folder, *overrides, **options):
    config = load_config(folder / "job.yaml", overrides)
    return Job(config, Console(), Signals()).run(lambda files: Runtime(config, print, job_files=files), **options)


def outputs(folder, name="out.jsonl"):
    return [json.loads(line)["output"] for line in (folder / name).read_text().splitlines()]


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project") / "job"
    records = [
        {"clip": f"{n}.wav", "speaker": who, "file": f"{n}\udcff.raw", "frames": f"frames/{n}"} for n, who in RECORDS
    ]
    make_job(folder, records, "Reader", args={"native": "native", "clips": "clips"})
    for name, speaker in RECORDS:
        own = [f"clips/{name}.wav", f"{name}\udcff.raw", f"speakers/{speaker}.gain", f"frames/{name}/0"]
        write(folder, dict.fromkeys(own, 1))
    shared = ["checkpoints/1.ckpt", "\udcff.extra", "native/deep/value.yaml", "vocabulary.txt", "suffix.txt"]
    write(folder, {**dict.fromkeys(shared, 1), "../src/helper.py": "NUMBER = 1", "slow": "", "options/README": "."})
    write(folder / "hub/models--me--mine", {"snapshots/abc/config.json": 1, "refs/main": "abc"})
    safetensors.torch.save_file({"x": torch.ones(1)}, folder / "table.safetensors")
    run(folder)
    assert outputs(folder) == [TOTAL] * len(RECORDS)
    return folder.parent


@pytest.fixture
def moved(finished_project, tmp_path):
    """A copy of the finished job, in which every file is newer and in another place."""
    return shutil.copytree(finished_project, tmp_path / "project", copy_function=shutil.copyfile) / "job"


@pytest.mark.parametrize(
    "change",
    [
        "src/helper.py has changed",
        "checkpoints/1.ckpt has changed",
        "checkpoints/2.ckpt is new",
        "b.extra is new",
        "cat.class is new",
        "table.safetensors has changed",
        "native/deep/value.yaml has changed",
        "hub/models--me--mine/refs/main has changed",
        "vocabulary.txt has changed",
        "suffix.txt has changed",
    ],
)
def test_a_change_to_what_the_model_read_is_refused(moved, change):
    name = change.split()[0]
    write(moved.parent if name.startswith("src") else moved, {name: 2})
    with pytest.raises(SetupError, match=f"{change}.*--overwrite"):
        run(moved)


def test_a_file_that_the_model_reads_only_if_it_is_there_is_refused_once_it_appears(moved):
    write(moved, {"options/override": 1, "clips/a.wav": 2})
    with pytest.raises(SetupError, match=r"options/override is new.*--overwrite"):
        run(moved)


def test_only_the_records_whose_files_changed_run_again_and_nothing_else_raises_an_alarm(moved):
    harmless = ["checkpoints/notes.txt", "clips/z.wav", "slurm-2.out", "other.jsonl", "other.jsonl.job/journal"]
    write(moved, {**dict.fromkeys([*harmless, "history", "native/cache.pt", "converted.tmp"], 2), "flag": ""})
    (moved / "slow").unlink()
    assert run(moved).resumed == len(RECORDS)

    write(moved, {"speakers/bob.gain": 11, "d\udcff.raw": 101, "frames/e/1": 1000, "clips/g.wav": 2})
    assert run(moved).resumed == 2
    assert outputs(moved) == [TOTAL + more for more in (0, 10, 10, 100, 1000, 0, 1)]


@pytest.mark.parametrize("cache", [".", "native", "native/cache"])
def test_the_cache_is_no_part_of_a_model_wherever_it_lies_and_hides_none(tmp_path, monkeypatch, cache):
    monkeypatch.setenv("STEPLINE_CACHE", str(cache := tmp_path / cache))
    make_job(tmp_path, [[1.0] * 9000], "Offset", args={"folder": "native"})  # It is long enough to be timed.
    write(tmp_path, {"native/offset": 1})
    run(tmp_path)
    run(tmp_path, overwrite=True)  # This one reads the timings.
    (timings,) = cache.glob("?" * 32 + ".json")
    timings.unlink()
    write(cache, {f"kernels/{'0' * 32}.so": "compiled since"})
    assert run(tmp_path).resumed == 1
    write(tmp_path, {"native/offset": 2})
    with pytest.raises(SetupError, match="native/offset has changed"):
        run(tmp_path)


@pytest.fixture
def weighted(tmp_path):
    make_job(tmp_path, [[1.0]] * 20 + [[1000.0]], "Weighted", weights="latest.pt")
    for name, weight in (("latest", 1.0), ("second", 2.0)):
        torch.save({"weight": torch.tensor(weight)}, tmp_path / f"{name}.pt")
    shutil.copy(tmp_path / "latest.pt", tmp_path / "first.pt")
    return tmp_path


def test_a_job_stops_rather_than_restart_with_other_weights_and_resumes_once_they_are_back(weighted):
    write(weighted, {"crash": "cp second.pt latest.pt"})
    with pytest.raises(PipelineError, match=r"latest\.pt has changed since the job began"):
        run(weighted)
    assert not (weighted / "out.jsonl").exists()
    shutil.copy(weighted / "first.pt", weighted / "latest.pt")
    assert (run(weighted).resumed > 0, outputs(weighted)) == (True, [[1.0]] * 21)


def test_a_pipeline_restarts_with_weights_that_were_touched_and_not_with_others(weighted):
    with Pipeline.from_config(weighted / "job.yaml") as pipe:
        write(weighted, {"crash": "cp first.pt latest.pt"})
        assert (pipe.submit([1000.0]).result(200).tolist(), pipe.report().restarts) == ([1.0], 1)
        write(weighted, {"crash": "cp second.pt latest.pt"})
        with pytest.raises(PipelineError, match=r"latest\.pt has changed"):
            pipe.submit([1000.0]).result(200)


def test_processes_that_load_at_different_moments_must_read_the_same(tmp_path):
    make_job(tmp_path, [0], "ChangedBetweenLoads")
    write(tmp_path, {"table": 1})
    with pytest.raises(PipelineError, match="table has changed"):
        run(tmp_path)


def test_native_code_may_write_to_a_file_in_args(tmp_path):
    make_job(tmp_path, [], "KeepsDatabase")
    with sqlite3.connect(database := tmp_path / "loads.db") as connection:
        connection.execute("create table loads (n)")
    stage = Stage(f"{tmp_path}/models.py:KeepsDatabase", args={"database": str(database)}, device="cpu")
    with Pipeline([stage]) as pipe:
        assert pipe.submit([1.5]).result(200).tolist() == [1.5]


def test_job_folders_of_version_0_3_open_and_resume(tmp_path):
    """That version ran both jobs, and one was stopped after 8 of its 12 queries."""
    folder = shutil.copytree(HERE / "folders_0_3", tmp_path / "job")
    for name in ("finished", "stopped"):
        (folder / name).rename(folder / f"{name}.jsonl.job")
    assert run(folder, "output=finished.jsonl").resumed == 12
    assert run(folder, "output=stopped.jsonl").resumed == 8
    assert outputs(folder, "stopped.jsonl") == [[3 * x + 1] for x in range(1000, 1012)]
    write(folder, {"helper.py": "OFFSET = 2"})
    for name in ("finished", "stopped"):
        with pytest.raises(SetupError, match=r"helper\.py has changed"):
            run(folder, f"output={name}.jsonl")


def named(folder, files, **stage):
    write(folder, dict.fromkeys(files, "."))
    (found := ModelFiles(str(folder))).add_named(Config(folder=folder, stages=[stage]))
    return found


def test_a_named_folder_counts_whole_but_for_flags_logs_and_outputs(tmp_path):
    others = ["lm/train.log", "lm/.swap", "lm/__pycache__/a.pyc", "lm/out.jsonl", "lm/out.jsonl.job/journal"]
    files = named(tmp_path, ["lm/config.yaml", "lm/a/b/model.onnx", *others], model="hf:lm")
    assert (set(files.files), files.changes()) == ({"lm/config.yaml", "lm/a/b/model.onnx"}, {})
    write(tmp_path, {"lm/flag": "", "lm/a/adapter.bin": 1})
    assert list(files.changes().values()) == ["lm/a/adapter.bin is new"]


def test_of_a_folder_past_the_limit_only_the_weights_count(tmp_path):
    files = named(tmp_path, ["d/w.pt", *(f"d/{n}.wav" for n in range(1000))], model="m:M", args={"root": "d"})
    assert (set(files.files), files.listings) == ({"d/w.pt"}, {})


def test_a_module_is_found_without_running_it_and_text_that_names_no_file_is_passed_over(tmp_path):
    args = {"texts": ["", ".", "/", "~nobody-here", "a\0b", "x" * 999], "nested": {"table": "table.bin"}}
    files = named(tmp_path, ["nets/__init__.py", "nets/big.py", "table.bin", "a.txt"], model="nets.big:N", args=args)
    assert set(files.files) == {"nets/big.py", "table.bin"}


def test_a_file_for_native_code_counts_if_the_source_names_it(tmp_path):
    source = "table = pq.read_table('data/table.parquet')\nqueries = 'in.parquet'\nnotes = \"notes.md\""
    write(tmp_path, {"models.py": source, **dict.fromkeys(("data/table.parquet", "in.parquet", "notes.md"), 1)})
    files = ModelFiles(str(tmp_path))
    files.add_named(Config(stages=[{"model": "models.py:M"}], input=tmp_path / "in.parquet", folder=tmp_path))
    write(tmp_path, dict.fromkeys(("data/table.parquet", "in.parquet", "notes.md"), 22))
    assert list(files.changes().values()) == ["data/table.parquet has changed"]


def test_a_job_of_version_0_3_resumes_only_with_the_token_ids_that_it_sent(tmp_path):
    write(tmp_path, {"models.py": "class M:\n    def encode(self, text): ...", "in.txt": "a"})

    def job(**stage):
        stages = [{"model": "hf:some/model"}, {"model": "models.py:M", **stage}]
        config = Config(stages=stages, input=tmp_path / "in.txt", folder=tmp_path)
        return config, InputFiles(config)

    config, source = job()
    manifest = Manifest.of(config, format=1, input=InputVersion.of(source, hashed=True))
    assert manifest.changes(*job()) == ["M got token ids, and would now get text (give it via: steps to resume)"]
    assert manifest.model_copy(update={"finished": True}).changes(*job()) == []
    assert manifest.changes(*job(via="steps")) == []
