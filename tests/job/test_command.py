"""`stepline run` from outside, with real workers."""

import json
import os
import pty
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts" / "stress"
_harness = runpy.run_path(str(SCRIPTS / "job_harness.py"))
Harness, expected_output, wait_until = (_harness[name] for name in ("Harness", "expected_output", "wait_until"))


@pytest.fixture
def harness(tmp_path_factory):
    harness = Harness(tmp_path_factory.mktemp("job"), {"slots": 4, "chunk": 2}, {"slots": 3, "chunk": 3})
    yield harness
    left = harness.leftovers()
    harness.kill_all()
    assert not left


def test_bad_queries_fail_alone_and_the_same_command_exits_as_before(harness):
    (harness.folder / "in.csv").write_text("Export\nID;Input\n007;1 2 3\nNA;1.5\nx;2000\ny;\nz;[4, 5]\n1;2;3\n")
    output = harness.folder / "out.parquet"
    options = ["-i", str(harness.folder / "in.csv"), "-o", str(output), "--set", "stages.0.args.raises_on=2000"]
    status, log = harness.run(*options)
    assert status == 3, log
    assert all(word in log for word in ("cpu", "steps/s", "3 of 6 queries succeeded"))
    assert not any(word in log for word in ("MPS", "graphs", "fused"))
    table = pq.read_table(output).to_pydict()
    assert table["id"] == ["007", "NA", "x", "y", "z", "1"]
    assert table["output"] == [expected_output([1, 2, 3]), None, None, [], expected_output([4, 5]), None]
    assert [error.split(":")[0] for error in table["error"] if error] == ["first", "first", "input"]
    assert "cannot take 2000" in table["error"][2]

    status, log = harness.run(*options)
    assert (status, "Nothing to do" in log) == (3, True)


def test_slurms_warning_saves_the_work_and_the_job_resumes_with_other_slots(harness):
    inputs = [[row] * (row % 9) for row in range(400)]
    harness.write_input(json.dumps({"input": tokens}) for tokens in inputs)
    slow = "--set=stages.1.args.step_seconds=0.003"
    job = harness.start(slow)
    assert wait_until(harness.journal_bytes, 120)
    os.killpg(job.pid, signal.SIGUSR1)
    status, log = harness.finish(job)
    assert (status, harness.output.exists(), harness.report()["status"]) == (138, False, "stopped"), log
    assert "Traceback" not in log
    saved = harness.report()["succeeded"]

    status, log = harness.run(slow, "--set=stages.0.slots=64", "--set=stages.1.slots=64", "--set=placement=streams")
    assert status == 0, log
    assert harness.report()["resumed"] == saved > 0
    assert list(harness.records()) == [{"id": row, "output": expected_output(each)} for row, each in enumerate(inputs)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set=stages.0.slot=1"], "did you mean slots?"),
        (["-i", "[red]\x1b.jsonl"], r"[red]\x1b.jsonl does not exist"),
        (["--set=output=out.xlsx"], "must end in .jsonl, .jsonl.gz, .csv or .parquet"),
        (["-o", "-", "--retry-failed"], "remove --retry-failed"),
        (["-o", "a.jsonl", "-o", "b.jsonl"], "was given 2: a.jsonl, b.jsonl"),
        (["--shard=2/2"], "I from 0 to N-1"),
        (["--set=stages.1.model=absent.py:Model"], "absent.py"),
    ],
)
def test_a_bad_command_exits_2_with_the_cause(harness, options, message):
    harness.write_input(['{"input": [1]}'])
    status, log = harness.run(*options)
    assert (status, message in log) == (2, True), log


def test_a_shard_on_a_terminal_shows_a_bar_and_imports_no_torch(harness):
    harness.write_input(json.dumps({"input": [row] * 20}) for row in range(80))
    (harness.folder / "csv.py").write_text("raise SystemExit('shadowed')")
    ours, theirs = pty.openpty()
    options = ["--shard=1/2", "--set=placement=streams", "--set=stages.0.args.step_seconds=0.004"]
    program = (
        "import atexit, runpy, sys; atexit.register(lambda: print({'torch', 'pyarrow'} & set(sys.modules))); "
        "sys.path[0] = sys.argv.pop(1); runpy.run_module('stepline', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, harness.folder, "run", "job.yaml", *options],
        cwd=harness.folder,
        env={**os.environ, "TERM": "xterm"},
        stdout=subprocess.PIPE,
        stderr=theirs,
        text=True,
    )
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        screen = terminal.read(1 << 16).decode(errors="replace")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "set()"), screen
    assert "800 steps in" in done.stdout
    assert "/40 queries" in screen
    records = map(json.loads, (harness.folder / "out.1-of-2.jsonl").read_text().splitlines())
    assert list(records) == [{"id": row, "output": expected_output([row] * 20)} for row in range(1, 80, 2)]


def test_a_chaos_run_loses_nothing():
    done = subprocess.run(
        [sys.executable, SCRIPTS / "chaos.py", "--runs=1", "--seed=3"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
