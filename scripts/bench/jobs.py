"""How a job's time and memory grow: with its queries, files, carried columns and output, and behind a slow consumer.

The models cost almost nothing, so what is measured is the job itself. Every output is checked.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.append(str(Path(__file__).parents[1] / "stress"))

from job_harness import MODELS, Harness, expected_output, workers_of

COLUMNS = ("whole, s", "queries, s", "final write, s", "CPU, s", "job, MiB", "reader and writer, MiB", "workers, MiB")
STAGE = {"slots": 512, "chunk": 4}
PARTS = ("queries", "files", "columns", "floats", "consumer")


def inputs(queries: int, shortest: int, longest: int) -> Iterator[list[int]]:
    rng = random.Random(0)
    return (rng.choices(range(1000), k=rng.randint(shortest, longest)) for _ in range(queries))


def peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark of resident memory, which no sampling can miss."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def harness_of(first: dict[str, Any] = STAGE, second: dict[str, Any] = STAGE) -> Iterator[Harness]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder:
        yield Harness(Path(folder).absolute(), first, second)


def io_processes_of(job: psutil.Process) -> Iterator[psutil.Process]:
    for child in job.children():
        with suppress(psutil.Error):
            if "io_processes" in " ".join(child.cmdline()):
                yield child


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def measure(harness: Harness, *options: str, output: str = "out.jsonl") -> dict[str, float]:
    """`CPU, s` adds up the job, its reader and writer, and the workers. It leaves out their start-up."""
    started, job = time.monotonic(), harness.start("--overwrite", f"--set=output={output}", *options)
    peaks: list[dict[int, float]] = [{}, {}, {}]
    cpu: dict[int, float] = {}
    cpu_at_start, journal = 0.0, harness.folder / f"{output}.job/journal"
    while job.poll() is None:
        for peak, processes in zip(peaks, ([job], io_processes_of(job), workers_of(job)), strict=True):
            for process in processes:
                with suppress(psutil.Error, OSError, IndexError):  # It has just ended.
                    peak[process.pid], cpu[process.pid] = peak_mib(process), cpu_seconds(process)
        if not cpu_at_start and journal.exists():
            cpu_at_start = sum(cpu.values())
        time.sleep(0.05)
    seconds = time.monotonic() - started
    status, log = harness.finish(job)
    if status:
        raise click.ClickException(f"the job exited with {status}:\n{log}")
    report = json.loads((harness.folder / f"{output}.job/report.json").read_text())
    times = seconds, report["seconds"], report["write_seconds"], sum(cpu.values()) - cpu_at_start
    return dict(zip(COLUMNS, (*times, *(sum(peak.values()) for peak in peaks)), strict=True))


def check(records: Iterator[dict[str, Any]], expected: Iterator[dict[str, Any]]) -> None:
    for record, wanted in zip(records, expected, strict=True):
        if {name: record.get(name) for name in wanted} != wanted:
            raise click.ClickException(f"a record is wrong: {record}")


def one_file(queries: int, lengths: tuple[int, int], *stages: dict[str, Any]) -> dict[str, float]:
    with harness_of(*stages) as harness:
        harness.write_input(json.dumps({"input": tokens}) for tokens in inputs(queries, *lengths))
        figures = measure(harness)
        expected = map(expected_output, inputs(queries, *lengths))
        check(harness.records(), ({"id": row, "output": output} for row, output in enumerate(expected)))
    return figures


def many_files(queries: int, rows_a_file: int = 1000) -> dict[str, float]:
    with harness_of() as harness:
        (harness.folder / "data").mkdir()
        rest = inputs(queries, 1, 8)
        for number, some in enumerate(iter(lambda: list(islice(rest, rows_a_file)), [])):
            pq.write_table(pa.table({"input": some}), harness.folder / f"data/{number:05}.parquet")
        figures = measure(harness, "--set=input=data")
        ids = (f"{row // rows_a_file:05}.parquet#{row % rows_a_file}" for row in range(queries))
        expected = zip(ids, map(expected_output, inputs(queries, 1, 8)), strict=True)
        check(harness.records(), ({"id": name, "output": output} for name, output in expected))
    return figures


def carrying(queries: int, lengths: tuple[int, int], ending: str) -> None:
    """The same input, without and with its 20 other columns: integers, floats, text, and flags that are often null."""
    kinds: list[Callable[[int], Any]] = [
        int,
        lambda n: n / 7,
        lambda n: f"the text of row {n}",
        lambda n: n % 3 > 0 or None,
    ]
    names = [f"c{place}" for place in range(20)]
    rows = [
        {"input": tokens, **{name: kinds[place % 4](row + place) for place, name in enumerate(names)}}
        for row, tokens in enumerate(inputs(queries, *lengths))
    ]
    with harness_of() as harness:
        harness.write_input(map(json.dumps, rows))
        pq.write_table(pa.Table.from_pylist(rows), harness.folder / "in.parquet")
        for carried in ([], names):
            output = harness.folder / f"out.{ending}"
            figures = measure(harness, f"--set=input=in.{ending}", f"--set=columns={carried}", output=output.name)
            records = harness.records() if ending == "jsonl" else iter(pq.read_table(output).to_pylist())
            check(records, ({"output": expected_output(row["input"])} | {n: row[n] for n in carried} for row in rows))
            show(f"{ending}, {lengths[0]} to {lengths[1]} steps, {len(carried)} columns", figures)


def floats(queries: int) -> None:
    """Outputs shaped as those of the reference workload."""
    wide = {"slots": 512, "chunk": 16}
    with harness_of(wide, {**wide, "model": f"{MODELS}:Frames"}) as harness:
        harness.write_input(json.dumps({"input": tokens}) for tokens in inputs(queries, 100, 1000))
        figures = measure(harness, output="out.parquet")
        with pq.ParquetFile(path := harness.folder / "out.parquet") as file:
            cells = (cell for batch in file.iter_batches(64, columns=["output"]) for cell in batch["output"])
            for cell, tokens in zip(cells, inputs(queries, 100, 1000), strict=True):
                if (cell.values.flatten().to_numpy() != np.repeat(expected_output(tokens), 80) % 256).any():
                    raise click.ClickException("an output is wrong")
        size = path.stat().st_size / 1e6
    show(f"{size:,.0f} MB, {size / (figures['queries, s'] + figures['final write, s']):,.0f} MB/s", figures)


def heading(varied: str) -> None:
    print(f"\n| {' | '.join([varied, *COLUMNS])} |\n{'|---' * (1 + len(COLUMNS))}|", flush=True)


def show(case: str, figures: dict[str, float]) -> None:
    print(f"| {case} |", *(f"{figure:,.1f} |" for figure in figures.values()), flush=True)


@click.command(help=__doc__)
@click.option(
    "--queries",
    multiple=True,
    default=(100_000, 300_000, 1_000_000),
    show_default=True,
    help="The first sizes columns and floats.",
)
@click.option("--steps", multiple=True, default=(200, 2_000), show_default=True, help="For the slow consumer.")
@click.option("--only", default=",".join(PARTS), show_default=True)
def main(queries: tuple[int, ...], steps: tuple[int, ...], only: str) -> None:
    if "queries" in only:
        heading("queries of 1 to 8 steps")
        for count in queries:
            show(f"{count:,}", one_file(count, (1, 8)))
    if "files" in only:
        heading("the same, in Parquet files of 1,000")
        for count in queries:
            show(f"{count:,}", many_files(count))
    if "columns" in only:
        heading(f"{queries[0]:,} queries")
        for ending in ("parquet", "jsonl"):
            carrying(queries[0], (1, 8), ending)
    if "floats" in only:
        heading("80 floats a step, to Parquet")
        floats(queries[0] // 12)
    if "consumer" in only:
        producer, consumer = (
            {"model": f"{MODELS}:{name}", "slots": 64, "chunk": 16} for name in ("Widened", "Narrowed")
        )
        heading("steps of 64 queries")
        for length in steps:
            show(f"{length:,}", free := one_file(64, (length, length), producer, consumer))
            # The producer's step took no longer than the whole pipeline's.
            slowed = {**consumer, "args": {"step_seconds": 100 * free["queries, s"] / length}}
            show(f"{length:,}, consumer 100x slower", one_file(64, (length, length), producer, slowed))


if __name__ == "__main__":
    main()
