"""Commands to the control daemon of NVIDIA's Multi-Process Service. The environment says which daemon is meant."""

import os
import subprocess

PROGRAM = "nvidia-cuda-mps-control"


def command(line: str, environment: dict[str, str], timeout: float) -> str:
    """The daemon's answer. It is empty if there is no daemon, or it does not answer in time."""
    try:
        done = subprocess.run(
            [PROGRAM], input=f"{line}\n", env=os.environ | environment, capture_output=True, text=True, timeout=timeout
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""


def server_of(pid: int, environment: dict[str, str], timeout: float) -> str | None:
    """The process id of the MPS server that has `pid` as a client, if any does."""
    for server in command("get_server_list", environment, timeout).split():
        if str(pid) in command(f"get_client_list {server}", environment, timeout).split():
            return server
    return None
