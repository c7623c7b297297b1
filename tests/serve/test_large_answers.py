"""Outputs that are much larger than their requests."""

import json
import time
from contextlib import closing

import numpy as np
import pytest
from serve_client import MODELS, Served, metric, send, wait_until

from stepline.serve.channel import Answer
from stepline.serve.wire import answer_json

STEPS = 'steps_total{index="0",stage="Wide"}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    stage = {"model": f"{MODELS}:Wide", "device": "cpu", "takes": "int64", "slots": 2, "chunk": 16}
    with Served(tmp_path_factory.mktemp("wide"), {"stages": [stage]}) as server:
        server.wait_for("Ready")
        yield server


def test_a_stream_that_nobody_reads_pauses_and_goes_on_once_it_is_read(server):
    def has_stopped():
        steps = metric(server, STEPS)
        time.sleep(1)
        return metric(server, STEPS) == steps > before

    before, memory = metric(server, STEPS), server.memory_bytes()
    with closing(send(server, "/stream", {"input": list(range(20_000))})) as client:  # Its output has 312 MiB.
        assert wait_until(has_stopped, 120)
        paused_at = int(metric(server, STEPS) - before)
        assert paused_at < 2000 and server.memory_bytes() - memory < 100 << 20
        lines, tokens = client.getresponse(), []
        while len(tokens) < paused_at + 500:
            tokens += [step[0] for step in json.loads(lines.readline())["steps"]]
        assert tokens == list(range(len(tokens)))


def test_a_large_answer_is_sent_in_pieces_and_arrives_whole(server):
    with closing(send(server, "/run", {"id": "big", "input": list(range(300))})) as client:
        response = client.getresponse()
        assert (response.status, response.headers["Transfer-Encoding"]) == (200, "chunked")
        assert json.load(response) == {"id": "big", "output": [[token] * 4096 for token in range(300)]}


def test_the_pieces_of_a_large_dict_of_arrays_join_to_its_record():
    answer = Answer(7, {"wide": np.arange(600_000).reshape(-1, 3), "one": np.array(np.nan)}, truncated=True)
    pieces = list(answer_json(answer, {}))
    output = {"wide": answer.output["wide"].tolist(), "one": "NaN"}
    assert json.loads(b"".join(pieces)) == {"id": 7, "output": output, "truncated": True}
    assert max(map(len, pieces)) < 2 << 20
