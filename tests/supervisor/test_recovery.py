"""Faults cost the query that caused them, and nothing else."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens

from stepline import Pipeline, PipelineError, QueryError, SetupError, Stage

HEALTHY = [(zoo.Double(), {}), (zoo.Hash(), {})]
# Double turns it into the poison, so that the fault is in the middle of the chain.
TRIGGER = next(token for token in range(zoo.TOKENS) if 2 * token % zoo.TOKENS == zoo.POISON)


def run_with_poison(model, device="cpu", neighbours=30, **settings):
    """The poisoned query's future and the report, once all its neighbours have proved right."""
    chain = [(zoo.Double(), {}), (model, {"name": "faulty", **settings})]
    with Pipeline(stages(chain, device, slots=6, chunk=4)) as pipe:
        sequences = [tokens(10 + 3 * seed, seed, below=38) for seed in range(neighbours)]
        futures = [pipe.submit(sequence) for sequence in sequences[: neighbours // 2]]
        poisoned = pipe.submit([1] * 30 + [TRIGGER, 2])
        futures += [pipe.submit(sequence) for sequence in sequences[neighbours // 2 :]]
        for sequence, future in zip(sequences, futures, strict=True):
            assert_matches(future.result(200), HEALTHY, sequence)
        poisoned.exception(200)
        return poisoned, pipe.report()


def test_a_query_that_raises_fails_alone(device):
    poisoned, report = run_with_poison(zoo.Faulty("raise"), device)
    assert str(poisoned.exception()) == "faulty: ValueError: poisoned"
    assert report.restarts == 0


@pytest.mark.parametrize(("how", "cause", "neighbours"), [("die", "was killed", 30), ("hang", "no progress", 2)])
def test_a_query_that_kills_or_hangs_its_worker_fails_alone(how, cause, neighbours):
    poisoned, _ = run_with_poison(zoo.Faulty(how), neighbours=neighbours, timeout=1.5)
    with pytest.raises(QueryError, match=f"faulty: its worker .*{cause}.*while this query ran alone"):
        poisoned.result()


@pytest.mark.parametrize(
    ("how", "where"), [("die", "cpu"), ("stop", "cpu"), pytest.param("die", "cuda", marks=pytest.mark.gpu)]
)
def test_a_passing_fault_costs_no_query(how, where, tmp_path):
    (tmp_path / "once").touch()
    poisoned, report = run_with_poison(zoo.Faulty(how, tmp_path / "once"), where, timeout=2 if where == "cpu" else 60)
    assert_matches(poisoned.result(), HEALTHY, torch.tensor([1] * 30 + [TRIGGER, 2]))
    assert report.restarts == 1
    assert report.mps in (("not needed",) if where == "cpu" else ("private", "external"))


def test_a_stream_that_has_delivered_fails_instead_of_repeating(tmp_path):
    (tmp_path / "once").touch()
    with Pipeline([Stage(zoo.Faulty("die", tmp_path / "once"), chunk=1, device="cpu")]) as pipe:
        stream = pipe.stream([1] * 200 + [zoo.POISON])
        with pytest.raises(QueryError, match="a stream cannot be replayed"):
            list(stream)
        assert pipe.submit([zoo.POISON]).result().tolist() == [zoo.POISON + 1]


@pytest.mark.own_processes
def test_the_fork_server_is_replaced_too():
    before = set(psutil.Process().children())
    with Pipeline(stages(HEALTHY)) as pipe:
        pipe.submit([1]).result()
        (fork_server,) = set(psutil.Process().children()) - before
        fork_server.kill()
        deadline = time.monotonic() + 30
        while pipe.report().restarts == 0 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert_matches(pipe.submit(tokens(9)).result(60), HEALTHY, tokens(9))
        assert pipe.report().restarts == 1


def test_running_out_of_memory_lowers_automatic_slots_and_blames_no_query():
    sequences = [tokens(30, seed) for seed in range(80)]
    with Pipeline([Stage(zoo.Greedy(), device="cpu")]) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, [(zoo.Hash(), {})], sequence)
        assert pipe.report().stages[0].slots == 8


def test_running_out_of_memory_at_fixed_slots_says_what_to_lower():
    with (
        Pipeline([Stage(zoo.Greedy(), slots=16, device="cpu")]) as pipe,
        pytest.raises(PipelineError, match="lower slots"),
    ):
        list(pipe.map([tokens(30)] * 80))


def test_a_model_that_dies_as_it_loads_is_refused():
    with pytest.raises(SetupError, match="exited with status 9, in each of 5 attempts"):
        Pipeline([Stage(lambda: os._exit(9), device="cpu")]).__enter__()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_nothing_outlives_the_supervisor(number, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    script = f"""
import time, torch
from stepline import Pipeline, Stage
with Pipeline([Stage(torch.nn.LSTM(4, 4), device="{device}", slots=4, fuse="off") for _ in range(2)]) as pipe:
    pipe.submit(torch.zeros(10**6, 4))
    print("running", flush=True)
    time.sleep(100)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=folder
    ) as job:
        assert job.stdout.readline() == b"running\n"
        time.sleep(0.3)
        descendants = psutil.Process(job.pid).children(recursive=True)
        sockets = {
            c.laddr for process in descendants for c in process.net_connections("unix") if "stepline-" in c.laddr
        }
        shared = {m.path for process in descendants for m in process.memory_maps() if m.path.startswith("/dev/shm")}
        job.send_signal(number)
    deadline = time.monotonic() + 15
    while any(map(is_alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(descendants) >= 3 and sockets
    assert [process for process in descendants if is_alive(process)] == []
    assert [path for path in sockets | shared if os.path.exists(path)] == []  # noqa: PTH110


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
