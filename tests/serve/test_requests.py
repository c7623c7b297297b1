"""One running server, and what it answers."""

import gzip
import json
import random
from contextlib import contextmanager

import aiohttp
import pytest
from serve_client import CHAIN, Served, answer, ask, expected_output, metric, say, send, steps_of, talk, wait_until

from stepline.formats.records import MAX_RECORD_BYTES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def running(folder):
    with Served(folder, CHAIN, "--max-streams=2", "--http-processes=1") as server:
        server.wait_for("Ready")
        yield server


@pytest.fixture
def server(running):
    """Whatever a test does, it leaves no request open, and the server well."""
    yield running
    assert wait_until(lambda: metric(running, "open_requests") == 0, 30)
    assert ask(running, "/run", {"id": 0, "input": [1, 2]}) == (200, {"id": 0, "output": expected_output([1, 2])})
    assert metric(running, "restarts_total") == 0
    assert "Traceback" not in running.log


@contextmanager
def held(folder):
    (gate := folder / "hold-steps").touch()
    try:
        yield
    finally:
        gate.unlink()


def test_concurrent_clients_each_get_their_own_answer(server):
    generator = random.Random(0)
    inputs = [generator.choices(range(1000), k=generator.randrange(60)) for _ in range(40)]
    steps = metric(server, 'steps_total{index="1",stage="second"}')
    runs = [send(server, "/run", {"id": "same", "input": tokens}) for tokens in inputs]
    streams = [send(server, "/stream", {"id": 2**70, "input": tokens}) for tokens in inputs]
    for tokens, run, stream in zip(inputs, runs, streams, strict=True):
        assert answer(run) == (200, {"id": "same", "output": expected_output(tokens)})
        status, lines = answer(stream)
        assert (status, steps_of(lines), lines[-1]) == (200, expected_output(tokens), {"id": 2**70, "done": True})
        assert len(lines) > len(tokens) / 4
    steps += 2 * sum(map(len, inputs))
    assert wait_until(lambda: metric(server, 'steps_total{index="1",stage="second"}') >= steps, 30)


def test_a_body_may_be_chunked_or_compressed(server):
    expected = 200, {"id": None, "output": expected_output([5, 6])}
    body = b'{"id": null,\n "input": [5, 6]}'
    assert ask(server, "/run", iter([body[:9], body[9:]])) == expected
    assert ask(server, "/run", gzip.compress(body), Content_Encoding="gzip") == expected


@pytest.mark.parametrize("path", ["/run", "/stream"])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"input": [1', 400, "not valid JSON"),
        (b'{"input": "\xff"}', 400, "not UTF-8"),
        (b"[1, 2]", 400, "a record is an object"),
        ({"inputs": [1]}, 400, "no field is called 'input'"),
        ({"input": None}, 400, "input is null"),
        ({"input": [1], "id": "x" * 2000}, 400, "the id is longer"),
        (b'{"input": [1], "id": %b}' % (b"[" * 1020 + b"]" * 1020), 400, "the id is longer"),
        (b'{"input": %b}' % (b"[" * 5000 + b"]" * 5000), 400, "nested too deeply"),
        (b'{"input": %b}' % (b"[" * 64 + b"1, 2" + b"]" * 64), 422, "nested 64 deep"),
        ({"input": [1.5]}, 422, "first: the input holds 1.5"),
        ({"input": [[1], [2, 3]]}, 422, "differ in shape"),
        ({"input": "words"}, 422, "is not numbers"),
        ({"input": [2000]}, 500, "first: ValueError: poisoned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_query_gets_the_cause_and_whose_fault_it_is(server, path, body, status, cause):
    found, record = ask(server, path, body)
    assert (found, cause in record["error"]) == (status, True), record


def test_an_input_over_max_input_is_the_clients_fault(server):
    status, record = ask(server, "/run", {"id": 3, "input": [1] * 5001})
    assert (status, record) == (422, {"id": 3, "error": "first: its input is over max_input, 5000 steps"})


def test_a_fault_in_mid_stream_is_its_last_line(server):
    status, lines = ask(server, "/stream", {"id": 1, "input": [1] * 200 + [2000]})
    steps = steps_of(lines)
    assert (status, lines[-1]) == (200, {"id": 1, "error": "first: ValueError: poisoned"})
    assert steps == expected_output([1] * len(steps))


def test_a_large_body_is_refused_whether_or_not_it_says_its_size(server):
    announced = ask(server, "/run", b"", Content_Length=str(MAX_RECORD_BYTES + 1))
    inflated = ask(server, "/run", gzip.compress(b" " * (MAX_RECORD_BYTES + 1), 1), Content_Encoding="gzip")
    assert announced == inflated == (413, {"error": "the record is larger than the limit of 64 MiB; split it"})


def test_large_bodies_together_fill_the_queue(server):
    uploads = [send(server, "/run", b"", Content_Length=str(MAX_RECORD_BYTES)) for _ in range(4)]
    assert wait_until(lambda: metric(server, "open_requests") == 4, 30)
    assert ask(server, "/run", {"input": [1]})[0] == 429
    for upload in uploads:
        upload.close()


@pytest.mark.parametrize(("path", "status"), [("/", 404), ("/run", 405), ("/stream", 400)])
def test_a_wrong_address_says_where_to_go(server, path, status):
    found, record = ask(server, path)
    assert (found, "POST" in record["error"]) == (status, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
    ],
)
def test_another_sites_page_is_refused(server, headers, status):
    assert ask(server, "/run", {"input": [1]}, **headers)[0] == ask(server, "/metrics", **headers)[0] == status


def test_another_sites_page_gets_no_websocket(server):
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        say(server, Origin="https://site.example")


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_places(server, folder):
    cancelled = metric(server, 'queries_total{outcome="cancelled"}')
    steps = metric(server, 'steps_total{index="0",stage="first"}')
    with held(folder):
        clients = [send(server, "/run", {"input": [1] * 5000}) for _ in range(400)]
        response = clients[-1].getresponse()
        admitted = metric(server, "open_requests")
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert "the queue is full" in json.load(response)["error"]
        for client in clients:
            client.close()
        assert wait_until(lambda: metric(server, 'queries_total{outcome="cancelled"}') == cancelled + admitted, 30)
    assert ask(server, "/run", {"input": [1] * 500})[0] == 200
    assert wait_until(lambda: metric(server, 'steps_total{index="0",stage="first"}') >= steps + 500, 30)
    assert metric(server, 'steps_total{index="0",stage="first"}') < steps + 5000


def test_streams_do_not_starve_the_queries_that_came_before_them(server, folder):
    with held(folder):
        first = [send(server, "/stream", {"input": [1] * 40}) for _ in range(30)]
        run = send(server, "/run", {"input": [1] * 40})
        assert wait_until(lambda: metric(server, "open_requests") == 31, 30)
        later = [send(server, "/stream", {"input": [1] * 400}) for _ in range(200)]
        assert wait_until(lambda: metric(server, "open_requests") == 231, 30)
        started = metric(server, "first_output_seconds_count")
    assert answer(run)[0] == 200
    assert metric(server, "first_output_seconds_count") - started < 200
    for client in first + later:
        client.close()


def test_live_input_is_answered_step_by_step(server):
    tokens = [7, 8, 9, 10, 11]

    async def conversation(connect):
        socket = await connect()
        await socket.send_json({"id": "live"})
        for token, expected in zip(tokens, expected_output(tokens), strict=True):
            await socket.send_json({"input": [token]})
            assert await socket.receive_json() == {"steps": [expected]}
        await socket.send_json({"end": True})
        return [reply.json() async for reply in socket], socket.close_code

    assert talk(server, conversation) == ([{"id": "live", "done": True}], 1000)


@pytest.mark.parametrize("length", [0, 1000])
def test_one_message_may_be_a_whole_query(server, length):
    lines = say(server, {"id": 1, "input": list(range(length)), "end": True})
    assert (steps_of(lines), lines[-1]) == (expected_output(list(range(length))), {"id": 1, "done": True})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("{", "not valid JSON"),
        ({"inputs": [1]}, "no field is called 'input'"),
        ({"inputs": [1], "end": True}, "no field is called 'input'"),
        ({"input": [1], "end": "yes"}, "end is true or false"),
        ({"input": 1}, "a list of steps"),
        ({"input": [1.5]}, "first: the input holds 1.5"),
    ],
)
def test_a_bad_message_ends_its_stream_with_the_cause(server, message, cause):
    assert cause in say(server, {"input": [1]}, message)[-1]["error"]


def test_a_first_message_does_not_lose_its_input_to_a_misspelt_key(server):
    assert "found 'id', 'inputs'" in say(server, {"id": 1, "inputs": [1], "end": True})[-1]["error"]


def test_stalled_streams_hold_up_nobody_and_are_limited(server):
    async def conversation(connect):
        sockets = [await connect(), await connect()]
        for socket in sockets:
            await socket.send_json({"input": [1]})
            await socket.receive_json()
        assert ask(server, "/run", {"input": [1] * 50})[0] == 200
        with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
            await connect()
        await sockets[0].close()
        assert wait_until(lambda: metric(server, "open_requests") == 1, 30)
        socket = await connect()
        await socket.send_json({"input": [1]})
        return await socket.receive_json()

    assert talk(server, conversation) == {"steps": [1]}
