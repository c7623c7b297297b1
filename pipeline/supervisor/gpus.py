"""Which GPUs there are. The driver is asked in a child process, so the supervisor never starts CUDA."""

import ctypes
import json
import os
import runpy
import subprocess
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from stepline.ipc import driver

_TIMEOUT_SECONDS = 60


class Survey(NamedTuple):
    gpus: list[str]
    """UUIDs, in the order of cuda:0, cuda:1, ... Numbers change under MPS and CUDA_VISIBLE_DEVICES; these do not."""
    under_mps: bool


def survey(environment: dict[str, str]) -> Survey:
    """What a worker would see with these variables set."""
    try:
        ctypes.CDLL("libcuda.so.1")
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.run(
            command, env=os.environ | environment, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return Survey([], False)
    return Survey(*json.loads(child.stdout))


def torch_lacks_cuda() -> bool:
    """Reads torch's record of its build, which takes no import."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False  # The keeper will fail to import it, and say so.
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] is None


def _ask_driver() -> Survey:
    driver.call("cuInit", 0)
    count = driver.fetch(ctypes.c_int, "cuDeviceGetCount").value
    raw = (bytes(driver.fetch(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", i)) for i in range(count))
    names = [str(uuid.UUID(bytes=each)) for each in raw]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return Survey([f"MIG-{name}" if f"MIG-{name}" in visible else f"GPU-{name}" for name in names], driver.under_mps())


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
