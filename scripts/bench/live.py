"""Times live streams with default settings: one step through two small stages, and many WebSockets at once."""

import asyncio
import multiprocessing
import queue
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import click
import hops
import numpy as np
import orjson
import psutil
import torch
import workloads
from baselines import eager
from timing import DEVICE, check, hardware
from torch import Tensor, nn

from stepline import Pipeline, Stage

sys.path.append(str(Path(__file__).parents[1] / "stress"))

from serve_harness import Served

SCRIPTS = Path(__file__).resolve().parent
STEPS, WARM_UP_STEPS, STEP_TARGET_US = 2000, 300, 500
RATE, WARM_UP_SECONDS, SOCKET_TARGET_MS = 50, 2, 20


def small_model(index: int, stamps: str | None = None) -> nn.Module:
    if stamps:
        hops.stamp(hops.WORKER, f"{stamps}/stage {index + 1}")
    torch.manual_seed(index)
    return nn.GRU(128, 64) if index else nn.LSTM(64, 128)


def round_trips(pipe: Pipeline, xs: Tensor, pause: float) -> tuple[np.ndarray, Tensor]:
    """Each step's start and end, and the outputs. A step is sent `pause` seconds after the last one has come back."""
    feed, times, outputs = queue.SimpleQueue[Any](), [], []
    stream = pipe.stream(x for (x,) in iter(feed.get, ()))
    for x in xs.numpy():
        start = time.perf_counter_ns()
        feed.put((x,))
        outputs.append(next(stream))
        times.append((start, time.perf_counter_ns()))
        if pause:
            time.sleep(pause)
    feed.put(())
    return np.array(times), torch.cat(outputs)


def one_stream(shows_hops: bool) -> None:
    first, second = small_model(0), small_model(1)
    with tempfile.TemporaryDirectory() as folder:
        if shows_hops:
            hops.stamp(hops.CALLER, f"{folder}/caller")
        args = {"stamps": folder} if shows_hops else {}
        with Pipeline([Stage(f"{SCRIPTS}/live.py:small_model", args={"index": i, **args}) for i in (0, 1)]) as pipe:
            round_trips(pipe, torch.randn(WARM_UP_STEPS, 64), 0)
            print("slots and chunk:", *((stage.slots, stage.chunk) for stage in pipe.report().stages))
            for name, steps, pause in (("back to back", STEPS, 0), (f"{RATE} a second", RATE, 1 / RATE)):
                times, outputs = round_trips(pipe, xs := torch.randn(steps, 64), pause)
                check("live", [outputs], [second(first(xs)[0])[0]], "float32")
                median, tail = np.percentile(np.diff(times) / 1e3, [50, 99])
                print(f"one stream, {name}: median {median:.0f} us (target {STEP_TARGET_US}), p99 {tail:.0f} us")
                if shows_hops:
                    hops.show(Path(folder), times)


async def _call(session: aiohttp.ClientSession, url: str, tokens: list[int], begins: float) -> tuple[Any, Any]:
    """Send a token at each tick, answered or not. A step's time counts from its tick, even if it was sent late."""
    ticks, answered, texts = begins + np.arange(len(tokens)) / RATE, [], []

    async def speak() -> None:
        for tick, token in zip(ticks.tolist(), tokens, strict=True):
            await asyncio.sleep(tick - time.monotonic())
            await socket.send_str(f'{{"input":[{token}]}}')
        await socket.send_str('{"end":true}')

    async with session.ws_connect(url) as socket:
        speaking = asyncio.create_task(speak())
        async for message in socket:
            answered.append(time.monotonic())
            texts.append(message.data)
        await speaking
    return ticks, list(zip(answered, texts, strict=True))


def _client(url: str, calls: list[tuple[list[int], float]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each call, the seconds that each step took, and the outputs."""

    async def run() -> list[Any]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(_call(session, url, *call) for call in calls))

    results = []
    for ticks, messages in asyncio.run(run()):
        *answers, (_, last) = [(when, orjson.loads(text)) for when, text in messages]
        if not last.get("done"):
            raise click.ClickException(f"a stream ended with {last}")
        times, steps = zip(*((when, step) for when, answer in answers for step in answer["steps"]), strict=True)
        results.append((np.array(times) - ticks, np.array(steps, np.float32)))
    return results


def many_streams(streams: int, seconds: int, clients: int, width: int) -> None:
    length = RATE * (WARM_UP_SECONDS + seconds)
    queries, shape = workloads.token_queries(streams, length, length), {"layers": [3, 3], "width": width}
    stages = [{"model": f"{SCRIPTS}/workloads.py:link", "args": {"index": i, "cell": "lstm", **shape}} for i in (0, 1)]
    stages[0]["takes"] = "int64"
    with (
        tempfile.TemporaryDirectory() as folder,
        Served(Path(folder), {"stages": stages}) as server,
        ProcessPoolExecutor(clients, multiprocessing.get_context("fork")) as pool,
    ):
        pool.submit(int).result()  # It forks now, before this process starts CUDA.
        expected = eager([model.to(DEVICE) for model in workloads.chain(width=width)], queries, streams)
        server.wait_for("Ready")
        begins = time.monotonic() + 0.5 + np.random.default_rng(0).random(streams) / RATE
        calls = [(query.tolist(), start) for query, start in zip(queries, begins.tolist(), strict=True)]
        shares = [pool.submit(_client, f"{server.url}/stream", calls[i::clients]) for i in range(clients)]
        processes = [server.process, *server.process.children(recursive=True)]
        before, after = (_cpu_seconds(processes, begins[0] + WARM_UP_SECONDS + passed) for passed in (0, seconds))
        results = [shares[i % clients].result()[i // clients] for i in range(streams)]
        server.process.terminate()
        server.process.wait()
    check("sockets", [torch.from_numpy(outputs) for _, outputs in results], expected, "float32")
    times = 1e3 * np.array([times for times, _ in results]).reshape(streams, -1, RATE)
    median, tail = np.percentile(times[:, WARM_UP_SECONDS:], [50, 99])
    print(f"{streams} WebSockets, {RATE} steps a second: median {median:.1f} ms, ", end="")
    print(f"p99 {tail:.1f} ms (target {SOCKET_TARGET_MS})")
    print("  p99 of each second, with the warm-up:", np.percentile(times, 99, (0, 2)).round(1))
    used = 1e6 * (after - before) / (streams * RATE * seconds)
    print("  CPU us a step, in the server and then its busy children:", used[used >= 1].round())


def _cpu_seconds(processes: Sequence[psutil.Process], moment: float) -> np.ndarray:
    time.sleep(max(0, moment - time.monotonic()))
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(["sockets", "step"]))
@click.option("--hops", "shows_hops", is_flag=True, help="Show where one step's time goes. It adds some microseconds.")
@click.option("--streams", default=200, show_default=True)
@click.option("--seconds", default=4, show_default=True, help="Of the WebSockets, after the warm-up.")
@click.option("--clients", default=4, show_default=True, help="Processes that share the WebSockets.")
@click.option("--width", default=1024, show_default=True, help="Of the reference models. A CPU needs less.")
def main(cases: Sequence[str], shows_hops: bool, streams: int, seconds: int, clients: int, width: int) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    if not cases or "sockets" in cases:
        many_streams(streams, seconds, clients, width)
    if not cases or "step" in cases:
        one_stream(shows_hops)
    print(hardware())


if __name__ == "__main__":
    main()
