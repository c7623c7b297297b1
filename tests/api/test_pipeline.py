import concurrent.futures
import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens

from stepline import Pipeline, PipelineError, QueryError, SetupError, Stage

CHAIN = [(zoo.Speaker(), {"name": "first", "context": {"speaker": "int64[2]"}}), (zoo.Hash(), {})]
SPEAKER = torch.tensor([1, 2])


@pytest.fixture(scope="module")
def pipe():
    with Pipeline(stages(CHAIN, takes="int64", slots=8), max_streams=2) as pipe:
        yield pipe


def test_many_threads_get_their_own_results(pipe):
    def ask(seed):
        sequence, speaker = tokens(seed % 40, seed), tokens(2, seed)
        assert_matches(pipe.submit(sequence, speaker=speaker).result(), CHAIN, sequence, speaker=speaker)

    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        assert len(list(threads.map(ask, range(200)))) == 200


def test_map_reads_a_bounded_way_into_an_endless_input(pipe):
    numbers = itertools.count()
    outputs = pipe.map(([number % 50] for number in numbers), speaker=[0, 0])
    assert [output.item() for output in itertools.islice(outputs, 3000)] == [n % 50 + 2 for n in range(3000)]
    assert next(numbers) < 5000


def test_map_goes_on_after_a_failed_query(pipe):
    outputs = pipe.map([[1], [0.5], [2]], speaker=[0, 0])
    assert next(outputs).tolist() == [3]
    with pytest.raises(QueryError, match=r"first: the input holds 0\.5"):
        next(outputs)
    assert next(outputs).tolist() == [4]


def test_dropping_a_map_cancels_its_queries(pipe):
    outputs = pipe.map([[1], *[tokens(10**6)] * 8], speaker=[0, 0])
    assert next(outputs).tolist() == [3]
    del outputs
    pipe.submit(tokens(1000), speaker=SPEAKER).result()
    steps = pipe.report().stages[0].steps
    pipe.submit(tokens(1000), speaker=SPEAKER).result()
    assert pipe.report().stages[0].steps == steps + 1000


def test_a_buffer_may_be_reused_as_soon_as_submit_returns(pipe):
    buffer, futures = torch.zeros(30, dtype=torch.long), []
    for seed in range(100):
        futures.append(pipe.submit(buffer.copy_(tokens(30, seed)), speaker=SPEAKER))
    for seed, future in enumerate(futures):
        assert_matches(future.result(), CHAIN, tokens(30, seed), speaker=SPEAKER)


def test_encode_gets_large_inputs_as_they_were_when_submitted():
    def summarise(value):
        value["rows"] += 1
        return [float(each.sum()) for each in (value["rows"], value["columns"][0], value["tensor"], value["small"])]

    rows, tensor, futures = np.zeros((300, 200)), torch.zeros(2**16), []
    with Pipeline([Stage(summarise, per="value")]) as pipe:
        for number in range(20):
            rows[:, 0] = tensor[:] = number
            futures.append(pipe.submit({"rows": rows, "columns": rows.T, "tensor": tensor, "small": rows[0]}))
        found = [future.result() for future in futures]
    assert found == [[300 * number + rows.size, 300 * number, 2**16 * number, number] for number in range(20)]


def test_bad_fields_name_the_cause(pipe):
    with pytest.raises(TypeError, match="'voice'"):
        pipe.submit([1], voice=1)
    with pytest.raises(QueryError, match="first: the query has no speaker"):
        pipe.submit([1]).result()
    with pytest.raises(QueryError, match=r"speaker should be int64\[2\]"):
        pipe.submit([1], speaker=[1, 2, 3]).result()


def test_more_refused_queries_than_request_indices_hold_up_no_other(pipe):
    refused = [pipe.submit([1]) for _ in range(200)]
    assert pipe.submit([1], speaker=[0, 0]).result(30).tolist() == [3]
    assert all("no speaker" in str(future.exception()) for future in refused)


def test_a_cancelled_future_counts_as_done(pipe):
    future = pipe.submit(tokens(10**6), speaker=SPEAKER)
    assert future.cancel()
    assert concurrent.futures.wait([future], timeout=10).done == {future}


def test_a_dropped_stream_frees_its_place_and_one_too_many_is_refused(pipe):
    for _ in range(5):
        assert len(next(pipe.stream(itertools.repeat(1), speaker=SPEAKER)))
        pipe.submit([], speaker=SPEAKER).result()
    streams = [pipe.stream(itertools.repeat(1), speaker=SPEAKER) for _ in range(3)]
    with pytest.raises(QueryError, match="raise max_streams"):
        next(streams[2])
    del streams
    pipe.submit([], speaker=SPEAKER).result()


def test_an_error_in_a_live_input_reaches_the_reader(pipe):
    with pytest.raises(ZeroDivisionError):
        list(pipe.stream((1 // n for n in (1, 0)), speaker=SPEAKER))


def test_closing_wakes_every_waiter():
    pipe = Pipeline(stages([(zoo.Hash(), {})]))
    future, stream = pipe.submit(tokens(10**7)), pipe.stream(itertools.repeat(1))
    outputs = pipe.map([tokens(10**7)])
    threading.Timer(1, pipe.close).start()
    for wait in (lambda: next(outputs), future.result, lambda: list(stream), lambda: pipe.submit([1])):
        with pytest.raises(PipelineError, match="closed"):
            wait()


def test_a_bad_or_empty_first_query_does_not_fix_the_input_type():
    class Norm(torch.nn.Module):
        def forward(self, x):
            return x.reshape(len(x), 2).float().norm(dim=1) if x.dim() > 1 else x

    with Pipeline([Stage(Norm(), device="cpu")]) as pipe:
        with pytest.raises(QueryError, match=r"fails on input of type int64\[3\]"):
            pipe.submit([[1, 2, 3]]).result()
        assert pipe.submit([]).result().tolist() == []
        assert pipe.submit([[0.75, 1.0]]).result().tolist() == [1.25]


def test_bad_queries_among_the_first_neither_decide_the_type_nor_fail_the_good():
    class Forgiving(zoo.Lookup):
        def forward(self, x):
            return super().forward(x.long().reshape(len(x)))

    with Pipeline([Stage(Forgiving(400), device="cpu")]) as pipe:
        good, fraction, *wide = (pipe.submit(each) for each in ([399], [1.5], *[[[1, 2]]] * 5))
        assert good.result().tolist() == [399]
        assert "holds 1.5" in str(fraction.exception()) and all("shape" in str(each.exception()) for each in wide)


def test_encode_and_decode_run_beside_the_steps_and_fail_alone(tmp_path):
    gate = tmp_path / "gate"

    class Speller(zoo.Double):
        def encode(self, text):
            return torch.tensor([int(letter, 36) for letter in text])

        def decode(self, steps):
            while steps.tolist() == [0] and not gate.exists():
                time.sleep(0.01)
            return {"text": "-".join(map(str, steps.tolist())), "mean": steps.sum().item() // len(steps)}

    with Pipeline([Stage(Speller(), device="cpu")]) as pipe:
        assert pipe.submit("ab").result() == {"text": "20-22", "mean": 21}
        stuck = pipe.submit("0")
        assert next(pipe.stream(iter("c"))).tolist() == [24] and not stuck.done()
        gate.touch()
        assert stuck.result()["text"] == "0"
        for text, cause in (("?", "Speller: encode: ValueError"), ("", "Speller: decode: ZeroDivisionError")):
            with pytest.raises(QueryError, match=cause):
                pipe.submit(text).result()


def test_wrong_settings_are_refused_at_once():
    with pytest.raises(SetupError, match="Stage: slot: there is no such setting"):
        Stage(zoo.Hash(), slot=3)
    with pytest.raises(SetupError, match="Pipeline: placement"):
        Pipeline([zoo.Hash()], placement="threads")
    with pytest.raises(SetupError, match="cannot be sent to a worker"):
        Stage(threading.Lock())


def test_a_script_needs_no_main_guard_and_may_shadow_our_folder_names(tmp_path):
    for name in ("pipeline", "workers", "ipc"):
        (tmp_path / f"{name}.py").write_text("OFFSET = 5\ndef shift(x):\n    return x + OFFSET\n")
    (tmp_path / "script.py").write_text(
        "import torch, workers\n"
        "from stepline import Pipeline\n"
        "print('once')\n"
        "class Local(torch.nn.Module):\n"
        "    def forward(self, x): return workers.shift(x)\n"
        "print(Pipeline([Local(), workers.shift]).submit([1, 2]).result().tolist())\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "once\n[11, 12]\n"
