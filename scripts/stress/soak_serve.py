"""Many clients of every kind against one server, some of which hang up. Checks each answer, and the memory."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import click
from job_harness import MODELS, expected_output
from serve_harness import Served, parse_metrics

LEAVING_SHARE = 0.1


class Client:
    def __init__(self, session: aiohttp.ClientSession, seed: int, counts: Counter[str]) -> None:
        self._session, self._random, self._counts = session, random.Random(seed), counts

    async def work(self, kind: str, deadline: float) -> None:
        while time.monotonic() < deadline:
            length = int(2000 ** self._random.random()) - 1
            tokens, query_id = self._random.choices(range(1000), k=length), self._random.getrandbits(48)
            leaves = self._random.random() < LEAVING_SHARE
            try:
                async with asyncio.timeout(self._random.uniform(0, 0.1) if leaves else 60):
                    answer = await getattr(self, kind)({"id": query_id, "input": tokens})
            except TimeoutError:
                self._counts["hung up" if leaves else "wrong"] += 1
            else:
                self._counts["right" if answer == {"id": query_id, "output": expected_output(tokens)} else "wrong"] += 1

    async def run(self, record: dict) -> dict:
        async with self._session.post("/run", json=record) as response:
            return await response.json()

    async def stream(self, record: dict) -> dict:
        async with self._session.post("/stream", json=record) as response:
            return _joined([json.loads(line) async for line in response.content])

    async def live(self, record: dict) -> dict:
        tokens, start = record["input"], 0
        async with self._session.ws_connect("/stream") as socket:
            await socket.send_json({"id": record["id"]})
            while start < len(tokens):
                end = start + self._random.randint(1, 200)
                await socket.send_json({"input": tokens[start:end]})
                start = end
            await socket.send_json({"end": True})
            return _joined([message.json() async for message in socket])


def _joined(lines: list[dict]) -> dict:
    *pieces, last = lines
    return {"id": last["id"], "output": [y for piece in pieces for y in piece["steps"]]} if "done" in last else last


async def soak(server: Served, clients: int, seconds: float) -> tuple[Counter[str], list[int], float]:
    """The counts, the memory at each thirtieth of the time, and the requests left open at the end."""
    counts, memory, deadline = Counter[str](), [], time.monotonic() + seconds
    kinds = ["run", "run", "stream", "run", "live"]
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        async with asyncio.TaskGroup() as group:
            for seed in range(clients):
                group.create_task(Client(session, seed, counts).work(kinds[seed % len(kinds)], deadline))
            while time.monotonic() < deadline - seconds / 30:
                await asyncio.sleep(seconds / 30)
                memory.append(await asyncio.to_thread(server.memory_bytes))
        await asyncio.sleep(0.5)
        async with session.get("/metrics") as response:
            return counts, memory, parse_metrics(await response.text())["stepline_open_requests"]


@click.command(help=__doc__)
@click.option("--clients", default=200, show_default=True)
@click.option("--seconds", default=300.0, show_default=True)
@click.option("--growth", default=0.03, show_default=True, help="The most by which memory may grow, as a share.")
def main(clients: int, seconds: float, growth: float) -> None:
    stage = {"model": f"{MODELS}:Checksum", "takes": "int64"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Served(Path(folder), {"stages": [stage, stage]}, f"--max-streams={clients}") as server,
    ):
        server.wait_for("Ready")
        counts, memory, left_open = asyncio.run(soak(server, clients, seconds))
        log = server.log
    third = len(memory) // 3
    middle, end = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    print(*(f"{counts[kind]:,} {kind}," for kind in ("right", "wrong", "hung up")), f"{left_open:.0f} left open")
    print(f"MiB: {' '.join(str(each >> 20) for each in memory)}")
    print(f"The last third holds {end / middle - 1:+.1%} on the middle third.")
    if counts["wrong"] or not counts["right"] or left_open or end > middle * (1 + growth) or "Traceback" in log:
        raise click.ClickException(f"the soak failed. The server's log ends:\n{log[-3000:]}")


if __name__ == "__main__":
    main()
