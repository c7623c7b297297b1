"""Getting a program's pieces compiled: from the cache, or by processes that run beside the stage."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from stepline.workers import cgroups
from stepline.workers.compile.piece import Piece
from stepline.workers.cuda.device import Device
from stepline.workers.disk_cache import cache_folder

_MOST_PROCESSES = 4
# Where no core is idle, the scheduler then gives the compiler 3% of one.
_BACKGROUND_NICENESS = 15
# The compiler times its kernels, and may be stopped at any moment, which MPS's other clients would not survive.
_OUTSIDE_MPS = {"CUDA_MPS_PIPE_DIRECTORY": os.devnull}


class CompileError(Exception):
    """The message says why, as a clause."""


class Compiler:
    """Loads the libraries of some pieces, and starts and stops the processes that build the missing ones."""

    def __init__(self, pieces: Iterable[Piece], device: Device) -> None:
        self._device, folder = device.torch_device, cache_folder() / "kernels"
        machine = f"{torch.__version__} {device.architecture()}"
        # The largest first: they take longest, and gain most.
        ordered = sorted(pieces, key=lambda piece: -piece.operations)
        self._libraries = {piece: folder / piece.file_name(machine) for piece in ordered}
        self._processes: list[subprocess.Popen[bytes]] = []

    @property
    def missing(self) -> list[Piece]:
        return [piece for piece in self._libraries if piece.compiled is None]

    @property
    def is_running(self) -> bool:
        return any(process.poll() is None for process in self._processes)

    def counts(self) -> tuple[int, int]:
        """How many pieces the cache has, and how many there are."""
        return sum(library.exists() for library in self._libraries.values()), len(self._libraries)

    def load(self) -> int:
        """Load what the cache has of the missing pieces, and return how many that were."""
        found = [piece for piece in self.missing if self._libraries[piece].exists()]
        for piece in found:
            try:
                piece.load(self._libraries[piece], self._device)
            except RuntimeError:  # It is damaged, or the machine's libraries have changed.
                self._libraries[piece].unlink(missing_ok=True)
        return len(found)

    def unload(self) -> None:
        for piece in self._libraries:
            piece.compiled = None

    def start(self, in_background: bool) -> None:
        work = [(piece, self._libraries[piece]) for piece in self.missing]
        count = min(len(work), _MOST_PROCESSES, max(1, _idle_cores() // (4 if in_background else 2)))
        command = [sys.executable, "-P", "-m", "stepline.workers.compile.inductor"]
        try:
            work[0][1].parent.mkdir(0o700, parents=True, exist_ok=True)
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            for _ in range(count):
                with tempfile.TemporaryFile() as given:  # Writing to a pipe would wait for the process to start.
                    pickle.dump((self._device, work), given)
                    given.seek(0)
                    files: Any = {"stdin": given, "stdout": subprocess.PIPE, "stderr": self._log}
                    process = subprocess.Popen(command, env=os.environ | _OUTSIDE_MPS, process_group=0, **files)
                self._processes.append(process)
                if in_background:
                    os.setpriority(os.PRIO_PROCESS, process.pid, max(_BACKGROUND_NICENESS, os.nice(0)))
        except OSError as error:
            raise CompileError(f"the compiler cannot start: {error}") from None

    def finish(self) -> None:
        """Wait for the processes, and raise if one has failed."""
        for process in self._processes:
            process.communicate()
        codes, self._processes = [process.returncode for process in self._processes], []
        with self._log as log:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
        if any(codes):
            raise CompileError(f"Inductor failed: {lines[-1][:300] if lines else f'exit status {codes}'}")

    def close(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _idle_cores() -> int:
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return int(min(len(os.sched_getaffinity(0)) - runnable + 1, cgroups.cpu_quota()))
