"""Signals that reach the fork server and its workers."""

import time
from contextlib import closing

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
