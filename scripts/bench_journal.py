"""Times the reference workload as a batch job, with its journal and with results thrown away."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import workloads
from timing import hardware, timed

from stepline.config import Config
from stepline.console import Console
from stepline.formats import Source
from stepline.job.journal import Journal
from stepline.job.loop import Loop, Trial
from stepline.runtime import Runtime
from stepline.workers.settings import StageSettings


class NoJournal(Journal):
    def keeps_up(self) -> bool:
        return True

    def add(self, row: int, result: Any) -> None:
        self._note(row, result.error is not None, 1)


def disk_speed(folder: Path) -> float:
    """Bytes a second, synced."""
    block = os.urandom(2**22)

    def write() -> None:
        with (folder / "disk").open("wb") as file:
            file.writelines([block] * 64)
            file.flush()
            os.fsync(file.fileno())

    return 64 * len(block) / timed(write)[0]


def compare(config: Config, count: int, repeats: int) -> None:
    """Runs with and without the journal take turns on one set of workers. The final write is left out."""
    path, times = config.folder / "journal", {Journal: [], NoJournal: []}
    with Runtime(config, Console().note) as runtime:
        runtime.start([query.tolist() for query in workloads.token_queries(64)])
        for kind in [NoJournal, Journal] * (repeats + 1):
            path.unlink(missing_ok=True)
            journal = kind(path, range(count))

            loop = Loop(Source(config), runtime, journal, Trial(journal))
            with journal.appending():
                seconds, _ = timed(lambda loop=loop: loop.run(lambda: None))
                ended = time.perf_counter()
            times[kind].append(seconds)
            last_sync = time.perf_counter() - ended
            if journal.succeeded != count:
                raise click.ClickException("some queries failed")
    print(f"{hardware()}; the disk writes {disk_speed(config.folder) / 1e6:.0f} MB/s")
    for kind, name in ((NoJournal, "without"), (Journal, "with")):
        print(f"{name} a journal: {', '.join(f'{seconds:.3f}' for seconds in times[kind])} s, the first a warm-up")
    print(f"the last write and sync then take {last_sync * 1e3:.0f} ms")
    with_journal, without = (statistics.median(each[1:]) for each in times.values())
    print(
        f"the journal costs {with_journal / without - 1:+.1%}, at {path.stat().st_size / with_journal / 1e6:.0f} MB/s"
    )


@click.command(help=__doc__)
@click.option("--queries", default=4096, show_default=True)
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--slots", default=64, show_default=True)
@click.option("--width", default=1024, show_default=True)
@click.option("--keep", default="all", show_default=True)
@click.option("--repeats", default=5, show_default=True)
def main(queries: int, width: int, keep: Any, repeats: int, **settings: Any) -> None:
    model = f"{workloads.__file__}:Stack"
    stages = [
        StageSettings(model=model, args={"width": width, "tokens": workloads.TOKENS}, **settings),
        StageSettings(model=model, args={"width": width, "outputs": workloads.FEATURES}, keep=keep, **settings),
    ]
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).absolute()
        lines = (json.dumps({"input": query.tolist()}) + "\n" for query in workloads.token_queries(queries))
        (folder / "queries.jsonl").write_text("".join(lines))
        compare(Config(stages=stages, input=folder / "queries.jsonl", folder=folder), queries, repeats)


if __name__ == "__main__":
    main()
