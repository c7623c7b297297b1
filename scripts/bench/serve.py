"""The same chain served by stepline and by mosec (`pip install mosec`), to clients that never pause.

On a GPU it is the reference workload in bfloat16, with both servers under MPS. On a CPU it is a small chain in float32.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import numpy as np
import orjson
import psutil
import serve_load
import torch
from baselines import eager
from timing import DEVICE, check, hardware, share_mps, verdict
from workloads import chain, token_queries

sys.path.append(str(Path(__file__).parents[1] / "stress"))

from serve_harness import Served

SCRIPTS = Path(__file__).resolve().parent
CHECKED, TARGET = 32, 2


@dataclass(frozen=True)
class Setup:
    layers: tuple[int, int]
    width: int
    dtype: str
    lengths: tuple[int, int]
    queries: int
    processes: int
    """That the clients are spread over."""
    warm_up: float
    seconds: float
    loads: Mapping[int, Sequence[str]]
    """Numbers of clients, each with the layouts of mosec that suit it."""


# `graphs2:128` is two workers on the GPU, each with batches of up to 128.
_GPU_LOADS = {64: ["graphs1:64", "graphs2:32"], 256: ["graphs1:256", "graphs1:128", "graphs2:128"]}
_CPU_LOADS = {64: ["replicas:32", "stages:32", "threads:64", "compiled:32"]}
SETUPS = {
    "cuda": Setup((3, 3), 1024, "bfloat16", (100, 1000), 4096, 4, 0.7, 1.6, _GPU_LOADS),
    "cpu": Setup((2, 2), 256, "float32", (30, 300), 1024, 1, 3, 20, _CPU_LOADS),
    "tiny": Setup((1, 1), 16, "bfloat16", (3, 100), 256, 2, 0.8, 2, {8: ["graphs1:8"], 80: ["graphs2:40"]}),
}


class Load:
    def __init__(self, setup: Setup, pool: ProcessPoolExecutor) -> None:
        self._setup, self._pool = setup, pool
        queries = token_queries(setup.queries, *setup.lengths)
        self._lengths = np.array([len(query) for query in queries])
        bodies = [orjson.dumps({"input": query.tolist()}) for query in queries]
        self._queries = [serve_load.Query(number, body, number < CHECKED) for number, body in enumerate(bodies)]
        models = [model.to(DEVICE, getattr(torch, setup.dtype)) for model in chain(setup.layers, setup.width)]
        self._expected = eager(models, queries[:CHECKED], CHECKED)
        self.results: dict[int, dict[str, tuple[float, float]]] = {clients: {} for clients in setup.loads}
        """Each row's queries a second, and its 99th percentile."""

    def measure(self, clients: int, name: str, url: str) -> None:
        setup, share = self._setup, clients // self._setup.processes
        if "compiled" in name:  # The first batches may still be compiling.
            serve_load.apply(url, self._queries, clients, 0, time.monotonic() + 0.1)
        opens = time.monotonic() + setup.warm_up
        closes = opens + setup.seconds
        running = [
            self._pool.submit(serve_load.apply, url, self._queries[i :: setup.processes], share, opens, closes)
            for i in range(setup.processes)
        ]
        before, after = _cpu_seconds(opens), _cpu_seconds(closes)
        answers = [each.result() for each in running]
        numbers, outputs = zip(*(each for part in answers for each in part.outputs), strict=True)
        check(name, [*map(torch.from_numpy, outputs)], [self._expected[number] for number in numbers], setup.dtype)
        numbers, first, last = np.array([each for part in answers for each in part.timed]).T
        rate, steps = len(last) / setup.seconds, self._lengths[numbers.astype(int)].sum() / setup.seconds
        times = [*np.percentile(last, [50, 99]), *np.percentile(first, [50, 99])]
        self.results[clients][name] = rate, times[1]
        used = [after[pid] - before[pid] for pid in after.keys() & before.keys()]
        busiest = " ".join(f"{each / setup.seconds:.2f}" for each in sorted(used, reverse=True)[: os.cpu_count()])
        figures = f"{rate:10.1f}{steps:10,.0f}" + "".join(f"{1e3 * seconds:10.0f}" for seconds in times)
        print(f"{clients:<8}{name:22}{figures}{1e3 * sum(used) / len(last):10.2f}  {busiest}", flush=True)


def _cpu_seconds(moment: float) -> dict[int, float]:
    """Used until then by each process of the clients and the servers."""
    time.sleep(max(0, moment - time.monotonic()))
    seconds = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def stepline(setup: Setup, folder: Path, overrides: Sequence[str], compiled: bool = False) -> Served:
    source = "serve_models.py:compiled_link" if compiled else "workloads.py:link"
    stage = {"model": f"{SCRIPTS}/{source}", "dtype": setup.dtype, "fuse": "off" if compiled else "auto"}
    shape = {"layers": setup.layers, "width": setup.width, "cell": "lstm"}
    stages: list[dict[str, Any]] = [{**stage, "args": {"index": index, **shape}} for index in range(2)]
    stages[0]["takes"] = "int64"
    return Served(folder, {"stages": stages}, *(f"--set={each}" for each in overrides))


class Mosec:
    """Starts at once. `urls` waits until it is ready."""

    def __init__(self, setup: Setup, peers: Sequence[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port, self._peers = free.getsockname()[1], peers
        options = ["--address=127.0.0.1", f"--port={self._port}", "--timeout=600000", "--log-level=error"]
        wanted = json.dumps({"peers": peers, "layers": setup.layers, "width": setup.width})
        self._process = subprocess.Popen(
            [sys.executable, SCRIPTS / "serve_peer.py", *options, "--capacity=65536"],
            env={**os.environ, "PEERS": wanted, "PYTHONWARNINGS": "ignore"},
            stdout=subprocess.PIPE,
        )

    def urls(self) -> dict[str, str]:
        lines = self._process.stdout
        # A worker prints its line in two writes, so those of two workers may be mixed.
        waiting = int(next(lines))
        while waiting:
            if not (line := lines.readline()):
                raise click.ClickException("mosec did not start, as shown above")
            waiting -= line.count(b"ready")
        time.sleep(0.5)  # The last worker has yet to connect.
        return {peer: f"http://127.0.0.1:{self._port}/{peer.replace(':', '/')}" for peer in self._peers}

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()


def _side_by_side(setup: Setup, folder: Path, overrides: Sequence[str], pool: ProcessPoolExecutor) -> Load:
    """Starting takes most of the time, so the servers do it together. An idle one uses neither GPU nor CPU."""
    layouts = list(dict.fromkeys(layout for peers in setup.loads.values() for layout in peers))
    with closing(Mosec(setup, layouts)) as peer, stepline(setup, folder, overrides) as server:
        load, urls = Load(setup, pool), peer.urls()
        server.wait_for("Ready")
        for clients, peers in setup.loads.items():
            for path in ("/run", "/stream") if clients == max(setup.loads) else ("/run",):
                load.measure(clients, f"stepline {path}", server.url + path)
            for layout in peers:
                load.measure(clients, f"mosec {layout}", urls[layout])
    return load


def _in_turn(setup: Setup, folder: Path, overrides: Sequence[str], pool: ProcessPoolExecutor) -> Load:
    load, ((clients, peers),) = Load(setup, pool), setup.loads.items()
    for compiled, paths in (False, {"/run": "/run", "/stream": "/stream"}), (True, {"compiled": "/run"}):
        with stepline(setup, folder, overrides, compiled) as server:
            server.wait_for("Ready")
            for name, path in paths.items():
                load.measure(clients, f"stepline {name}", server.url + path)
    for layout in peers:
        with closing(Mosec(setup, [layout])) as peer:
            load.measure(clients, f"mosec {layout}", peer.urls()[layout])
    return load


@click.command(help=__doc__)
@click.option("--tiny", is_flag=True, help="Try the GPU's method, at a size for a CPU.")
@click.option("--clients", type=int, help="Only this many.")
@click.option("--processes", type=int, help="That the clients are spread over.")
@click.option("--seconds", type=float, help="For each row.")
@click.option("--lengths", type=(int, int), help="A query's fewest and most steps.")
@click.option("--peer", "peers", multiple=True, metavar="LAYOUT:BATCH")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting of stepline's.")
def main(tiny: bool, clients: int | None, peers: Sequence[str], overrides: Sequence[str], **options: Any) -> None:
    setup = replace(SETUPS["tiny" if tiny else DEVICE], **{name: value for name, value in options.items() if value})
    if clients or peers:
        most = max(setup.loads)
        setup = replace(setup, loads={clients or most: peers or setup.loads.get(clients, setup.loads[most])})
    header = "queries/s", "steps/s", "p50 ms", "p99 ms", "first p50", "first p99", "CPU ms"
    print(f"{'clients':30}" + "".join(f"{title:>10}" for title in header), " cores used, by process", flush=True)
    with ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(setup.processes, get_context("fork")))
        pool.submit(int).result()  # They fork now, before this process has threads or a CUDA context.
        share_mps(stack, folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        load = (_in_turn if DEVICE == "cpu" and not tiny else _side_by_side)(setup, folder, overrides, pool)
    print(hardware())
    for count, rows in load.results.items():
        (rate, tail), best = rows["stepline /run"], max((name for name in rows if "mosec" in name), key=rows.get)
        gain = verdict(rate / rows[best][0], TARGET if DEVICE == "cuda" else None)
        print(f"{count} clients, /run against {best}: {gain}, at {tail / rows[best][1]:.2f}x its 99th percentile")


if __name__ == "__main__":
    main()
