"""A private MPS daemon. Without one, the processes that share a GPU take turns on it."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from stepline.ipc import mps_control
from stepline.supervisor.children import WARNING_SIGNALS, die_with

_START_SECONDS = 5
_COMMAND_SECONDS = 1


def pipe_environment(folder: Path) -> dict[str, str]:
    """Points CUDA at the daemon in `folder`, or at none if there is none there."""
    return {"CUDA_MPS_PIPE_DIRECTORY": str(folder / "mps"), "CUDA_MPS_LOG_DIRECTORY": str(folder / "mps")}


class Daemon:
    """Runs in the foreground as a child, so that it cannot outlive the fork server."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        (folder / "mps").mkdir(exist_ok=True)
        parent = os.getpid()
        self._process = subprocess.Popen(
            [mps_control.PROGRAM, "-f"],
            env=os.environ | environment | pipe_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: _prepare_daemon(parent),
        )
        self._environment = pipe_environment(folder)
        deadline = time.monotonic() + _START_SECONDS
        while not (folder / "mps" / "control").exists() and self.is_running and time.monotonic() < deadline:
            time.sleep(0.01)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        mps_control.command("quit", self._environment, _COMMAND_SECONDS)
        try:
            self._process.wait(2 * _COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def is_installed() -> bool:
    return shutil.which(mps_control.PROGRAM) is not None


def terminate_client(pid: int, environment: dict[str, str]) -> None:
    """End a client's GPU work. Killing it with kernels in flight could hang the other clients."""
    if server := mps_control.server_of(pid, environment, _COMMAND_SECONDS):
        mps_control.command(f"terminate_client {server} {pid}", environment, _COMMAND_SECONDS)


def _prepare_daemon(parent: int) -> None:
    """Runs between fork and exec. An ignored signal stays ignored in the daemon, and in the servers that it starts."""
    die_with(parent, signal.SIGTERM)
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
