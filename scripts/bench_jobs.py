"""How a job's time and memory grow: with the number of queries, and behind a slow consumer.

The models cost almost nothing, so what is measured is the job itself. Every output is checked.
"""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil
from job_harness import Harness, expected_output, workers_of

PRODUCER_STEP_SECONDS = 0.00002


def inputs(queries: int, shortest: int, longest: int) -> Iterator[list[int]]:
    rng = random.Random(0)
    return (rng.choices(range(1000), k=rng.randint(shortest, longest)) for _ in range(queries))


def peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark of resident memory, which no sampling can miss."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(first: dict[str, Any], second: dict[str, Any], queries: int, lengths: tuple[int, int]) -> str:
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
    cells = [seconds, report["seconds"], report["write_seconds"], 1e6 * report["seconds"] / queries]
    cells += [peaks.pop(job.pid), sum(peaks.values())]
    return "".join(f" {cell:,.1f} |" for cell in cells)


def heading(varied: str) -> None:
    print(f"\n| {varied} | whole, s | queries, s | final write, s | µs a query | job, MiB | workers, MiB |")
    print("|---" * 7 + "|", flush=True)


@click.command(help=__doc__)
@click.option("--queries", multiple=True, default=(100_000, 300_000, 1_000_000), show_default=True)
@click.option("--steps", multiple=True, default=(1_000, 10_000), show_default=True, help="For the slow consumer.")
def main(queries: tuple[int, ...], steps: tuple[int, ...]) -> None:
    stage = {"slots": 512, "chunk": 4}
    heading("queries of 1 to 8 steps")
    for count in queries:
        print(f"| {count:,} |{measure(stage, stage, count, (1, 8))}", flush=True)

    # The first stage's step takes about PRODUCER_STEP_SECONDS as it stands.
    fast = {"slots": 64, "chunk": 16}
    slow = {**fast, "args": {"step_seconds": 100 * PRODUCER_STEP_SECONDS}}
    heading("steps of 64 queries")
    for length in steps:
        for name, consumer in (("equal", fast), ("100x slower", slow)):
            print(f"| {length:,}, consumer {name} |{measure(fast, consumer, 64, (length, length))}", flush=True)


if __name__ == "__main__":
    main()
