"""Times the reference workload as a batch job, with its journal and with results thrown away."""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import click
import workloads
from timing import hardware, timed

from stepline.config import Config
from stepline.console import Console
from stepline.formats import Source
from stepline.job import Job
from stepline.job.journal import Journal
from stepline.job.loop import Loop, Trial
from stepline.runtime import Runtime
from stepline.signals import Signals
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


def measure(folder: Path, count: int, repeats: int, keep: str, **settings: Any) -> None:
    first, second = {"tokens": workloads.TOKENS}, {"outputs": workloads.FEATURES}
    width = settings.pop("width")
    model = f"{workloads.__file__}:Stack"
    stages = [
        StageSettings(model=model, args={"width": width, **first}, **settings),
        StageSettings(model=model, args={"width": width, **second}, keep=keep, **settings),
    ]
    config = Config(stages=stages, input=folder / "queries.jsonl", output=folder / f"{keep}.parquet", folder=folder)
    console, times = Console(), {Journal: [], NoJournal: []}
    with Signals() as signals:
        job = Job(config, console, signals).run(lambda: Runtime(config, console.note), overwrite=True)
    with Runtime(config, console.note) as runtime:
        runtime.start([query.tolist() for query in workloads.token_queries(64)])
        for kind in [Journal, NoJournal] * repeats:
            (folder / "journal").unlink(missing_ok=True)
            journal = kind(folder / "journal", range(count))

            def run(journal: Journal = journal) -> None:
                with journal.appending():
                    Loop(Source(config), runtime, journal, Trial(journal)).run(lambda: None)

            times[kind].append(timed(run)[0])
            if journal.succeeded != count or job.succeeded != count:
                raise click.ClickException("some queries failed")
            if kind is Journal:
                size = (folder / "journal").stat().st_size
    with_journal, without = (statistics.median(each) for each in times.values())
    print(
        f"keep: {keep}: {without:.3f} s without a journal, {with_journal:.3f} s with "
        f"({with_journal / without - 1:+.1%}), {size / with_journal / 1e6:.0f} MB/s; the whole job: {job.seconds:.2f} s, "
        f"then {job.write_seconds:.2f} s to write {config.output.stat().st_size / 1e6:.0f} MB of Parquet"
    )


@click.command(help=__doc__)
@click.option("--queries", default=4096, show_default=True)
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--slots", default=64, show_default=True)
@click.option("--width", default=1024, show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(queries: int, repeats: int, **settings: Any) -> None:
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).absolute()
        lines = (json.dumps({"input": query.tolist()}) + "\n" for query in workloads.token_queries(queries))
        (folder / "queries.jsonl").write_text("".join(lines))
        print(f"{hardware()}; the disk writes {disk_speed(folder) / 1e6:.0f} MB/s")
        for keep in ("all", "last"):
            measure(folder, queries, repeats, keep, **settings)


if __name__ == "__main__":
    main()
