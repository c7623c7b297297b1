"""Times the reference workload from file to file through the command line, beside the Python API.

A job's time runs from its first query in to the output file in its place and on the disk, as `report.json` gives it.
The API keeps only each query's last step, also beside the job that keeps them all.
Every output is checked against the API's, and the first few of those against the plain loop.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import baselines
import click
import numpy as np
import orjson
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


def disk_speed(folder: Path) -> float:
    """Bytes a second, synced."""
    block = os.urandom(2**22)

    def write() -> None:
        with (folder / "disk").open("wb") as file:
            file.writelines([block] * 128)
            file.flush()
            os.fsync(file.fileno())

    return 128 * len(block) / timed(write)[0]


def show_job(output: Path, queries: list[Tensor], expected: Tensor, api_seconds: float, keep: str, dtype: str) -> None:
    report = json.loads(output.with_name(f"{output.name}.job").joinpath("report.json").read_text())
    count, seconds = report["queries"], report["seconds"] + report["write_seconds"]
    found, wanted = last_steps(output, None if keep == "last" else list(map(len, queries[:count]))), expected[:count]
    error = float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    if not error <= TOLERANCE[dtype]:
        raise click.ClickException(f"{output.name}: an output is wrong, by {error:.1e}")
    size, stage = output.stat().st_size / 1e6, report["pipeline"]["stages"][0]
    ratio = f"{seconds / api_seconds:.2f}"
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
        print(f"| Python API | {full_queries:,} | {part_seconds:.2f} | | | | |")
        for case, job in jobs.items():
            (folder / case).touch()
            if job.wait():
                raise click.ClickException(f"the job exited with {job.returncode}")
            _, output, keep = CASES[case]
            show_job(folder / output, queries, expected, api_seconds if keep == "last" else part_seconds, keep, dtype)
        print(f"\nThe disk writes {disk_speed(folder) / 1e6:,.0f} MB/s.")


if __name__ == "__main__":
    main()
