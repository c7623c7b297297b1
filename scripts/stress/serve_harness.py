"""`stepline serve` on a free loopback port, started through the command line and watched from outside."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import psutil


class Served:
    """Returns once the server listens, which is before it is ready."""

    def __init__(self, folder: Path, config: dict[str, Any], *options: str, token: str = "") -> None:
        (folder / "job.yaml").write_text(json.dumps(config))
        self._log = folder / "log"
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "stepline", "serve", str(folder / "job.yaml"), "--port=0", *options],
                env={**os.environ, "STEPLINE_TOKEN": token},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.url = self.wait_for(r"http://127\.0\.0\.1:\d+")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_for(self, pattern: str, seconds: float = 120) -> str:
        deadline = time.monotonic() + seconds
        while True:
            has_ended = self.process.poll() is not None
            if found := re.search(pattern, self.log):
                return found[0]
            if has_ended or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"the server never said {pattern!r}:\n{self.log}")
            time.sleep(0.01)

    def memory_bytes(self) -> int:
        """Resident in the server and its workers, less the libraries that they map."""
        usages = [each.memory_info() for each in (self.process, *self.process.children(recursive=True))]
        return sum(usage.rss - usage.shared for usage in usages)


def parse_metrics(text: str) -> dict[str, float]:
    samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}
