import json
import os
from pathlib import Path

import pytest

from stepline.ipc import driver
from stepline.supervisor import supervisor

MOCK = Path(__file__).with_name("mock_cuda")


class Machine:
    """A made-up machine, for the mock driver of the processes that a test starts."""

    def __init__(self, folder):
        self._folder = folder

    def has(self, gpus, **changes):
        healthy = {
            "version": 13000,  # the driver's CUDA version
            "init": 0,  # what cuInit returns, or "hangs"
            "mps_server_starts": True,
            "peer_access": True,
            "peer_fault": None,  # "corrupts", "raises" or "hangs"
            "good_peer_copies": 0,  # in each process, before the fault shows
        }
        (self._folder / "machine.json").write_text(json.dumps({"gpus": gpus, **healthy, **changes}))

    def loads(self):
        """For each model that was loaded on a GPU: the GPU, and whether its worker reached MPS."""
        return sorted((event["gpu"], event["under_mps"]) for event in self._events("load"))

    def copies(self):
        """From where to where blocks were copied."""
        return {(event["source"], event["target"]) for event in self._events("copy")}

    def _events(self, kind):
        events = map(json.loads, (self._folder / "events.jsonl").read_text().splitlines())
        return [event for event in events if event["kind"] == kind]


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    # Always the same folder, since a fork server is reused only with the same environment.
    (folder := tmp_path_factory.getbasetemp() / "machine").mkdir(exist_ok=True)
    (folder / "events.jsonl").write_text("")
    monkeypatch.setenv("MOCK_CUDA", str(folder))
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(MOCK), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(driver, "is_installed", lambda: True)
    monkeypatch.setattr(supervisor, "torch_lacks_cuda", lambda: False)
    return Machine(folder)
