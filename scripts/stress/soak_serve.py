"""Many clients of every kind against one server, some of which hang up or read nothing.

It checks each answer, and the memory.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import aiohttp
import click
import openai
from job_harness import MODELS, expected_output
from serve_harness import Served, parse_metrics

LEAVING_SHARE = 0.1
OWN_KINDS = ["run", "run", "stream", "run", "live"]
OPENAI_KINDS = ["completion", "chat", "stopped", "completion", "chat"]
SILENT_EVERY, SILENT_SECONDS, SILENT_STEPS = 25, 80, 50_000


def spelled(steps: list[int]) -> str:
    return "".join(chr(0x4E00 + step) * 8 for step in steps)


class Client:
    """Each kind of request takes a record, and returns the answer as a record."""

    def __init__(
        self, session: aiohttp.ClientSession, api: openai.AsyncOpenAI | None, seed: int, counts: Counter[str]
    ) -> None:
        """Without `api`, the pipeline takes and gives steps."""
        self._session, self._api, self._random, self._counts = session, api, random.Random(seed), counts

    async def work(self, kind: str, deadline: float) -> None:
        while time.monotonic() < deadline:
            length = int(2000 ** self._random.random()) - 1
            tokens, query_id = self._random.choices(range(1000), k=length), self._random.getrandbits(48)
            leaves, output = self._random.random() < LEAVING_SHARE, expected_output(tokens)
            try:
                async with asyncio.timeout(self._random.uniform(0, 0.1) if leaves else 60):
                    answer = await getattr(self, kind)({"id": query_id, "input": tokens})
            except TimeoutError:
                self._counts["hung up" if leaves else "wrong"] += 1
            else:
                expected = {"id": query_id, "output": spelled(output) if self._api and kind != "live" else output}
                self._counts["right" if answer == expected else "wrong"] += 1

    async def read_nothing(self, deadline: float) -> None:
        """Ask for more than the sockets hold. After a minute of that, the server must have hung up."""
        while (left := deadline - time.monotonic()) > 0:
            create, stream = self._api.completions.with_streaming_response.create, self._random.random() < 0.5
            async with create(model="any", prompt=[1] * SILENT_STEPS, n=6, stream=stream) as response:
                await asyncio.sleep(seconds := min(left, self._random.choice([5, SILENT_SECONDS])))
                self._counts["read nothing"] += 1
                if seconds == SILENT_SECONDS and not stream:
                    try:
                        await response.read()
                        self._counts["wrong"] += 1
                    except Exception:  # The client's HTTP library has its own kinds.
                        self._counts["cut off"] += 1

    async def completion(self, record: dict) -> dict:
        answer = await self._api.completions.create(model="any", prompt=_words(record), n=2)
        first, second = (choice.text for choice in answer.choices)
        is_counted = answer.usage.total_tokens == 3 * len(record["input"])
        return {"id": record["id"], "output": first if first == second and is_counted else None}

    async def chat(self, record: dict, **options: object) -> dict:
        messages = [{"role": "user", "content": _words(record)}]
        async with await self._api.chat.completions.create(
            model="any", messages=messages, stream=True, **options
        ) as chunks:
            return {"id": record["id"], "output": "".join([chunk.choices[0].delta.content async for chunk in chunks])}

    async def stopped(self, record: dict) -> dict:
        """The stop string and what follows it are put back."""
        whole = spelled(expected_output(record["input"]))
        stop = whole[len(whole) // 2 :][:12] or "none"
        return {
            "id": record["id"],
            "output": (await self.chat(record, stop=stop))["output"] + "".join(whole.partition(stop)[1:]),
        }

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


def _words(record: dict) -> str:
    return " ".join(map(str, record["input"]))


def _joined(lines: list[dict]) -> dict:
    *pieces, last = lines
    if "done" not in last:
        return last
    steps = [y for piece in pieces for y in piece["steps"]]
    if "output" not in last:
        return {"id": last["id"], "output": steps}
    text = "".join(piece.get("text", "") for piece in pieces)
    return {"id": last["id"], "output": text if text == last["output"] == spelled(steps) else None}


async def soak(server: Served, clients: int, seconds: float, plain: bool) -> tuple[Counter[str], list[int], float]:
    """The counts, the memory at each thirtieth of the time, and the requests left open at the end."""
    counts, memory, deadline = Counter[str](), [], time.monotonic() + seconds
    kinds = OWN_KINDS if plain else OWN_KINDS * 2 + OPENAI_KINDS
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        api = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        async with api, asyncio.TaskGroup() as group:
            for seed in range(clients):
                client = Client(session, None if plain else api, seed, counts)
                is_silent = seed % SILENT_EVERY == SILENT_EVERY - 1 and not plain
                group.create_task(
                    client.read_nothing(deadline) if is_silent else client.work(kinds[seed % len(kinds)], deadline)
                )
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
@click.option("--plain", is_flag=True, help="Serve models without encode and decode, and so no OpenAI clients.")
def main(clients: int, seconds: float, growth: float, plain: bool) -> None:
    warnings.filterwarnings("ignore", "deprecated")
    stage = {"model": f"{MODELS}:{'Checksum' if plain else 'Spelled'}", "takes": "int64"}
    stage["compile"] = "on"  # A compiler in the background would count as growth.
    options = f"--max-streams={clients}", "--http-processes=2"
    with (
        tempfile.TemporaryDirectory() as folder,
        Served(Path(folder), {"stages": [stage, {**stage, "via": "steps"}]}, *options) as server,
    ):
        server.wait_for("Ready")
        counts, memory, left_open = asyncio.run(soak(server, clients, seconds, plain))
        log = server.log
    third = len(memory) // 3
    middle, end = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    kinds = "right", "wrong", "hung up", "read nothing", "cut off"
    print(*(f"{counts[kind]:,} {kind}," for kind in kinds), f"{left_open:.0f} left open")
    print(f"MiB: {' '.join(str(each >> 20) for each in memory)}")
    print(f"The last third holds {end / middle - 1:+.1%} on the middle third.")
    if counts["wrong"] or not counts["right"] or left_open or end > middle * (1 + growth) or "Traceback" in log:
        raise click.ClickException(f"the soak failed. The server's log ends:\n{log[-3000:]}")


if __name__ == "__main__":
    main()
