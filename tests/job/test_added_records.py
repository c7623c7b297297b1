"""`--limit`, and inputs that have changed between runs: only what is new runs, and no result goes to another record."""

import errno
import gzip
import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job_project import ROWS, Doubler, Project

from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.formats import json_records
from stepline.job import Shard
from stepline.runtime import Report, StageReport
from stepline.runtime.save import Saver

OUTPUTS = ["out.jsonl", "out.jsonl.gz", "out.csv", "out.parquet"]


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))


def named(*values):
    return [{"id": f"r{value}", "input": value} for value in values]


def content(path):
    if path.suffix == ".parquet":
        return (table := pq.read_table(path)).schema, repr(table.to_pylist())
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def test_a_limit_runs_the_first_queries_and_a_later_run_only_the_rest(project):
    assert (project.run(limit=5).queries, sorted(project.backend.ran)) == (5, list(range(5)))
    assert (project.run(limit=5).resumed, project.backend.samples) == (5, None)
    assert (project.run().resumed, sorted(project.backend.ran)) == (5, list(range(5, ROWS)))
    assert (project.run(limit=3).queries, len(project.records()), project.backend.ran) == (3, 3, [])
    project.write_input(ROWS + 1)
    assert (project.run(limit=4).queries, project.backend.ran) == (4, [])
    assert (project.run().queries, project.backend.ran) == (ROWS + 1, [ROWS])
    assert project.records() == [{"id": row, "output": 2 * row} for row in range(ROWS + 1)]
    assert not (project.folder / "out.jsonl.job/journal").exists()


def test_shards_share_a_limit_and_take_appended_rows(project):
    assert (project.run(shard=Shard(1, 3), limit=8).queries, sorted(project.backend.ran)) == (3, [1, 4, 7])
    project.write_input(ROWS + 3)
    project.run(shard=Shard(1, 3))
    assert sorted(project.backend.ran) == list(range(10, ROWS + 3, 3))


class Shaper(Doubler):
    """Gives `shape(input)` as the output and as the value of the stage `first`. Multiples of 3 are truncated."""

    def __init__(self, shape):
        super().__init__(fails=lambda value: value == 13)
        self.shape = shape

    def poll(self, timeout):
        for query in (finished := super().poll(timeout)):
            if query.error is None:
                query.output, query.truncated = self.shape(query.input), query.input % 3 == 0
                query.values = {"first": self.shape(query.input + 1)}
        return finished


SHAPES = {
    "steps": lambda n: np.full((n % 3, 2), n / 4, ml_dtypes.bfloat16),
    "last": lambda n: np.array(n, np.int32) if n else np.zeros(0, np.int32),
    "arrays": lambda n: {"z": np.full(n, 1j, np.complex64), "ok": np.array(n % 2 == 0)},
    "ragged": lambda n: {"text": "a", "image": np.ones((2, n + 1), np.float32)},
    "text": lambda n: ["=1+1", "-1", 'a,"b"\r\nc', "", "é\u2028"][n % 5],
    "mixed": lambda n: ["7", 7, None, {"a": [1.5]}, float("nan")][n % 5],
    "structs": lambda n: {"label": str(n), **({"score": 0.5} if n > 3 else {})},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("output", OUTPUTS)
def test_a_finished_job_with_rows_added_writes_what_a_fresh_one_does(project, output, shape):
    options = ["stages=[{model: 'models.py:Model', name: first}, {model: 'models.py:Model'}]", "columns=[first, query]"]
    write(project.folder / "in.jsonl", named(0, 1, 2, 3, 4))
    project.run(*options, f"output={output}", backend=Shaper(SHAPES[shape]))
    assert not (project.folder / f"{output}.job/journal").exists()
    write(project.folder / "in.jsonl", named(5, 0, 1, 13, 2, 3, 4, 6))
    summary = project.run(*options, f"output={output}", backend=Shaper(SHAPES[shape]))
    assert (sorted(project.backend.ran), summary.truncated, summary.failed) == ([5, 6, 13], 3, 1)
    project.run(*options, f"output=fresh-{output}", backend=Shaper(SHAPES[shape]))
    assert content(project.folder / output) == content(project.folder / f"fresh-{output}")


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_file_added_before_others_changes_no_default_id(project, ending):
    write(project.folder / f"data/b.{ending}", [{"input": 1}, {"input": 2}])
    project.run("input=data")
    write(project.folder / f"data/a.{ending}", [{"input": 1}])
    assert (project.run("input=data").resumed, project.backend.ran) == (2, [1])
    assert [record["id"] for record in project.records()] == [f"a.{ending}#0", f"b.{ending}#0", f"b.{ending}#1"]


@pytest.mark.parametrize(("draws", "ran"), [(False, [2]), (True, [2, 3])])
def test_a_record_that_gets_another_default_id_runs_again_only_if_it_takes_draws(project, monkeypatch, draws, ran):
    stage = StageReport("model", ["cpu"], "", "", "", 1, 1, False, [], 0, draws=draws)
    monkeypatch.setattr(Doubler, "report", lambda self: Report([stage], "processes", "off", 0.0))
    write(project.folder / "in.jsonl", [{"input": 1}, {"input": 3}])
    project.run()
    write(project.folder / "in.jsonl", [{"input": 1}, {"input": 2}, {"input": 3}])
    project.run()
    assert sorted(project.backend.ran) == ran
    assert project.records() == [{"id": row, "output": 2 * row + 2} for row in range(3)]


class Saving(Doubler):
    """Saves as a runtime does, with a writer that knows only the names that it has used itself."""

    def __init__(self, project):
        super().__init__()
        self.saver = Saver("saved/{id}.npy", project.folder)

    def poll(self, timeout):
        for query in (finished := super().poll(timeout)):
            query.output = self.saver.write([query.input], query.id, query.shares_id)
        return finished


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_record_whose_saved_file_is_gone_runs_again(project, output):
    def run(**options):
        project.run("stages.0.save=saved/{id}.npy", f"output={output}", backend=Saving(project), **options)
        return sorted(project.backend.ran)

    run(limit=5)
    (project.folder / "saved/3.npy").unlink()
    assert (run(limit=5), run(limit=5)) == ([3], [])
    (project.folder / "saved/1.npy").unlink()
    assert run(limit=7) == [1, 5, 6]
    assert [np.load(project.folder / f"saved/{row}.npy").item() for row in range(7)] == list(range(7))


@pytest.mark.parametrize("shards", [[None], [Shard(0, 2), Shard(1, 2)]])
def test_no_saved_file_is_overwritten_by_another_run_or_shard(project, shards):
    records = [{"id": name, "input": place} for place, name in enumerate(["a", 1, "b", "A", "a", "1"])]
    for count in (3, 6):
        write(project.folder / "in.jsonl", records[:count])
        save = "stages.0.save=saved/{id}.npy"
        outputs = [project.run(save, backend=Saving(project), shard=shard).output for shard in shards]
    paths = [record["output"] for output in outputs for record in project.records(output)]
    assert sorted(np.load(project.folder / path).item() for path in paths) == list(range(6))
    assert (len({path.lower() for path in paths}), "saved/b.npy" in paths) == (6, True)


@pytest.mark.parametrize("now", [named(1, 3), [*named(1, 3), {"id": "r2", "input": 20}]])
def test_the_result_of_a_changed_or_removed_record_is_dropped_only_when_asked(project, now):
    write(project.folder / "in.jsonl", named(1, 2, 3))
    project.run()
    before = project.output.read_bytes()
    write(project.folder / "in.jsonl", now)
    with pytest.raises(SetupError, match=r"input has changed: 1 record.*'r2'.*--prune.*--overwrite"):
        project.run()
    assert project.output.read_bytes() == before
    assert project.run(prune=True).resumed == 2
    assert project.records() == [{"id": each["id"], "output": 2 * each["input"]} for each in now]


def test_a_mended_record_runs_unasked_and_other_columns_may_change(project):
    (project.folder / "in.jsonl").write_text('{"input": 1, "note": "old"}\n{"input": oops}\n')
    project.run()
    write(project.folder / "in.jsonl", [{"input": 1, "note": "new"}, {"input": 2}])
    assert (project.run().failed, project.backend.ran) == (0, [2])
    assert (project.run("columns=note").resumed, project.records()[0]["note"]) == (2, "new")


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_limits_and_stops_never_mix_results_up(project, seed):
    rng, values, done = random.Random(seed), [], set()
    for step in range(8):
        for new in range(5 * step, 5 * step + rng.randint(1, 5)):
            values.insert(rng.randint(0, len(values)), new)
        if step and rng.random() < 0.3:
            values.pop(rng.randrange(len(values)))
        write(project.folder / "in.jsonl", named(*values))
        limit = rng.choice([None, rng.randint(1, 9)])
        with suppress(Interrupted):
            project.run(backend=Doubler(rng.choice([None, 2])), limit=limit, prune=True)
            assert project.records() == [{"id": f"r{value}", "output": 2 * value} for value in values[:limit]]
        assert not done & set(project.backend.ran)
        done |= set(project.backend.ran)


def test_a_crash_between_any_two_steps_of_taking_added_rows_loses_nothing(tmp_path, monkeypatch, disk):
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    for instant in range(100):
        project, disk.syncs_left = Project(tmp_path / str(instant)), -1
        write(project.folder / "in.jsonl", named(2, 4))
        project.run()
        write(project.folder / "in.jsonl", named(1, 2, 3, 4))
        disk.syncs_left = instant
        with suppress(disk.Crash):
            project.run()
            break
        project.run()
        assert not {2, 4} & set(project.backend.ran)
        assert project.records() == [{"id": f"r{value}", "output": 2 * value} for value in (1, 2, 3, 4)]
    assert 10 < instant < 99


@pytest.mark.parametrize(("name", "saved"), [("finished", 12), ("stopped", 8)])
def test_a_job_of_version_0_3_takes_appended_rows_and_refuses_changed_ones(project, tmp_path, name, saved):
    project.folder = shutil.copytree(Path(__file__).with_name("folders_0_3"), tmp_path / "old")
    (project.folder / name).rename(project.folder / f"{name}.jsonl.job")
    lines = (project.folder / "in.jsonl").read_text()
    (project.folder / "in.jsonl").write_text(lines.replace("1003", "7"))
    with pytest.raises(SetupError, match="the input has changed"):
        project.run(f"output={name}.jsonl")
    (project.folder / "in.jsonl").write_text(lines + '{"input": [7]}\n')
    assert (project.run(f"output={name}.jsonl").resumed, len(project.backend.ran)) == (saved, 13 - saved)
    records = project.records(f"{name}.jsonl")
    assert (records[0]["output"], records[12]) == ([3001], {"id": 12, "output": [7, 7]})


@pytest.mark.parametrize("fails_from", range(1, 7))
def test_a_file_that_cannot_be_read_for_a_while_shifts_no_result(project, monkeypatch, fails_from):
    """The file system fails from one of the passes over the input on, and then recovers."""
    for name, values in {"a": (1, 2, 3), "b": (4, 5)}.items():
        write(project.folder / f"data/{name}.jsonl", named(*values))
    read, opened = json_records.read_jsonl, []

    def flaky(path, columns):
        opened.extend([path] * (path.stem == "a"))
        if path.stem == "a" and len(opened) >= fails_from:
            raise OSError(errno.EIO, "Input/output error")
        return read(path, columns)

    with monkeypatch.context() as patch, suppress(PipelineError):
        patch.setattr(json_records, "read_jsonl", flaky)
        project.run("input=data", "columns=query")
        assert all(each["output"] == 2 * each["query"] for each in project.records() if "output" in each)
    project.run("input=data", "columns=query", retry_failed=True)
    assert project.records() == [{"id": f"r{value}", "output": 2 * value, "query": value} for value in range(1, 6)]


def test_a_finished_parquet_output_of_version_0_3_opens_and_is_never_cut_by_a_limit(project):
    project.run("output=out.parquet")
    saved = json.loads((path := project.folder / "out.parquet.job/manifest.json").read_text())
    fingerprint = {"settings": saved["settings"], "files": {"the input": saved["input"]["files"][0]}}
    kept = {key: saved[key] for key in ("outputs", "finished", "succeeded", "failed")}
    path.write_text(json.dumps({"format": 1, "fingerprint": fingerprint, **kept}))
    assert project.run("output=out.parquet").resumed == ROWS
    with pytest.raises(SetupError, match="cannot be read back exactly"):
        project.run("output=out.parquet", limit=5)
