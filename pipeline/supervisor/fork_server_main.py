"""The fork server: the process that owns whatever could be left behind.

It imports torch once and forks each worker from there, so workers start side by side and restart at once. It never
starts CUDA, which would not survive the fork. However the supervisor ends, SIGKILL included, the fork server sees that,
stops the workers and the MPS daemon, and removes the private folder.
"""

import gc
import os
import shutil
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import NoReturn

from stepline.errors import SetupError
from stepline.supervisor import mps, private_folder
from stepline.supervisor.children import JOB_SIGNALS, adopt_orphans, die_with, retire
from stepline.supervisor.fork_server import Exited, Spawn

_WATCH_SECONDS = 0.02
_STOP_SECONDS = 1.5
_CLEAN_UP_SECONDS = 1.0
# Tells a worker to stop. Schedulers and training libraries have their own uses for SIGUSR1 and SIGUSR2.
_STOP = signal.SIGRTMIN


class _Stop(BaseException):
    """Unwinds a worker from wherever it is, which also ends a graph capture that is under way."""


class ForkServerProcess:
    """Answers the supervisor's calls, each of which names one of these methods, and reports workers that exit."""

    def __init__(self, connection: Connection, supervisor: int) -> None:
        self._connection, self._supervisor = connection, supervisor
        self._folder: Path | None = None
        self._daemon: mps.Daemon | None = None
        self._workers: dict[int, Spawn] = {}
        self._barrier = os.pipe()
        gc.disable()  # Importing torch makes little garbage, and looking for it takes a fifth of the time.
        # In a thread, so that the MPS daemon and its server can start meanwhile.
        self._importer = ThreadPoolExecutor(1)
        self._imported = self._importer.submit(import_module, "stepline.workers.worker")

    def run(self) -> None:
        try:
            # The supervisor's forks hold the connection open too, so its closing is not the only sign.
            while os.getppid() == self._supervisor:
                if self._connection.poll(_WATCH_SECONDS):
                    method, args = self._connection.recv()
                    if method == "quit":
                        return
                    self._connection.send(getattr(self, method)(*args))
                for exited in self._reap():
                    self._connection.send(exited)
        except (EOFError, ConnectionError):
            pass
        finally:
            self.stop_workers()
            self.stop_mps()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    def has_imported(self, timeout: float) -> bool:
        """Whether torch is imported, after waiting up to `timeout` for it. Raises what the import raised."""
        if not wait([self._imported], timeout).done:
            return False
        retire(self._importer)
        gc.freeze()  # A worker's collections would else write to these objects, and so copy all their pages.
        gc.enable()
        return bool(self._imported.result())

    def make_folder(self) -> Path | SetupError:
        try:
            self._folder = private_folder.make()
        except SetupError as error:
            return error
        return self._folder

    def start_mps(self, folder: Path, environment: dict[str, str]) -> None:
        if not (self._daemon and self._daemon.is_running):
            self._daemon = mps.Daemon(folder, environment)

    def stop_mps(self) -> None:
        if self._daemon:
            self._daemon.stop()
            self._daemon = None

    def spawn(self, spawn: Spawn) -> None:
        fork_server = os.getpid()
        # Held back until the child can handle it.
        signal.pthread_sigmask(signal.SIG_BLOCK, {_STOP})
        if pid := os.fork():
            self._workers[pid] = spawn
            return
        die_with(fork_server, signal.SIGKILL)
        self._connection.close()
        _work(spawn, self._barrier)

    def stop_workers(self) -> None:
        for pid in self._workers:
            os.kill(pid, _STOP)
            os.kill(pid, signal.SIGCONT)
        for end in self._barrier:
            os.close(end)
        self._barrier = os.pipe()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._workers and time.monotonic() < deadline:
            time.sleep(0.002)
            self._reap()
        for pid, spawn in self._workers.items():
            if spawn.may_use_mps:
                mps.terminate_client(pid, spawn.environment)
        for pid in self._workers:
            os.kill(pid, signal.SIGKILL)
        self._reap(block=True)

    def _reap(self, block: bool = False) -> list[Exited]:
        """Collect the children that have exited, and clean up after those that are workers."""
        exits = []
        while self._workers:
            pid, status = os.waitpid(-1, 0 if block else os.WNOHANG)
            if not pid:
                break
            if pid in self._workers:
                exits.append(Exited(self._workers.pop(pid).name, os.waitstatus_to_exitcode(status)))
                _clean_up_after(pid)
        return exits


def _clean_up_after(worker: int) -> None:
    """Remove a dead worker's files in /dev/shm, and end the processes that its model started."""
    for leftover in Path("/dev/shm").glob(f"cuda.shm.*.{worker:x}.*"):  # CUDA makes these for interprocess events.
        with suppress(OSError):
            if leftover.stat().st_uid == os.getuid():
                leftover.unlink()
    # multiprocessing's resource tracker ignores SIGTERM. Once the other processes are gone, it removes their semaphores
    # and shared memory and exits, which an early SIGKILL would prevent.
    with suppress(ProcessLookupError, ChildProcessError, PermissionError):  # The worker's group is empty.
        os.killpg(worker, signal.SIGTERM)
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while time.monotonic() < deadline:
            os.waitpid(-worker, os.WNOHANG)
            time.sleep(0.002)
        os.killpg(worker, signal.SIGKILL)


def _raise_stop(number: int, frame: FrameType | None) -> None:
    # The code that this interrupts may catch the exception and print it, as Python itself does in a finalizer.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    raise _Stop


def _work(spawn: Spawn, barrier: tuple[int, int]) -> NoReturn:
    """Run a worker, in the forked child, until it is told to stop."""
    import torch

    from stepline.workers.worker import Worker

    try:
        os.setpgid(0, 0)
        os.environ.update(spawn.environment)
        # A worker never closes its model's pools. The resource tracker cleans up after it, and need not warn of that.
        os.environ["PYTHONWARNINGS"] = f"{os.environ.get('PYTHONWARNINGS', '')},ignore:resource_tracker".lstrip(",")
        os.chdir(spawn.working_folder)
        sys.path[:] = dict.fromkeys((*spawn.import_path, *sys.path, str(spawn.working_folder)))
        torch.set_num_threads(spawn.threads)
        worker = Worker(spawn.socket_folder, spawn.name)
        signal.signal(_STOP, _raise_stop)
        with suppress(_Stop):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {_STOP})
            worker.run()
        with suppress(RuntimeError):  # After a GPU fault there is nothing left to finish.
            worker.close()
        # A ring's owner must outlive its writers. The read returns once every worker has closed its end, or died.
        os.close(barrier[1])
        os.read(barrier[0], 1)
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(0)


def main(connection: Connection, supervisor: int) -> None:
    # The workers inherit these handlers. Unlike SIG_IGN, they do not pass on to programs that a model starts.
    for number in JOB_SIGNALS:
        signal.signal(number, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    adopt_orphans()
    ForkServerProcess(connection, supervisor).run()
    os._exit(0)  # Unloading torch takes a second, and nothing needs it.
