"""Signals that reach the fork server and its workers."""

import multiprocessing
import os
import time
from contextlib import closing
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
import pytest

from stepline import Pipeline, SetupError, Stage
from stepline.supervisor.children import JOB_SIGNALS
from stepline.supervisor.fork_server import ForkServer


def test_a_signal_for_the_whole_job_does_not_kill_a_fork_server_that_is_starting():
    before = set(psutil.Process().children())
    with closing(ForkServer(lambda: None)) as fork_server:
        (process,) = set(psutil.Process().children()) - before
        for number in JOB_SIGNALS:
            process.send_signal(number)
        assert fork_server.folder.is_dir()


@pytest.mark.own_processes
def test_a_refusal_prints_nothing_from_a_worker_that_is_stopped_in_a_finalizer(tmp_path, capfd):
    class SlowToFree:
        def __del__(self):
            (tmp_path / "freeing").touch()
            time.sleep(60)

    def still_loading():
        SlowToFree()

    def refused():
        while not (tmp_path / "freeing").exists():
            time.sleep(0.01)
        raise ValueError("no such model")

    with pytest.raises(SetupError, match="no such model"):
        Pipeline([Stage(refused, device="cpu"), Stage(still_loading, device="cpu")]).__enter__()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.own_processes
def test_a_models_pool_leaves_no_process_semaphore_or_shared_memory(tmp_path, capfd, crashes):
    class WithPool:
        def __init__(self):
            self.pool = multiprocessing.get_context("spawn").Pool(1)
            self.memory = SharedMemory(create=True, size=1)
            names = [self.memory.name, f"sem.{self.pool._inqueue._rlock._semlock.name[1:]}"]
            with (tmp_path / "made").open("a") as made:
                print(f"/proc/{self.pool.apply(os.getpid)}/cwd", *(f"/dev/shm/{name}" for name in names), file=made)

        def __call__(self, x):
            return x

    with Pipeline([Stage(WithPool, device="cpu", takes="int64")]) as pipe:
        made = [Path(name) for name in (tmp_path / "made").read_text().split()]
        assert [path.exists() for path in made] == [True] * 3
        if crashes:
            psutil.Process(int(made[0].parent.name)).parent().kill()
        assert pipe.submit([1]).result(200).tolist() == [1]
    assert not [name for name in (tmp_path / "made").read_text().split() if Path(name).exists()]
    assert "leaked" not in capfd.readouterr().err
