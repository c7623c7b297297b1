"""Jobs that read or write a pipe."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from job_project import ROWS, Doubler

from stepline.config import load_config
from stepline.console import Console
from stepline.errors import Interrupted, SetupError
from stepline.formats import parquet_output, read_queries
from stepline.job import PipedJob, Shard
from stepline.signals import Signals


def fed(project, lines):
    """The config of a job whose input is a new named pipe with these lines."""
    (pipe := project.folder / "pipe").unlink(missing_ok=True)
    os.mkfifo(pipe)

    def feed():
        with suppress(BrokenPipeError), pipe.open("w") as file:
            file.writelines(f"{line}\n" for line in lines)

    threading.Thread(target=feed, daemon=True).start()
    return "input=pipe"


def run(project, *overrides, backend=None, shard=None, limit=None, **options):
    project.backend = backend or Doubler()
    job = PipedJob(load_config(project.folder / "job.yaml", overrides), Console(), Signals(), shard, limit)
    return job.run(lambda files: project.backend, **options)


def rows(count):
    return (json.dumps({"input": row, "note": row if row < 9 else "late"}) for row in range(count))


def test_a_named_pipe_gives_the_records_that_a_file_would(project, monkeypatch):
    monkeypatch.setattr(parquet_output, "_GROUP_ROWS", 4)
    lines = [*rows(12), "oops"]
    (project.folder / "in.jsonl").write_text("\n".join(lines))
    project.run("columns=note", "output=file.parquet")
    summary = run(project, fed(project, lines), "columns=note", "output=pipe.parquet")
    assert (summary.queries, summary.failed, summary.first_errors[0].id) == (13, 1, 12)
    assert pq.read_table(project.folder / "pipe.parquet") == pq.read_table(project.folder / "file.parquet")


def test_an_endless_pipe_is_read_a_bounded_way_ahead_and_a_limit_ends_it(project):
    read, lags = [], []

    def lines():
        for line in rows(10**9):
            read.append(None)
            yield line + " " * 1000

    backend = Doubler(on_poll=lambda: lags.append(len(read) - 2 * len(backend.ran)))
    run(project, fed(project, lines()), backend=backend, shard=Shard(1, 2), limit=3000)
    assert project.records("out.1-of-2.jsonl") == [{"id": row, "output": 2 * row} for row in range(1, 3000, 2)]
    assert max(lags) < 1000


def test_a_pipe_never_resumes_and_a_stop_keeps_the_results_so_far(project):
    with pytest.raises(Interrupted):
        run(project, fed(project, rows(9)), backend=Doubler(4, window=1))
    assert len(project.records("out.jsonl.job/first-4.jsonl")) == 4
    assert not project.output.exists()
    assert run(project, fed(project, rows(9))).resumed == 0
    with pytest.raises(SetupError, match="does not resume"):
        run(project, "input=pipe")
    assert run(project, fed(project, []), overwrite=True).queries == len(project.records()) == 0


@pytest.mark.parametrize(
    ("lines", "message"), [(["oops"], "no record of .* can be read"), (['{"input": 1}'], "note is neither")]
)
def test_a_bad_pipe_is_refused_at_start(project, lines, message):
    with pytest.raises(SetupError, match=message):
        run(project, fed(project, lines), "columns=note")


def test_a_file_can_go_to_a_named_pipe(project):
    os.mkfifo(project.output)
    with subprocess.Popen(["timeout", "60", "cat", project.output], stdout=subprocess.PIPE) as reader:
        run(project)
        assert list(map(json.loads, reader.stdout)) == [{"id": row, "output": 2 * row} for row in range(ROWS)]
    assert not (project.folder / "out.jsonl.job").exists()


def test_the_tools_can_read_their_sample_of_a_pipe_again(project):
    config = load_config(project.folder / "job.yaml", [fed(project, rows(9))])
    assert [[query.input for query in read_queries(config, count)] for count in (2, 3)] == [[0, 1], [0, 1, 2]]


def test_stdout_has_each_result_before_the_next_query_comes_and_nothing_else(tmp_path):
    (tmp_path / "loud.py").write_text(
        "class Loud:\n    def __init__(self):\n        print('loading', flush=True)\n"
        "    def __call__(self, x):\n        return x + 1\n"
    )
    (tmp_path / "job.yaml").write_text("stages: [{model: 'loud.py:Loud', per: step, device: cpu, slots: 2, chunk: 2}]")
    command = [sys.executable, "-m", "stepline", "run", "job.yaml", "-i", "-", "-o", "-"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as job:
        for row in range(3):
            print(json.dumps({"input": [row]}), file=job.stdin, flush=True)
            assert json.loads(job.stdout.readline() or job.stderr.read()) == {"id": row, "output": [row + 1]}
        rest, log = job.communicate()
    assert (job.returncode, rest, "loading" in log, "3 of 3 queries" in log) == (0, "", True, True), log
