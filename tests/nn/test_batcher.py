"""Gathering calls, with a model that waits until the test lets it go."""

import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from stepline.nn.shared import batcher as module
from stepline.nn.shared.batcher import Batcher, Call, Closed


class Gated:
    def __init__(self, most_rows=8):
        self.batches, self.open = [], threading.Event()
        self.batcher, self.pool = Batcher(self.run, most_rows), ThreadPoolExecutor(16)

    def run(self, calls):
        self.batches.append(inputs := [call.inputs for call in calls])
        self.open.wait(20)
        if "exit" in inputs:
            raise SystemExit
        return [f"{1 / value if value == 0 else value}!" for value in inputs]

    def call(self, value, signature="a", rows=1):
        return self.batcher.submit(Call(signature, rows, value))

    def queue(self, *values, signatures="aaaaaaaa", rows=1, behind=0):
        """The calls arrive in this order, and all but one that finds the model free wait."""
        futures = []
        for count, (value, signature) in enumerate(zip(values, signatures, strict=False), behind):
            futures.append(self.pool.submit(self.call, value, signature, rows))
            while not self.batches or len(self.batcher._queue) < count:
                time.sleep(0.001)
        return futures

    def results(self, futures):
        self.open.set()
        return [type(future.exception(20)) if future.exception(20) else future.result() for future in futures]


def test_waiting_calls_merge_by_signature_oldest_first():
    model = Gated()
    assert model.results(model.queue(1, 2, 3, 4, 5, signatures="ababa")) == ["1!", "2!", "3!", "4!", "5!"]
    assert model.batches == [[1], [2, 4], [3, 5]]


def test_a_batch_keeps_to_its_most_rows():
    model = Gated(most_rows=7)
    model.results(model.queue(1, 2, 3, 4, rows=3))
    assert model.batches == [[1], [2, 3], [4]]


def test_a_bad_call_fails_alone():
    model = Gated()
    assert model.results(model.queue(1, 2, 0, 4)) == ["1!", "2!", ZeroDivisionError, "4!"]


def test_a_model_that_exits_does_so_in_its_callers_thread():
    model = Gated()
    assert model.results(model.queue(1, "exit", 3)) == ["1!", SystemExit, "3!"]


def test_the_chain_of_wakeups_skips_an_interrupted_caller():
    class Interrupted:
        def get(self):
            raise KeyboardInterrupt

    model, call = Gated(), Call("a", 1, 3)
    before, call.wakeup = model.queue(1, 2), Interrupted()
    with pytest.raises(KeyboardInterrupt):
        model.batcher.submit(call)
    assert model.results(before + model.queue(4, 5, behind=3)) == ["1!", "2!", "4!", "5!"]


def test_the_thread_ends_when_idle_or_closed_and_returns_when_needed(monkeypatch):
    batcher = Batcher(lambda calls: [threading.current_thread() for _ in calls], 8)
    monkeypatch.setattr(module, "IDLE_SECONDS", 0)
    threads = [batcher.submit(Call("a", 1, None)) for _ in range(200)]
    threads[-1].join(20)
    monkeypatch.setattr(module, "IDLE_SECONDS", 60)
    threads.append(batcher.submit(Call("a", 1, None)))
    batcher.close()
    threads[-1].join(20)
    assert not any(thread.is_alive() for thread in threads)


def test_closing_wakes_the_waiters_while_a_batch_still_runs():
    model = Gated()
    running, *waiting = model.queue(1, 2, 3)
    model.batcher.close()
    assert [type(future.exception(20)) for future in waiting] == [Closed, Closed]
    assert model.results([running]) == ["1!"]
    with pytest.raises(Closed):
        model.call(4)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(module, "_LINGER", 1e9)
    monkeypatch.setattr(module, "_LONGEST_LINGER", 60)
    monkeypatch.setattr(module, "_RETURN_SECONDS", 0)


@pytest.mark.parametrize(("calls_before", "batches"), [(1, [[1], [2, 3, 4]]), (0, [[1], [2, 3], [4]])])
def test_only_a_caller_that_came_straight_back_before_is_waited_for(patient, calls_before, batches):
    model = Gated()
    with ThreadPoolExecutor(1) as regular:
        model.results([regular.submit(model.call, 9) for _ in range(calls_before)])
        model.open.clear()
        model.batches.clear()
        first = regular.submit(model.call, 1)
        while not model.batches:
            time.sleep(0.001)
        others = model.queue(2, 3, behind=1)
        model.results([first] if calls_before else [first, *others])
        assert model.results([regular.submit(model.call, 4), *others]) == ["4!", "2!", "3!"]
    assert model.batches == batches


@pytest.mark.parametrize(("return_seconds", "size"), [(0, 8), (1, 4)])
def test_a_crowd_runs_whole_unless_it_is_slow_to_return(patient, monkeypatch, return_seconds, size):
    monkeypatch.setattr(module, "_RETURN_SECONDS", return_seconds)
    sizes = []

    def run(calls):
        time.sleep(0.002)
        sizes.append(len(calls))
        if len(sizes) == 40:
            batcher.close()
        return calls

    def caller(_):
        start_line.wait()
        with suppress(Closed):
            while True:
                batcher.submit(Call("a", 1, None))

    batcher, start_line = Batcher(run, 64), threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(caller, range(8), timeout=60))
    assert statistics.mode(sizes) == size


def test_random_crowds_get_their_own_results():
    busy = threading.Lock()

    def run(calls):
        assert len({call.signature for call in calls}) == 1
        assert sum(call.rows for call in calls) <= 6
        assert busy.acquire(blocking=False)
        time.sleep(0.0003)
        busy.release()
        return [call.inputs for call in calls]

    batcher = Batcher(run, 6)

    def caller(seed):
        rng = random.Random(seed)
        for step in range(rng.randrange(20, 80)):
            assert batcher.submit(Call(rng.choice("aab"), rng.randint(1, 3), (seed, step))) == (seed, step)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(caller, range(12), timeout=60))
