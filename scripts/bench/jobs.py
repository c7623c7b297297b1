"""How a job's time and memory grow: with the number of queries, and behind a slow consumer.

The models cost almost nothing, so what is measured is the job itself. Every output is checked.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil

sys.path.append(str(Path(__file__).parents[1] / "stress"))

from job_harness import MODELS, Harness, expected_output, workers_of

COLUMNS = ("whole, s", "queries, s", "final write, s", "job, MiB", "workers, MiB")


def inputs(queries: int, shortest: int, longest: int) -> Iterator[list[int]]:
    rng = random.Random(0)
    return (rng.choices(range(1000), k=rng.randint(shortest, longest)) for _ in range(queries))


def peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark of resident memory, which no sampling can miss."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(first: dict[str, Any], second: dict[str, Any], queries: int, lengths: tuple[int, int]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        harness = Harness(Path(folder), first, second)
        harness.write_input(json.dumps({"input": tokens}) for tokens in inputs(queries, *lengths))
        started, job = time.monotonic(), harness.start()
        peaks: dict[int, float] = {}
        while job.poll() is None:
            for process in (job, *workers_of(job)):
                with suppress(OSError, IndexError):  # It has just ended.
                    peaks[process.pid] = peak_mib(process)
            time.sleep(0.05)
        seconds = time.monotonic() - started
        status, log = harness.finish(job)
        if status:
            raise click.ClickException(f"the job exited with {status}:\n{log}")
        for row, (record, tokens) in enumerate(zip(harness.records(), inputs(queries, *lengths), strict=True)):
            if record != {"id": row, "output": expected_output(tokens)}:
                raise click.ClickException(f"row {row} is wrong: {record}")
        report = harness.report()
    figures = (seconds, report["seconds"], report["write_seconds"], peaks.pop(job.pid), sum(peaks.values()))
    return dict(zip(COLUMNS, figures, strict=True))


def heading(varied: str) -> None:
    print(f"\n| {' | '.join([varied, *COLUMNS])} |\n{'|---' * (1 + len(COLUMNS))}|", flush=True)


def show(case: str, figures: dict[str, float]) -> None:
    print(f"| {case} |", *(f"{figure:,.1f} |" for figure in figures.values()), flush=True)


@click.command(help=__doc__)
@click.option("--queries", multiple=True, default=(100_000, 300_000, 1_000_000), show_default=True)
@click.option("--steps", multiple=True, default=(200, 2_000), show_default=True, help="For the slow consumer.")
def main(queries: tuple[int, ...], steps: tuple[int, ...]) -> None:
    stage = {"slots": 512, "chunk": 4}
    heading("queries of 1 to 8 steps")
    for count in queries:
        show(f"{count:,}", measure(stage, stage, count, (1, 8)))

    producer, consumer = ({"model": f"{MODELS}:{name}", "slots": 64, "chunk": 16} for name in ("Widened", "Narrowed"))
    heading("steps of 64 queries")
    for length in steps:
        free = measure(producer, consumer, 64, (length, length))
        show(f"{length:,}", free)
        # The producer's step took no longer than the whole pipeline's.
        slowed = {**consumer, "args": {"step_seconds": 100 * free["queries, s"] / length}}
        show(f"{length:,}, consumer 100x slower", measure(producer, slowed, 64, (length, length)))


if __name__ == "__main__":
    main()
