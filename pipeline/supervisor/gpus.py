"""Which GPUs there are. The driver is asked in a child process, so the supervisor never starts CUDA."""

import ctypes
import itertools
import json
import os
import runpy
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from stepline.errors import SetupError
from stepline.ipc import driver
from stepline.supervisor.children import job_signals_blocked

VISIBLE = "CUDA_VISIBLE_DEVICES"
_TIMEOUT_SECONDS = 60
_WAIT_SECONDS = 0.05
_STUB_LIBRARY, _NO_DEVICE = 34, 100


class Survey(NamedTuple):
    """What the driver shows a process."""

    gpus: Sequence[str] = ()
    """UUIDs, in the order of cuda:0, cuda:1, ... Numbers change under MPS and CUDA_VISIBLE_DEVICES; these do not."""
    under_mps: bool = False
    peer_access: frozenset[tuple[str, str]] = frozenset()
    """The pairs in which a process on the first GPU can write to another process's memory on the second."""


def survey(environment: dict[str, str], check_interrupt: Callable[[], None] = lambda: None) -> Survey:
    """What a worker would see with these variables set. Raises `SetupError` if the driver fails or hangs."""
    environment = os.environ | environment
    if environment.get(VISIBLE) == "" or not driver.is_installed():
        return Survey()
    with job_signals_blocked():
        command = [sys.executable, "-P", "-m", __name__]
        child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        gpus, under_mps, pairs = json.loads(_answer(child, check_interrupt))
    finally:
        child.kill()
        # A process that is stuck inside the driver may not die, so this wait has a limit too.
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
    return Survey(gpus, under_mps, frozenset(map(tuple, pairs)))


def torch_lacks_cuda() -> bool:
    """Reads torch's record of its build, which takes no import."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False  # The fork server will fail to import it, and say so.
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"] is None


def _answer(child: subprocess.Popen[str], check_interrupt: Callable[[], None]) -> str:
    deadline, problem = time.monotonic() + _TIMEOUT_SECONDS, f"did not answer within {_TIMEOUT_SECONDS:g} s"
    while time.monotonic() < deadline:
        check_interrupt()
        with suppress(subprocess.TimeoutExpired):
            output, errors = child.communicate(timeout=_WAIT_SECONDS)
            if child.returncode == 0:
                return output.splitlines()[-1]  # Libraries that virtualize a GPU may print lines of their own.
            last_line = errors.strip().rpartition("\n")[2]
            problem = f"failed ({last_line or f'status {child.returncode}'})"
            break
    raise SetupError(f"the NVIDIA driver {problem}; check it with nvidia-smi, or give every stage device: cpu")


def _ask_driver() -> tuple[list[str], bool, list[tuple[str, str]]]:
    try:
        driver.call("cuInit", 0)
    except driver.DriverError as error:
        if error.status in (_NO_DEVICE, _STUB_LIBRARY):
            return [], False, []
        raise
    gpus = [_uuid(device) for device in range(driver.fetch(ctypes.c_int, "cuDeviceGetCount").value)]
    # Two MIG instances may report peer access, but CUDA IPC does not cross them.
    whole = [device for device, name in enumerate(gpus) if name.startswith("GPU-")]
    pairs = [
        (gpus[writer], gpus[owner])
        for writer, owner in itertools.permutations(whole, 2)
        if driver.fetch(ctypes.c_int, "cuDeviceCanAccessPeer", writer, owner).value
    ]
    return gpus, bool(gpus) and driver.under_mps(), pairs


def _uuid(device: int) -> str:
    """The device's name for CUDA_VISIBLE_DEVICES, where a MIG instance's UUID selects nothing after `GPU-`."""
    number = uuid.UUID(bytes=bytes(driver.fetch(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", device)))
    product = driver.fetch(ctypes.c_char * 256, "cuDeviceGetName", 256, device).value  # "... H100 PCIe MIG 1g.10gb"
    is_mig = b"MIG" in product.split() or f"MIG-{number}" in os.environ.get(VISIBLE, "")
    return f"{'MIG' if is_mig else 'GPU'}-{number}"


if __name__ == "__main__":
    try:
        print(json.dumps(_ask_driver()))
    except (driver.DriverError, MemoryError) as error:
        sys.exit(str(error))
