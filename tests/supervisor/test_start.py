"""What keeps start-up short."""

import ctypes
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest
import torch
from torch import nn

from stepline import Stage
from stepline.ipc.control import BuildResult, Load, Probe
from stepline.ipc.layout import Layout
from stepline.ipc.ring import CudaOffer, RingShape
from stepline.supervisor.children import retire
from stepline.supervisor.fork_server import ForkServer, head_start
from stepline.workers.checks.probe import Prober
from stepline.workers.errors import ModelError
from stepline.workers.stage import LoadedStage


def fork_servers():
    return {child.pid for child in psutil.Process().children() if "fork_server_main" in " ".join(child.cmdline())}


def test_the_supervisor_passes_a_gpu_ring_on_without_importing_torch():
    reply = pickle.dumps(BuildResult([CudaOffer(RingShape(1, 1, 1), 0, 0, b"", [])], graphs=True, notes=[]))
    code = "import pickle, sys, stepline.runtime; pickle.load(sys.stdin.buffer); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], input=reply).returncode == 0


@pytest.mark.parametrize("removes_token", [False, True])
def test_a_head_start_is_used_unless_it_holds_a_removed_variable(monkeypatch, removes_token):
    monkeypatch.setenv("SOME_TOKEN", "secret")
    before = fork_servers()
    with head_start():
        if removes_token:
            del os.environ["SOME_TOKEN"]
        fork_server = ForkServer(lambda: None)
        folder = fork_server.folder
        assert len(fork_servers() - before) == 1 + removes_token
    (used,) = fork_servers() - before
    assert ("SOME_TOKEN" in psutil.Process(used).environ()) != removes_token
    fork_server.close()
    assert fork_servers() == before and not folder.exists()


def test_a_retired_thread_has_run_its_native_destructors():
    libc, key, pool = ctypes.CDLL(None), ctypes.c_uint(), ThreadPoolExecutor(1)
    threads = {thread.id for thread in psutil.Process().threads()}
    libc.pthread_key_create(ctypes.byref(key), libc.usleep)
    pool.submit(libc.pthread_setspecific, key, ctypes.c_void_p(200_000)).result()
    retire(pool)
    assert {thread.id for thread in psutil.Process().threads()} <= threads


def test_only_the_last_probe_is_kept_and_only_if_it_passed(monkeypatch):
    probed, probe = [], Prober.probe
    monkeypatch.setattr(Prober, "probe", lambda *args: probed.append(args[1]) or probe(*args))
    stage = LoadedStage(Load(Stage(nn.GRUCell(4, 8)).settings, 0, 0, False, None, 1, 64))
    right, wrong = Layout.parse("float32[4]"), Layout.parse("float32[5]")
    with torch.no_grad():
        for takes in (right, right, wrong, wrong, right):
            with pytest.raises(ModelError) if takes == wrong else nullcontext():
                stage.probe(Probe(takes, extremes=True))
    assert probed == [right, wrong, wrong, right]
