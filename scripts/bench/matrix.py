"""Times stepline beside its baselines on one GPU, row by row, and checks every timed output.

Each time runs from the first query in to the last result on the host. NAMES choose rows by the start of their names,
as in `reference-64 variety cpu`, and `large=0.25` runs a quarter of the queries. The rows are in
scripts/bench/matrix_rows.py.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import torch
from compiled_baseline import CompiledBaseline
from floors import Ceilings, measure_ceilings
from matrix_rows import BASELINES, ROWS, SCRIPTS, VARIETY_MEAN, Row
from matrix_runs import Bench
from timing import DEVICE, hardware, share_mps, verdict

# The workers that are started together. An MPS server takes 48 clients, and each holds over a gigabyte.
WAVE = 44 if DEVICE == "cuda" else 4


class Results:
    """The figures so far, saved after every row. Rows of an earlier run on the same hardware stay."""

    def __init__(self, path: Path) -> None:
        self._path, self.failed = path, []
        earlier = json.loads(path.read_text()) if path.exists() else {}
        self.rows = earlier["rows"] if earlier.get("hardware") == hardware() else {}

    def add(self, name: str, figures: dict[str, Any]) -> None:
        self.rows[name] = figures
        self._path.write_text(json.dumps({"hardware": hardware(), "rows": self.rows}, indent=1) + "\n")

    @contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        self.rows.pop(name, None)
        try:
            yield
        except Exception:
            self.failed.append(name)
            print(f"{name} FAILED\n{traceback.format_exc()}")


@contextmanager
def common_ground() -> Iterator[None]:
    """An empty cache unless the user names one, and one MPS daemon in place of one a pipeline.

    This process has its CUDA context by now, so the baselines run without MPS.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.dict(os.environ, {"STEPLINE_CACHE": str(folder / "cache"), **os.environ}))
        share_mps(stack, folder)
        yield


def waves(rows: Sequence[Row]) -> Iterator[list[Row]]:
    wave, workers = [], 0
    for row in rows:
        needed = row.stages * (1 + len(row.variants))
        if wave and (workers + needed > WAVE or row.host_bound != wave[-1].host_bound):
            yield wave
            wave, workers = [], 0
        wave.append(row)
        workers += needed
    yield wave


def run_wave(rows: Sequence[Row], ceilings: Ceilings | None, results: Results) -> None:
    """Start all the rows' pipelines side by side, and time nothing until the last is ready."""
    compiled = (
        {key: CompiledBaseline(row) for key, row in {_models_key(row): row for row in rows}.items()}
        if DEVICE == "cuda"
        else {}
    )
    benches = [Bench(row, compiled.get(_models_key(row))) for row in rows]
    pipes = [(bench, name) for bench in benches for name in bench.pipes]

    def start(bench: Bench, name: str) -> None:
        bench.pipes[name].__enter__()
        if not bench.has_defaults(name):  # The search for slots times wide batches, and needs an idle GPU too.
            bench.warm_up(name)

    with ThreadPoolExecutor(len(pipes)) as threads:
        try:
            since, starts = time.monotonic(), {pipe: threads.submit(start, *pipe) for pipe in pipes}
            for bench in benches:
                bench.load_models()
            wait(starts.values())
            for baseline in compiled.values():
                baseline.wait()
            print(f"\nStarted {len(pipes)} pipelines in {time.monotonic() - since:.0f} s")
            gc.freeze()  # Or every full collection would walk all the other rows' queries.
            for bench in benches:
                with results.surviving(bench.row.name):
                    for name in bench.pipes:
                        starts[bench, name].result()
                        if bench.has_defaults(name):
                            bench.warm_up(name)
                    results.add(bench.row.name, run_row(bench, ceilings))
                for pipe in bench.pipes.values():
                    threads.submit(pipe.close)  # The later rows need its memory.
        finally:
            list(threads.map(lambda pipe: pipe[0].pipes[pipe[1]].close(), pipes))
            for baseline in compiled.values():
                baseline.close()


def _models_key(row: Row) -> str:
    return repr((row.models(for_baseline=True)[1], row.dtype, row.tf32))


def run_row(bench: Bench, ceilings: Ceilings | None) -> dict[str, Any]:
    print(f"\n{bench.row.name}: {bench.row.label}")
    for name, run in bench.runs():
        error = "" if run["error"] is None else f"error {run['error']:.0e}; "
        print(f"  {name:30} {run['seconds']:7.3f} s  {error}{run['facts']}")
    figures = bench.figures(ceilings)
    for name, speedup in figures["speedups"].items():
        if name in bench.row.targets or name in BASELINES:
            print(f"  against {BASELINES.get(name, name)}: {verdict(speedup, bench.row.targets.get(name))}")
    if floor := figures.get("floor"):
        print(f"  takes {floor['distance']:.2f}x the floor of {floor['seconds']:.3f} s, set by {floor['limit']}")
    return figures


def sum_up_variety(results: Results) -> None:
    names = [row.name for row in ROWS if row.name.startswith("variety")]
    if all(name in results.rows for name in names):
        mean = statistics.geometric_mean(results.rows[name]["speedups"]["series"] for name in names)
        print(f"\nvariety: geometric mean against {BASELINES['series']}: {verdict(mean, VARIETY_MEAN)}")
        title = f"{len(names)} other shapes, geometric mean"
        results.add("variety", {"title": title, "speedups": {"series": mean}, "targets": {"series": VARIETY_MEAN}})


def run_script(name: str, small: bool) -> dict[str, Any]:
    (file, target, small_options), lines = SCRIPTS[name], []
    print(f"\n{name}: the target is {target}")
    command = [sys.executable, "-u", str(Path(__file__).with_name(file)), *(small_options.split() if small else ())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        for line in script.stdout:
            print(f"  {line}", end="")
            lines.append(line.rstrip())
    if script.returncode:
        raise subprocess.CalledProcessError(script.returncode, command)
    return {"target": target, "printed": lines}


def choose(names: Sequence[str]) -> dict[str, float]:
    """Each chosen row's share of its queries, in the order given. Of two shares for a row, the later one holds."""
    known, shares = [*(row.name for row in ROWS), *SCRIPTS], {}
    for name in names or [""]:
        start, _, share = name.partition("=")
        matches = [each for each in known if each.startswith(start)]
        if not matches:
            raise click.UsageError(f"no row's name starts with {start}; the rows are {', '.join(known)}")
        shares.update(dict.fromkeys(matches, click.FloatRange(0.05, 1).convert(share or 1, None, None)))
    return shares


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--out", default="matrix.json", type=Path, show_default=True, help="Where the figures go.")
@click.option("--small", is_flag=True, help="Sizes that a CPU can run, to try the script.")
def main(names: tuple[str, ...], out: Path, small: bool) -> None:
    chosen = choose(names)
    rows = [
        row.shrunk() if small else replace(row, queries=round(share * row.queries))
        for name, share in chosen.items()
        for row in ROWS
        if row.name == name
    ]
    if rows and DEVICE == "cpu" and not small:
        raise click.UsageError(f"{rows[0].name} needs a GPU; without one, name the row cpu, or pass --small")
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    results = Results(out)
    print(hardware())
    if rows:
        ceilings = measure_ceilings() if DEVICE == "cuda" else None
        if ceilings:
            print(f"{ceilings.flops / 1e12:.0f} TFLOP/s in bfloat16, {ceilings.bytes_per_second / 1e12:.2f} TB/s")
        with common_ground():
            for wave in waves(rows):
                run_wave(wave, ceilings, results)
        sum_up_variety(results)
    for name in SCRIPTS:
        if name in chosen:
            with results.surviving(name):
                results.add(name, run_script(name, small))
    if results.failed:
        raise click.ClickException(f"these rows failed: {', '.join(results.failed)}")


if __name__ == "__main__":
    main()
