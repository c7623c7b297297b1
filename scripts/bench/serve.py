"""The same chain served by stepline and by mosec (`pip install mosec`), on the CPU, to clients that never pause."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
import numpy as np
import orjson
import psutil
import torch
from baselines import eager
from safetensors.torch import save_file
from timing import check
from workloads import FEATURES, TOKENS, chain, token_queries

sys.path.append(str(Path(__file__).parents[1] / "stress"))

from serve_harness import Served

SCRIPTS = Path(__file__).resolve().parent
PEERS = ("replicas:32", "stages:32", "threads:64", "compiled:32")
WARM_UP_SECONDS = 3
QUERIES, CHECKED = 1024, 32


class Answer(NamedTuple):
    first: float
    last: float
    steps: int


class Load:
    def __init__(self, clients: int, seconds: float, lengths: tuple[int, int]) -> None:
        self._clients, self._seconds = clients, seconds
        self._queries = token_queries(QUERIES, *lengths)
        self._bodies = [orjson.dumps({"input": query.tolist()}) for query in self._queries]
        self._expected = eager(chain((2, 2), 256), self._queries[:CHECKED], CHECKED)

    def measure(self, name: str, url: str) -> None:
        answers, bodies, cpu_seconds = asyncio.run(self._apply(url))
        outputs = [_steps(body) for _, body in bodies]
        check(name, outputs, [self._expected[number] for number, _ in bodies], "float32")
        first, last, steps = np.array(answers).T
        times = [*np.percentile(last, [50, 99]), *np.percentile(first, [50, 99])]
        cost = f"{1e3 * cpu_seconds / len(answers):10.2f}"
        rates = len(answers) / self._seconds, steps.sum() / self._seconds
        print(
            f"{name:22}{rates[0]:10.1f}{rates[1]:10,.0f}" + "".join(f"{1e3 * t:10.0f}" for t in times) + cost,
            flush=True,
        )

    async def _apply(self, url: str) -> tuple[list[Answer], list[tuple[int, bytes]], float]:
        answers, bodies, sent = [], [], 0

        async def ask(number: int) -> tuple[float, bytes]:
            async with session.post(url, data=self._bodies[number]) as response:
                response.raise_for_status()
                start = await response.content.readany()
                return time.monotonic(), start + await response.content.read()

        async def client() -> None:
            nonlocal sent
            while (began := time.monotonic()) < closes:
                number, sent = sent % QUERIES, sent + 1
                first, body = await ask(number)
                if opens <= (now := time.monotonic()) < closes:
                    answers.append(Answer(first - began, now - began, len(self._queries[number])))
                # Parsing takes the servers' cores, so a share of the answers is kept and checked afterwards.
                if number < CHECKED:
                    bodies.append((number, body))

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**20) as session:
            await asyncio.gather(*map(ask, range(self._clients)))  # A peer may still be compiling.
            opens = time.monotonic() + WARM_UP_SECONDS
            closes = opens + self._seconds
            clients = (client() for _ in range(self._clients))
            before, after, *_ = await asyncio.gather(_cpu_seconds(opens), _cpu_seconds(closes), *clients)
        return answers, bodies, after - before


async def _cpu_seconds(moment: float) -> float:
    """Used until then by the clients, the server and its workers."""
    await asyncio.sleep(moment - time.monotonic())
    return sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(), *psutil.Process().children(recursive=True)))


def _steps(body: bytes) -> torch.Tensor:
    records = map(orjson.loads, body.splitlines())
    return torch.tensor([step for record in records for step in record.get("output", record.get("steps", []))])


@contextmanager
def stepline(overrides: tuple[str, ...], compiled: bool) -> Iterator[str]:
    stages = [{"takes": "int64", "args": {"tokens": TOKENS}}, {"args": {"outputs": FEATURES}}]
    source, fuse = ("serve_models.py:CompiledStack", "off") if compiled else ("workloads.py:Stack", "auto")
    with tempfile.TemporaryDirectory() as folder:
        for index, (stage, model) in enumerate(zip(stages, chain((2, 2), 256), strict=True)):
            save_file(model.state_dict(), Path(folder, f"{index}.safetensors"))
            stage.update(model=f"{SCRIPTS}/{source}", fuse=fuse, weights=f"{index}.safetensors", device="cpu")
            stage["args"].update(width=256, layers=2)
        with Served(Path(folder), {"stages": stages}, *(f"--set={each}" for each in overrides)) as server:
            server.wait_for("Ready")
            yield server.url


@contextmanager
def mosec(layout: str, batch: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--address=127.0.0.1", f"--port={port}", "--timeout=600000", "--log-level=error"]
    environment = {**os.environ, "LAYOUT": layout, "BATCH": batch, "PYTHONWARNINGS": "ignore"}
    with subprocess.Popen([sys.executable, SCRIPTS / "serve_peer.py", *options], env=environment) as server:
        try:
            while not _is_open(port):
                if server.poll() is not None:
                    raise click.ClickException("mosec did not start, as shown above")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@click.command(help=__doc__)
@click.option("--clients", default=64, show_default=True)
@click.option("--seconds", default=20.0, show_default=True, help="For each row.")
@click.option(
    "--lengths", type=(int, int), default=(30, 300), show_default=True, help="A query's fewest and most steps."
)
@click.option("--peer", "peers", multiple=True, default=PEERS, show_default=True, metavar="LAYOUT:BATCH")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting of stepline's.")
def main(clients: int, seconds: float, lengths: tuple[int, int], peers: list[str], overrides: tuple[str, ...]) -> None:
    load = Load(clients, seconds, lengths)
    header = "queries/s", "steps/s", "p50 ms", "p99 ms", "first p50", "first p99", "CPU ms"
    print(" " * 22 + "".join(f"{title:>10}" for title in header))
    with stepline(overrides, compiled=False) as url:
        load.measure("stepline /run", f"{url}/run")
        load.measure("stepline /stream", f"{url}/stream")
    with stepline(overrides, compiled=True) as url:
        load.measure("stepline compiled", f"{url}/run")
    for peer in peers:
        with mosec(*peer.split(":")) as url:
            load.measure(f"mosec {peer}", f"{url}/run")


if __name__ == "__main__":
    main()
