"""Times the reference workload from file to file through the command line, beside the Python API.

A job's time runs from its first query in to the output file in its place and on the disk, as `report.json` gives it.
Each job is compared with the API giving the same output in memory. The job that keeps every step has a second ratio, to
the API under `keep: last`. Below it stand the time that the disk alone takes for its bytes, how its files grew, and the
CPU time of its processes' threads.
Every output is checked against the API's, and the first few of those against the plain loop.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import baselines
import click
import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import workloads
from timing import DEVICE, TOLERANCE, check, hardware, timed
from torch import Tensor

from stepline import Pipeline

# The input, the output, and what the last stage keeps.
CASES = {
    "jsonl": ("in.jsonl", "last.jsonl", "last"),
    "parquet": ("in.parquet", "last.parquet", "last"),
    "full": ("part.parquet", "all.parquet", "all"),
}
PLAIN_QUERIES = 4


def model(index: int, width: int) -> workloads.Stack:
    """Jobs import torch side by side, and wait here for their turn on the device."""
    if gate := os.environ.get("BENCH_GATE"):
        Path(f"{gate}.reached").touch()
        while not Path(gate).exists():
            time.sleep(0.05)
    return workloads.chain(width=width)[index]


def write_inputs(folder: Path, queries: list[Tensor], part: int) -> None:
    arrays = [query.numpy() for query in queries]
    option = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    with (folder / "in.jsonl").open("wb") as file:
        file.writelines(orjson.dumps({"id": row, "input": array}, option=option) for row, array in enumerate(arrays))
    table = pa.table({"id": range(len(arrays)), "input": arrays})
    pq.write_table(table, folder / "in.parquet")
    pq.write_table(table[:part], folder / "part.parquet")


@contextmanager
def waiting_job(config: Path, case: str) -> Iterator[subprocess.Popen[bytes]]:
    source, output, keep = CASES[case]
    options = ["-i", source, "-o", output, f"--set=stages.1.keep={keep}"]
    command = [sys.executable, "-m", "stepline", "run", config, *options]
    environment = {**os.environ, "BENCH_GATE": str(config.parent / case)}
    with subprocess.Popen(command, cwd=config.parent, env=environment, stdout=subprocess.DEVNULL) as job:
        try:
            yield job
        finally:
            job.terminate()


def last_steps(path: Path, lengths: list[int] | None) -> Tensor:
    """Each record's last step. `lengths` are those that whole outputs must have."""
    if path.suffix == ".jsonl":
        records = list(map(orjson.loads, path.read_bytes().splitlines()))
        ids, steps = [record["id"] for record in records], np.array([record["output"] for record in records])
    else:
        table = pq.read_table(path)
        ids, outputs = table["id"].to_pylist(), table["output"]
        if lengths and [len(cell) for cell in outputs] != lengths:
            raise click.ClickException(f"{path.name}: an output has the wrong length")
        steps = np.stack([(cell[-1] if lengths else cell).values.to_numpy() for cell in outputs])
    if ids != list(range(len(ids))):
        raise click.ClickException(f"{path.name}: the records are out of order")
    return torch.from_numpy(steps).float()


def plain_loop(queries: list[Tensor], width: int) -> list[Tensor]:
    """Each query's last step."""
    models = [each.to(DEVICE) for each in workloads.chain(width=width)]
    return [output[-1] for output in baselines.eager(models, queries, len(queries))]


def disk_seconds(folder: Path, *sizes: int) -> float:
    """The time to write files of these sizes side by side, each synced while it is written."""
    block = os.urandom(2**22)

    def write(number: int, size: int) -> None:
        with (folder / f"disk{number}").open("wb", buffering=0) as file, ThreadPoolExecutor(1) as syncer:
            syncing = syncer.submit(int)
            for _ in range(0, size, len(block)):
                file.write(block)
                syncing = syncer.submit(os.fdatasync, file.fileno()) if syncing.done() else syncing
            os.fsync(file.fileno())

    with ThreadPoolExecutor() as threads:
        seconds = timed(lambda: list(threads.map(write, range(len(sizes)), sizes)))[0]
    for path in folder.glob("disk*"):
        path.unlink()
    return seconds


def watch(job: subprocess.Popen[bytes], output: Path) -> tuple[list[tuple[float, int, int]], list[list[float]]]:
    """Until the output is in place: the time and the sizes of the journal and the output, and each thread's CPU time.

    The threads are those of the job, its reader and its writer.
    """
    journal, part = (output.with_name(f"{output.name}.job") / name for name in ("journal", f"{output.name}.part"))
    processes, sizes, cpu = [], [], defaultdict[tuple[int, int], list[float]](list)
    while job.poll() is None and not journal.exists():
        time.sleep(0.005)
    began = time.perf_counter()
    with suppress(psutil.Error):
        main = psutil.Process(job.pid)
        processes = [main, *(child for child in main.children() if "io_processes" in " ".join(child.cmdline()))]
    while job.poll() is None and not output.exists():
        with suppress(OSError):
            sizes.append((time.perf_counter() - began, journal.stat().st_size, part.stat().st_size))
        for process in processes:
            with suppress(psutil.Error):
                for thread in process.threads():
                    cpu[process.pid, thread.id].append(thread.user_time + thread.system_time)
        time.sleep(0.05)
    return sizes, [[t[-1] - t[0] for (pid, _), t in cpu.items() if pid == process.pid] for process in processes]


def show_costs(output: Path, sizes: list[tuple[float, int, int]], threads: list[list[float]], journal: int) -> None:
    size = output.stat().st_size
    alone, both = disk_seconds(output.parent, size), disk_seconds(output.parent, size, journal)
    print(f"\nThe disk alone takes {alone:.2f} s for {output.name}, and {both:.2f} s with a journal beside it.")
    print("\n| Seconds | Journal, MB | Output, MB |\n|---|---|---|")
    for seconds, *each in sizes[:: max(1, len(sizes) // 20)]:
        print(f"| {seconds:.2f} |", *(f"{size / 1e6:,.0f} |" for size in each))
    print("\nCPU seconds of the busy threads, the main one first:")
    for name, times in zip(("job", "reader", "writer"), threads, strict=False):
        print(f"  {name}:", *(f"{each:.2f}" for place, each in enumerate(times) if each > 0.025 or not place))


def time_api(config: Path, queries: list[Tensor]) -> tuple[float, float, int]:
    """The seconds of a first run, as a job's is, and of a second one, and the bytes of the outputs."""
    with Pipeline.from_config(config) as pipe:
        first, outputs = timed(lambda: list(pipe.map(queries)))
        return first, timed(lambda: list(pipe.map(queries)))[0], sum(output.nbytes for output in outputs)


def show_job(output: Path, queries: list[Tensor], expected: Tensor, api: list[float], keep: str, dtype: str) -> None:
    report = json.loads(output.with_name(f"{output.name}.job").joinpath("report.json").read_text())
    count, seconds = report["queries"], report["seconds"] + report["write_seconds"]
    found, wanted = last_steps(output, None if keep == "last" else list(map(len, queries[:count]))), expected[:count]
    error = float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    if not error <= TOLERANCE[dtype]:
        raise click.ClickException(f"{output.name}: an output is wrong, by {error:.1e}")
    size, stage = output.stat().st_size / 1e6, report["pipeline"]["stages"][0]
    ratio = " / ".join(f"{seconds / each:.2f}" for each in api)
    facts = f"{size:,.0f} MB, {size / seconds:,.0f} MB/s; {stage['slots']} slots, chunk {stage['chunk']}"
    times = f"{seconds:.2f} | {report['write_seconds']:.2f} | {ratio}"
    print(f"| {output.name} | {count:,} | {times} | {error:.0e} | {facts} |")


@click.command(help=__doc__)
@click.option("--queries", "count", default=32768, show_default=True)
@click.option("--full-queries", default=8192, show_default=True, help="For the job that keeps every step.")
@click.option("--width", default=1024, show_default=True)
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--slots", default="auto", show_default=True)
@click.option("--chunk", default="auto", show_default=True)
@click.option("--only", default=",".join(CASES), show_default=True)
def main(count: int, full_queries: int, width: int, dtype: str, only: str, **sizes: str) -> None:
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(1)
    common: dict[str, Any] = {"model": f"{Path(__file__).resolve()}:model", "dtype": dtype}
    common |= {key: size if size == "auto" else int(size) for key, size in sizes.items()}
    stages = [
        {**common, "args": {"index": 0, "width": width}, "takes": "int64"},
        {**common, "args": {"index": 1, "width": width}, "keep": "last"},
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="."))).absolute()
        (config := folder / "job.yaml").write_text(json.dumps({"stages": stages}))
        (whole := folder / "all.yaml").write_text(json.dumps({"stages": [stages[0], {**stages[1], "keep": "all"}]}))
        queries = workloads.token_queries(count)
        write_inputs(folder, queries, full_queries)
        jobs = {case: stack.enter_context(waiting_job(config, case)) for case in only.split(",")}
        with Pipeline.from_config(config) as pipe:
            few = sorted(queries[:256], key=len)[:PLAIN_QUERIES]
            check("the API", list(pipe.map(few)), plain_loop(few, width), dtype)
            while any(job.poll() is None and not (folder / f"{case}.reached").exists() for case, job in jobs.items()):
                time.sleep(0.05)
            api_seconds, outputs = timed(lambda: list(pipe.map(queries)))
            part_seconds = timed(lambda: list(pipe.map(queries[:full_queries])))[0]
            stage = pipe.report().stages[0]
        expected = torch.stack(outputs).float()
        print(f"{hardware()}, {dtype}\n\n| Run | Queries | Seconds | After the last result | x API | Error | |")
        chosen = f"{stage.slots} slots, chunk {stage.chunk}"
        print(f"{'|---' * 7}|\n| Python API | {count:,} | {api_seconds:.2f} | | | | {chosen} |")
        print(f"| Python API, second run | {full_queries:,} | {part_seconds:.2f} | | | | |")
        if "full" in jobs:
            *full_seconds, journal_bytes = time_api(whole, queries[:full_queries])
            for run, seconds in zip(("first", "second"), full_seconds, strict=True):
                print(f"| Python API, every step, {run} run | {full_queries:,} | {seconds:.2f} | | | | |")
        for case, job in jobs.items():
            _, output, keep = CASES[case]
            (folder / case).touch()
            costs = watch(job, folder / output)
            if job.wait():
                raise click.ClickException(f"the job exited with {job.returncode}")
            seconds = [api_seconds] if keep == "last" else [min(full_seconds), part_seconds]
            show_job(folder / output, queries, expected, seconds, keep, dtype)
            if keep == "all":
                show_costs(folder / output, *costs, journal_bytes)


if __name__ == "__main__":
    main()
