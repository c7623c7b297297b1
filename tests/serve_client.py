"""Starting a server, and asking it things."""

import asyncio
import http.client
import json
import runpy
from pathlib import Path

import aiohttp

SCRIPTS = Path(__file__).parents[1] / "scripts" / "stress"
MODELS = Path(__file__).parent / "serve" / "serve_models.py"
_harness = runpy.run_path(str(SCRIPTS / "job_harness.py")) | runpy.run_path(str(SCRIPTS / "serve_harness.py"))
Served, parse_metrics, expected_output, wait_until, workers_of = (
    _harness[name] for name in ("Served", "parse_metrics", "expected_output", "wait_until", "workers_of")
)
GATED = {"model": f"{MODELS}:Gated", "device": "cpu", "slots": 2, "chunk": 4}
CHAIN = {"stages": [{**GATED, "name": "first", "takes": "int64", "max_input": 5000}, {**GATED, "name": "second"}]}


def send(server, path, body=None, **headers):
    """Returns the connection, without waiting for the answer. With a body, it is a POST."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def answer(connection):
    """The status, and the JSON; a stream's as a list of its lines."""
    with connection.getresponse() as response:
        text, kind = response.read().decode(), response.headers.get_content_type()
    connection.close()
    if kind == "application/x-ndjson":
        return response.status, [json.loads(line) for line in text.splitlines()]
    return response.status, json.loads(text) if kind == "application/json" else text


def ask(server, path, body=None, **headers):
    return answer(send(server, path, body, **headers))


def metric(server, name, **headers):
    return parse_metrics(ask(server, "/metrics", **headers)[1])[f"stepline_{name}"]


def talk(server, conversation, **headers):
    """Runs `conversation(connect)`, where `await connect()` opens a WebSocket."""

    async def run():
        async with aiohttp.ClientSession(server.url, headers=headers) as session, asyncio.timeout(60):
            return await conversation(lambda: session.ws_connect("/stream"))

    return asyncio.run(run())


def say(server, *messages, **headers):
    """All that a WebSocket answers to these messages."""

    async def conversation(connect):
        socket = await connect()
        for message in messages:
            await socket.send_str(message if isinstance(message, str) else json.dumps(message))
        return [reply.json() async for reply in socket]

    return talk(server, conversation, **headers)


def steps_of(lines):
    return [step for line in lines for step in line.get("steps", [])]
