"""What a job decides when it is stopped, run again, or given changed files."""

import errno
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from job_project import ROWS, Doubler, Project

from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.ipc.layout import Layout
from stepline.job import Shard
from stepline.runtime.inputs import InputType
from stepline.signals import Signals
from stepline.workers.file_versions import RecordFile

EXPECTED = [{"id": row, "output": 2 * row} for row in range(ROWS)]


def is_odd(value):
    return value % 2


def test_a_stopped_job_runs_only_what_is_missing(project):
    project.stop_after(10)
    first = project.backend
    assert not project.output.exists()
    assert (project.report()["status"], project.report()["succeeded"]) == ("stopped", 10)
    (project.folder / "cache.bin").write_text("written by the model")
    summary = project.run("stages.0.slots=3", "stages.0.chunk=2", "stages.0.device=cpu", "placement=streams")
    assert sorted(first.ran + project.backend.ran) == project.backend.samples == list(range(ROWS))
    assert (project.records(), summary.resumed, project.report()["status"]) == (EXPECTED, 10, "finished")


def test_a_finished_job_has_nothing_to_do_even_in_another_folder(project, tmp_path):
    project.run(backend=Doubler(fails=is_odd))
    project.folder = shutil.copytree(project.folder, tmp_path / "moved")
    assert (project.run().failed, project.backend.samples) == (ROWS // 2, None)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("name", ["models.py", "weights.pt", "vocab.txt"])
def test_a_changed_file_is_named(project, name, finished):
    project.run() if finished else project.stop_after(5)
    with (project.folder / name).open("a") as file:
        file.write("\n")
    with pytest.raises(SetupError, match=f"{name} has changed.*--overwrite"):
        project.run()
    project.run(overwrite=True)
    assert (len(project.backend.ran), project.records()) == (ROWS, EXPECTED)


def test_a_change_that_keeps_the_size_and_time_is_noticed(project, monkeypatch):
    monkeypatch.setattr("stepline.workers.file_versions._SETTLED_NS", -(10**9))
    project.stop_after(5)
    weights = project.folder / "weights.pt"
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_text("x")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SetupError, match=r"weights\.pt has changed"):
        project.run()


@pytest.mark.parametrize("override", ["seed=1", "stages.0.args.size=4", "stages.0.dtype=float16", "fields.id=key"])
def test_a_changed_setting_is_named(project, override):
    project.stop_after(5)
    with pytest.raises(SetupError, match=override.replace("=", " was .* and is now .?")):
        project.run(override)


def test_an_hf_stage_may_lose_an_arg_that_version_0_3_ignored(project):
    stage = "stages.0={model: 'hf:lm', args: {%s}}"
    with pytest.raises(Interrupted):
        project.run(stage % "trust_remote_code: true, device_map: {'': 0}", backend=Doubler(5))
    assert project.run(stage % "").resumed == 5


def test_another_file_at_the_output_is_kept_until_its_replacement_is_whole(project):
    project.run()
    project.output.write_text("precious")
    with pytest.raises(SetupError, match="not a file that this job wrote"):
        project.run()
    project.stop_after(10, overwrite=True)
    project.stop_after(10, overwrite=True)
    assert project.output.read_text() == "precious"
    project.run()
    assert (len(project.backend.ran), project.records()) == (ROWS - 20, EXPECTED)


def test_overwrite_discards_nothing_until_the_models_have_loaded(project):
    class Broken(Doubler):
        def start(self, samples, count):
            raise SetupError("no such model")

    project.stop_after(10)
    with pytest.raises(SetupError):
        project.run(backend=Broken(), overwrite=True)
    assert project.run().resumed == 10


def test_a_file_that_appears_at_the_output_meanwhile_is_kept(project):
    with pytest.raises(PipelineError, match="another file was put"):
        project.run(backend=Doubler(on_poll=lambda: project.output.write_text("precious")))
    assert project.output.read_text() == "precious"
    project.output.unlink()
    assert (project.run().resumed, project.records()) == (ROWS, EXPECTED)


def test_an_input_that_changes_meanwhile_fails_the_job(project):
    with pytest.raises(PipelineError, match="changed while the job ran"):
        project.run(backend=Doubler(on_poll=lambda: project.write_input(ROWS + 1)))
    assert not project.output.exists()
    assert (project.run().resumed, project.backend.ran) == (ROWS, [ROWS])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_written_over(project, link):
    link(project.folder / "in.jsonl", project.output)
    with pytest.raises(SetupError, match="would destroy the input"):
        project.run(overwrite=True)


@pytest.mark.parametrize(
    "output", ["in.jsonl/out.jsonl", "loop/out.jsonl", "/proc/out.jsonl", "a" * 249 + ".jsonl", "a" * 300 + ".jsonl"]
)
def test_an_output_that_cannot_be_made_is_a_bad_command(project, output):
    (project.folder / "loop").symlink_to("loop")
    with pytest.raises(SetupError, match="choose another output"):
        project.run(f"output={output}")


def fail_with(monkeypatch, code, *functions):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    for module, name in functions:
        monkeypatch.setattr(module, name, fail)


@pytest.mark.parametrize("flock_error", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_running_job_locks_its_folder(project, monkeypatch, flock_error):
    def second_job():
        with pytest.raises(SetupError, match="is locked"):
            project.run(overwrite=True)

    if flock_error:
        fail_with(monkeypatch, flock_error, (fcntl, "flock"))
    project.stop_after(5)
    project.run(backend=Doubler(on_poll=second_job))
    assert project.records() == EXPECTED


def test_without_flock_only_a_lock_whose_process_is_known_to_be_dead_is_taken_over(project, monkeypatch):
    fail_with(monkeypatch, errno.ENOSYS, (fcntl, "flock"))
    claims = set()
    project.run(backend=Doubler(on_poll=lambda: claims.update(project.folder.glob("*.job/lock.*"))))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other_job:
        (claim := claims.pop().with_suffix(f".{other_job.pid}")).touch()
        with pytest.raises(SetupError, match="is locked"):
            project.run()
    elsewhere = claim.rename(claim.with_name(f"lock.node7.boot.{other_job.pid}"))
    with pytest.raises(SetupError, match=f"is locked.*delete {elsewhere}"):
        project.run()
    elsewhere.rename(claim)
    assert (project.run().succeeded, list(project.folder.glob("*.job/lock.*"))) == (ROWS, [])


def test_a_file_system_that_cannot_sync_still_takes_a_job(project, monkeypatch):
    fail_with(monkeypatch, errno.EINVAL, (os, "fsync"), (os, "fdatasync"))
    project.stop_after(5)
    assert (project.run().resumed, project.records()) == (5, EXPECTED)


def test_a_journal_of_another_format_is_not_guessed_at(project):
    project.stop_after(5)
    manifest = project.folder / "out.jsonl.job/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 3}))
    with pytest.raises(SetupError, match="another format"):
        project.run()
    assert project.run(overwrite=True).resumed == 0


def test_retry_failed_runs_only_failures_and_may_be_stopped(project):
    project.run(backend=Doubler(fails=is_odd))
    before = project.records()
    assert before[:2] == [EXPECTED[0], {"id": 1, "error": "model: too odd"}]
    assert project.report()["first_errors"][0] == before[1]
    project.stop_after(5, retry_failed=True)
    assert project.records() == before
    assert (project.run().failed, project.backend.ran) == (10, [])
    assert (project.run(retry_failed=True).failed, len(project.backend.ran)) == (0, 10)
    assert project.records() == EXPECTED


def test_the_report_spells_ids_as_the_input_does(tmp_path):
    project, ids = Project(tmp_path / "\udcff"), ["1e3", "1.10", str(10**30), '"\\ud800"']
    (project.folder / "in.jsonl").write_text("".join(f'{{"id": {each}, "input": 1}}\n' for each in ids))
    project.run(backend=Doubler(fails=is_odd))
    assert re.findall('"id": ?([^,]+)', (project.folder / "out.jsonl.job/report.json").read_text()) == ids
    assert project.report()["output"] == str(project.output)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_crash_between_any_two_steps_on_disk_is_harmless(tmp_path, disk, overwrite):
    for instant in range(100):
        project, disk.syncs_left = Project(tmp_path / str(instant)), -1
        if overwrite:
            project.run("seed=1", backend=Doubler(fails=is_odd))
        disk.syncs_left = instant
        try:
            project.run(overwrite=overwrite)
            break
        except disk.Crash:
            project.run(overwrite=overwrite)
        assert project.records() == EXPECTED
        assert {path.name for path in project.folder.glob("*.job/*")} == {
            "lock",
            "manifest.json",
            "report.json",
            "rows",
        }
    assert 5 < instant < 99


def test_a_job_in_which_everything_fails_stops_early_and_needs_no_overwrite_once_mended(project):
    project.write_input(1000)
    with pytest.raises(PipelineError, match=r"(?s)the first 100 queries all failed.*model: too odd"):
        project.run(backend=Doubler(fails=lambda value: True))
    assert len(project.backend.ran) < 200
    assert project.run("stages.0.args.size=4").failed == 0


def test_a_file_that_only_begins_badly_gets_through(project):
    project.write_input(1000)
    with pytest.raises(PipelineError):
        project.run(backend=Doubler(fails=lambda value: value < 400))
    assert project.run(backend=Doubler(fails=lambda value: value < 400)).succeeded == 600


def test_failures_that_merely_finish_first_do_not_stop_a_job(project):
    project.write_input(1000)
    assert project.run(backend=Doubler(fails=is_odd, window=1000)).succeeded == 500


def test_shards_resume_alone_and_add_up_to_the_whole_job(project):
    project.stop_after(3, shard=Shard(1, 4))
    for index in range(4):
        assert project.run(shard=Shard(index, 4)).resumed == (3 if index == 1 else 0)
        assert project.records(f"out.{index}-of-4.jsonl") == EXPECTED[index::4]
        assert project.backend.samples == list(range(ROWS))


def test_a_shard_without_rows_writes_an_empty_file(project):
    assert project.run(shard=Shard(40, 50)).queries == 0
    assert (project.records("out.40-of-50.jsonl"), project.backend.samples) == ([], None)


def test_a_folder_of_version_0_1_resumes(project):
    """It stopped after 12 queries, of which the multiples of 5 had failed. Outputs are `[2 * row, 0.5]` in float32."""
    shutil.copytree(Path(__file__).with_name("folder_0_1"), project.folder / "out.jsonl.job")
    assert project.run().resumed == 12
    saved = set(range(ROWS)) - set(project.backend.ran)
    old = [{"output": [2 * row, 0.5]} if row % 5 else {"error": "model: too odd"} for row in range(ROWS)]
    assert project.records() == [{"id": row, **old[row]} if row in saved else EXPECTED[row] for row in range(ROWS)]


def test_rows_that_version_0_3_numbered_differently_run_again_once(project):
    (project.folder / "in.csv").write_text("input,note\n" + "a,\n" * 5 + ",\n" + "b,\n" * 20)
    with pytest.raises(Interrupted):
        project.run("input=in.csv", backend=Doubler(15, window=1))
    path = project.folder / "out.jsonl.job/manifest.json"
    saved = json.loads(path.read_text())
    fingerprint = {"settings": saved["settings"], "files": {"the input": saved["input"]["files"][0]}}
    path.write_text(json.dumps({"format": 1, "fingerprint": fingerprint}))
    with pytest.raises(Interrupted):
        project.run("input=in.csv", backend=Doubler(3, window=1))
    assert project.report()["resumed"] == 5
    assert project.run("input=in.csv").resumed == 8


class ClipReader(Doubler):
    """Row N's output is an array of the number in the file `clips/N`."""

    def __init__(self, project, **options):
        super().__init__(**options)
        self.folder = project.folder

    def poll(self, timeout):
        results = []
        for query in super().poll(timeout):
            query.files = (RecordFile.of(str(self.folder), f"clips/{query.input}"),)
            query.output = np.float32([(self.folder / f"clips/{query.input}").read_text()])
            results.append(query)
        return results


@pytest.fixture
def clips(project):
    (folder := project.folder / "clips").mkdir()
    for row in range(ROWS):
        (folder / str(row)).write_text("0.1")
    return folder


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("finished", [False, True])
def test_only_records_whose_files_changed_run_again(project, clips, output, finished):
    with suppress(Interrupted):
        project.run(f"output={output}", backend=ClipReader(project, stop_after=None if finished else 20))
    changed, touched, gone, *_ = done = project.backend.ran
    (clips / str(changed)).write_text("0.5")
    (clips / str(touched)).write_text("0.1")
    (clips / str(gone)).unlink()
    project.run(f"output={output}", backend=ClipReader(project))
    assert set(project.backend.ran) == set(range(ROWS)) - set(done) | {changed}
    values = [[0.5 if row == changed else 0.1] for row in range(ROWS)]
    if output == "out.jsonl":
        assert project.records() == [{"id": row, "output": value} for row, value in enumerate(values)]
        assert not (project.folder / "out.jsonl.job/journal").exists()
    else:
        assert pq.read_table(project.folder / output)["output"].to_pylist() == np.float32(values).tolist()
    project.run(f"output={output}")
    assert project.backend.samples is None


def test_results_that_are_read_back_from_the_output_keep_their_ids(project, clips):
    (project.folder / "in.jsonl").write_text('{"id": 1.10, "input": 0}\n{"id": "\\ud800", "input": 1}\n{"input": 2}')
    project.run(backend=ClipReader(project))
    before = project.output.read_bytes()
    (clips / "2").write_text("0.10")
    assert (project.run(backend=ClipReader(project)).resumed, project.output.read_bytes()) == (2, before)
    assert before.startswith(b'{"id":1.10,')


def test_a_record_whose_file_changes_during_the_run_runs_again_before_the_output_appears(project, clips):
    def change():
        if len(backend.ran) == 10:
            (clips / str(backend.ran[0])).write_text("0.5")

    project.run(backend=(backend := ClipReader(project, on_poll=change)))
    assert (backend.ran[ROWS:], project.records()[backend.ran[0]]["output"]) == (backend.ran[:1], [0.5])


def test_a_file_that_keeps_changing_stops_the_job(project, clips):
    class Restless(ClipReader):
        def report(self):
            (clips / "3").write_text(str(len(self.ran)))
            return super().report()

    with pytest.raises(PipelineError, match="1 records name keep changing"):
        project.run(backend=Restless(project))
    assert not project.output.exists()


@pytest.fixture
def large(project, monkeypatch):
    """A job that is read and written by processes of their own."""
    monkeypatch.setattr("stepline.job.io_processes._LARGE", 1)
    yield project
    assert not io_processes()


def io_processes():
    return [child for child in psutil.Process().children() if "stepline.job.io_processes" in " ".join(child.cmdline())]


def test_a_large_job_is_written_meanwhile_after_a_torn_tail_and_with_failures_retried(large, monkeypatch):
    monkeypatch.setattr("stepline.job.io_processes._write_output", pytest.fail)
    large.stop_after(8, fails=is_odd, shard=Shard(1, 3))
    saved = sum(not is_odd(value) for value in large.backend.ran)
    assert not list(large.folder.glob("*.job/*.part"))
    large.run("output=out.parquet", shard=Shard(1, 3))
    with (large.folder / "out.1-of-3.jsonl.job/journal").open("ab") as file:
        file.write(b"torn" * 9)
    assert large.run(shard=Shard(1, 3), retry_failed=True).resumed == saved
    assert large.records("out.1-of-3.jsonl") == EXPECTED[1::3]
    assert pq.read_table(large.folder / "out.1-of-3.parquet", columns=["id", "output"]).to_pylist() == EXPECTED[1::3]
    assert large.run(shard=Shard(1, 3)).resumed == 10, "the output is known by its digest"


@pytest.mark.parametrize("encodes", [False, True])
def test_a_large_job_gets_arrays_unless_it_encodes_and_bad_records_fail_alone(large, encodes):
    deep = "[" * 1000 + "]" * 1000
    lines = ['{"input": [1, 2]}', "oops", '{"input": [[1], []]}', f'{{"id": "deep", "input": {deep}}}']
    (large.folder / "in.jsonl").write_text("\n".join(lines))
    backend = Doubler(fails=lambda value: isinstance(value, list) and len(value) == 1)
    backend.input_type = None if encodes else InputType(Layout.parse("int64"))
    large.run(backend=backend)
    first, bad, ragged, nested = large.records()
    assert first["output"] == ([1, 2, 1, 2] if encodes else [2, 4])
    assert bad["error"].startswith("input: line 2: not valid JSON")
    assert (ragged["output"], nested["id"], "error" in nested) == ([[1], [], [1], []], "deep", True)
    assert any(isinstance(value, np.ndarray) for value in backend.ran) != encodes


@pytest.mark.parametrize("reader", [False, True])
def test_the_death_of_the_reader_or_writer_loses_nothing(large, reader):
    class Killer(Doubler):
        def start(self, samples, count):
            sorted(io_processes(), key=lambda child: child.pid)[not reader].kill()

    if reader:
        with pytest.raises(PipelineError, match="reads the input died; the same command resumes"):
            large.run(backend=Killer())
    large.run(backend=Doubler() if reader else Killer())
    assert large.records() == EXPECTED


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_stops_the_command_and_is_ignored_by_its_reader_and_writer(large, monkeypatch, name):
    class Signaller(Doubler):
        def start(self, samples, count):
            for child in io_processes():
                child.send_signal(number)

    number = signal.Signals[name]
    monkeypatch.setattr("stepline.job.io_processes._write_output", pytest.fail)
    large.run(backend=Signaller())
    assert large.records() == EXPECTED
    with pytest.raises(Interrupted), Signals() as signals:
        try:
            signal.raise_signal(number)
        finally:
            received, signals.received = signals.received, None  # So that the handlers are put back.
    assert received == number


def test_a_large_input_that_is_cut_short_fails_the_job(large):
    class Cutter(Doubler):
        def start(self, samples, count):
            large.write_input(5)

    with pytest.raises(PipelineError, match="changed while the job ran"):
        large.run(backend=Cutter())


@pytest.mark.parametrize(("fast", "in_turn"), [(1, True), (1 << 40, False)])
def test_queries_keep_their_order_once_results_come_fast(project, monkeypatch, fast, in_turn):
    monkeypatch.setattr("stepline.job.journal._FAST_BYTES_PER_SECOND", fast)
    seen = []
    project.run(backend=(backend := Doubler(on_poll=lambda: seen.append(backend.keeps_order))))
    assert (seen[0], any(seen)) == (False, in_turn)
