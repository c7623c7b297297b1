"""What keeps start-up short."""

import ctypes
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from stepline import Stage
from stepline.ipc.layout import Layout
from stepline.ipc.ring import CudaOffer, RingShape
from stepline.supervisor.children import retire
from stepline.supervisor.keeper import Keeper, head_start
from stepline.workers import stage
from stepline.workers.errors import ModelError
from stepline.workers.plans import Assignment, Built


def keepers():
    return {child.pid for child in psutil.Process().children() if "keeper_main" in " ".join(child.cmdline())}


def test_the_supervisor_passes_a_gpu_ring_on_without_importing_torch():
    reply = pickle.dumps(Built([CudaOffer(RingShape(1, 1, 1), 0, 0, b"", [])], graphs=True))
    code = "import pickle, sys, stepline.runtime; pickle.load(sys.stdin.buffer); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], input=reply).returncode == 0


@pytest.mark.parametrize("removes_token", [False, True])
def test_a_head_start_is_used_unless_it_holds_a_removed_variable(monkeypatch, removes_token):
    monkeypatch.setenv("SOME_TOKEN", "secret")
    before = keepers()
    with head_start():
        if removes_token:
            del os.environ["SOME_TOKEN"]
        keeper = Keeper(lambda: None)
        folder = keeper.folder
        assert len(keepers() - before) == 1 + removes_token
    (used,) = keepers() - before
    assert ("SOME_TOKEN" in psutil.Process(used).environ()) != removes_token
    keeper.close()
    assert keepers() == before and not folder.exists()


def test_a_retired_thread_has_run_its_native_destructors():
    libc, key, pool = ctypes.CDLL(None), ctypes.c_uint(), ThreadPoolExecutor(1)
    threads = {thread.id for thread in psutil.Process().threads()}
    libc.pthread_key_create(ctypes.byref(key), libc.usleep)
    pool.submit(libc.pthread_setspecific, key, ctypes.c_void_p(200_000)).result()
    retire(pool)
    assert {thread.id for thread in psutil.Process().threads()} <= threads


def test_only_the_last_probe_is_kept_and_only_if_it_passed(monkeypatch):
    probed, probe = [], stage.probe
    monkeypatch.setattr(stage, "probe", lambda *args: probed.append(args[1]) or probe(*args))
    replica = stage.Stage(Assignment(Stage(nn.GRUCell(4, 8)).settings, 0, 0, 0, False, False, 1, 64), None)
    right, wrong = Layout.parse("float32[4]"), Layout.parse("float32[5]")
    with torch.no_grad():
        replica.load()
        replica.rehearse(right)
        replica.probe(right)
        replica.rehearse(wrong)
        with pytest.raises(ModelError):
            replica.probe(wrong)
        replica.probe(right)
    assert probed == [right, wrong, wrong, right]
