"""`stepline run --ray` from outside, on real clusters that stay on loopback."""

import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from stepline.cluster import local

HERE = Path(__file__).parent
_harness = runpy.run_path(str(HERE.parents[1] / "scripts" / "stress" / "job_harness.py"))
Harness, wait_until = _harness["Harness"], _harness["wait_until"]
TRACED = {"model": f"{HERE}/cluster_models.py:Traced", "slots": 2}


def make_job(folder):
    harness = Harness(folder, TRACED, {}, seed=5)
    lines = [json.dumps({"id": row % 7, "input": [row] * (1 + row % 3)}) for row in range(100, 800)]
    harness.write_input([*lines, "{", '{"input": [2000]}', '{"input": [0.5]}', '{"input": []}'])
    return harness


@pytest.fixture(scope="module")
def local_output(tmp_path_factory):
    harness = make_job(tmp_path_factory.mktemp("local"))
    assert harness.run()[0] == 3
    return harness.output.read_text()


@pytest.fixture
def harness(tmp_path):
    harness = make_job(tmp_path)
    (tmp_path / "hold").touch()
    yield harness
    left = harness.leftovers()
    harness.kill_all()
    assert not left


@pytest.fixture
def cluster(harness, monkeypatch):
    for name, value in local.variables().items():
        monkeypatch.setenv(name, value)
    command, environment = [sys.executable, HERE / "two_nodes.py"], {**os.environ, "TMPDIR": str(harness.temporary)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as nodes:
        yield nodes


def heard(cluster, word):
    return next(line for line in cluster.stdout if line.startswith(word)).split()[-1]


def rows_run(harness, node):
    trace = harness.folder / f"rows-{node}"
    return {int(row) for row in trace.read_text().split()} if trace.exists() else set()


@pytest.mark.slow
def test_a_lost_nodes_queries_run_elsewhere_and_the_output_is_a_local_jobs(harness, cluster, local_output):
    ray = f"--ray={heard(cluster, 'address')}"
    job = harness.start(ray, "--set=stages.1.slots=2")
    # Both nodes stand still at the rows past 500, so each is in the middle of its queries.
    assert wait_until(lambda: all(max(rows_run(harness, node), default=0) > 500 for node in ("fast", "slow")), 120)
    assert len(rows_run(harness, "fast")) > 2 * len(rows_run(harness, "slow"))
    print(file=cluster.stdin, flush=True)
    heard(cluster, "removed")
    (harness.folder / "hold").unlink()
    status, log = harness.finish(job)
    assert (status, "queries will run again" in log) == (3, True), log
    assert harness.output.read_text() == local_output
    assert rows_run(harness, "fast") & rows_run(harness, "slow")
    assert harness.report()["pipeline"]["stages"][0]["devices"] == ["2 x cpu"]

    status, log = harness.run(ray, "--overwrite", "--set=stages.1.model=absent.py:Model")
    assert (status, "absent.py" in log, harness.output.read_text() == local_output) == (2, True, True), log


@pytest.mark.slow
def test_a_private_ray_stays_on_loopback_and_its_job_resumes_without_it(harness, local_output, monkeypatch):
    monkeypatch.setenv("TEST_NODE", "only")
    job = harness.start("--ray=local", "--set=stages.1.slots=2")
    assert wait_until(lambda: max(rows_run(harness, "only"), default=0) > 500, 120)
    addresses, commands = set(), ""
    for process in (job, *job.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            commands += " ".join(process.cmdline())
            addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert {ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses} == {True}
    assert ("raylet" in commands, "dashboard.py" in commands) == (True, False)
    os.killpg(job.pid, signal.SIGTERM)  # As Slurm does, to Ray's processes too.
    status, log = harness.finish(job)
    assert (status, harness.report()["status"]) == (128 + signal.SIGTERM, "stopped"), log

    (harness.folder / "hold").unlink()
    assert harness.run()[0] == 3
    assert harness.report()["resumed"] > 300
    assert harness.output.read_text() == local_output
