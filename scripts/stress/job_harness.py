"""A job of two `Checksum` stages in a folder of its own, run through the command line and watched from outside."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil

MODELS = Path(__file__).resolve().with_name("job_models.py")


def expected_output(tokens: list[int]) -> list[int]:
    """The plain loop of both stages, without torch."""
    for _ in range(2):
        tokens = list(accumulate(tokens, lambda state, x: (3 * state + x) % 1009, initial=0))[1:]
    return tokens


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Harness:
    def __init__(
        self,
        folder: Path,
        first: dict[str, Any],
        second: dict[str, Any],
        between: Iterable[dict[str, Any]] = (),
        **settings: Any,
    ) -> None:
        self.folder = folder
        self.output = folder / "out.jsonl"
        self.job_folder = folder / "out.jsonl.job"
        self.temporary = folder / "tmp"
        self.temporary.mkdir(parents=True)
        stages = [
            {"name": "first", "model": f"{MODELS}:Checksum", "device": "cpu", "takes": "int64", **first},
            *({"device": "cpu", **stage} for stage in between),
            {"name": "second", "model": f"{MODELS}:Checksum", "device": "cpu", **second},
        ]
        config = {"input": "in.jsonl", "output": self.output.name, "stages": stages, **settings}
        (folder / "job.yaml").write_text(json.dumps(config))

    def write_input(self, lines: Iterable[str]) -> None:
        with (self.folder / "in.jsonl").open("w") as file:
            file.writelines(f"{line}\n" for line in lines)

    def start(self, *options: str) -> psutil.Popen:
        """In a process group of its own, as under a shell or a scheduler."""
        command = [sys.executable, "-m", "stepline", "run", str(self.folder / "job.yaml"), *options]
        # A pipe, not a file, so that a limit on the size of files does not silence it.
        return psutil.Popen(
            command,
            env={**os.environ, "TMPDIR": str(self.temporary)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *options: str, seconds: float = 120) -> tuple[int, str]:
        return self.finish(self.start(*options), seconds)

    def finish(self, job: psutil.Popen, seconds: float = 120) -> tuple[int, str]:
        """The exit status and the log. A job that takes longer is killed, and raises TimeoutExpired."""
        try:
            log, _ = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            self.kill_all()
            raise
        return job.returncode, log

    def records(self) -> Iterator[dict[str, Any]]:
        with self.output.open() as file:
            yield from map(json.loads, file)

    def report(self) -> dict[str, Any]:
        return json.loads((self.job_folder / "report.json").read_text())

    def journal_bytes(self) -> int:
        try:
            return (self.job_folder / "journal").stat().st_size
        except FileNotFoundError:
            return 0

    def processes(self) -> list[psutil.Process]:
        """All that this harness's jobs started, orphans too. They inherit its TMPDIR."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.environ().get("TMPDIR", "")).is_relative_to(self.temporary):
                    found.append(process)
        return found

    def leftovers(self, seconds: float = 10) -> list[object]:
        """Processes and temporary files that are still there after a while."""

        def find() -> list[object]:
            return [*self.processes(), *self.temporary.glob("stepline*")]

        return [] if wait_until(lambda: not find(), seconds) else find()

    def kill_all(self) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


def workers_of(job: psutil.Process) -> list[psutil.Process]:
    """The job's grandchildren: its one child is their fork server."""
    try:
        return [worker for fork_server in job.children() for worker in fork_server.children()]
    except psutil.Error:
        return []
