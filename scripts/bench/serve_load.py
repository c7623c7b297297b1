"""The serving benchmark's clients, which never pause. `apply` runs some of them in one process."""

import asyncio
import time
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import aiohttp
import numpy as np
import orjson


class Query(NamedTuple):
    number: int
    body: bytes
    is_checked: bool


class Answers(NamedTuple):
    timed: list[tuple[int, float, float]]
    """Each query's number, and the seconds to its first and last byte."""
    outputs: list[tuple[int, np.ndarray]]


def apply(url: str, queries: Sequence[Query], clients: int, opens: float, closes: float) -> Answers:
    """Ask from now on, and time the answers that arrive between two moments of `time.monotonic`."""
    timed, bodies, upcoming = [], [], cycle(queries)

    async def client(session: aiohttp.ClientSession) -> None:
        while (began := time.monotonic()) < closes:
            query, pieces, first = next(upcoming), [], 0.0
            async with session.post(url, data=query.body) as response:
                response.raise_for_status()
                while piece := await response.content.readany():
                    first = first or time.monotonic()
                    pieces.append(piece)
            if opens <= (now := time.monotonic()) < closes:
                timed.append((query.number, first - began, now - began))
            # Parsing takes the servers' cores, so a share of the answers is kept and checked afterwards.
            if query.is_checked:
                bodies.append((query.number, pieces))

    async def run() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**20) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(run())
    return Answers(timed, [(number, _steps(b"".join(pieces))) for number, pieces in bodies])


def _steps(body: bytes) -> np.ndarray:
    records = map(orjson.loads, body.splitlines())
    return np.array([step for record in records for step in record.get("output", record.get("steps", []))], np.float32)
