"""Gathering calls, with a model that waits until the test lets it go."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepline.nn.shared import batcher as module
from stepline.nn.shared.batcher import Batcher, Call, Closed


class Gated:
    def __init__(self, most_rows=8):
        self.batches, self.open = [], threading.Event()
        self.batcher, self.pool = Batcher(self.run, 1, most_rows), ThreadPoolExecutor(16)

    def run(self, lane, calls):
        self.batches.append(inputs := [call.inputs for call in calls])
        self.open.wait(20)
        if "interrupt" in inputs and len(self.batches) == 2:
            raise KeyboardInterrupt
        return [f"{1 / value if value == 0 else value}!" for value in inputs]

    def queue(self, *values, kinds="aaaaaaaa", rows=1):
        """The first call runs at once. The others wait behind it, in this order."""
        futures = []
        for count, (value, kind) in enumerate(zip(values, kinds, strict=False)):
            futures.append(self.pool.submit(self.batcher.submit, Call(kind, rows, value)))
            while not self.batches or len(self.batcher._queue) < count:
                time.sleep(0.001)
        return futures

    def results(self, futures):
        self.open.set()
        return [type(future.exception(20)) if future.exception(20) else future.result() for future in futures]


def test_waiting_calls_merge_by_kind_oldest_first():
    model = Gated()
    assert model.results(model.queue(1, 2, 3, 4, 5, kinds="ababa")) == ["1!", "2!", "3!", "4!", "5!"]
    assert model.batches == [[1], [2, 4], [3, 5]]


def test_a_batch_keeps_to_its_most_rows():
    model = Gated(most_rows=7)
    model.results(model.queue(1, 2, 3, 4, rows=3))
    assert model.batches == [[1], [2, 3], [4]]


def test_a_bad_call_fails_alone():
    model = Gated()
    assert model.results(model.queue(1, 2, 0, 4)) == ["1!", "2!", ZeroDivisionError, "4!"]


def test_an_interrupted_leader_leaves_its_batch_to_the_others():
    model = Gated()
    assert model.results(model.queue(1, "interrupt", 3, 4)) == ["1!", KeyboardInterrupt, "3!", "4!"]


def test_closing_wakes_the_waiters_while_a_batch_still_runs():
    model = Gated()
    running, *waiting = model.queue(1, 2, 3)
    model.batcher.close()
    assert [type(future.exception(20)) for future in waiting] == [Closed, Closed]
    assert model.results([running]) == ["1!"]
    with pytest.raises(Closed):
        model.batcher.submit(Call("a", 1, 4))


def test_a_lone_caller_never_sleeps():
    batcher = Batcher(lambda lane, calls: [time.sleep(0.002) or 1], 2, 8)
    for _ in range(5):
        call = Call("a", 1, None)
        call.bell = type("Bell", (), {"put": lambda self, _: None})()  # Sleeping on it would raise.
        assert batcher.submit(call) == 1


def test_callers_that_come_straight_back_are_waited_for(monkeypatch):
    monkeypatch.setattr(module, "LINGER", 1e6)
    monkeypatch.setattr(module, "_LONGEST_LINGER", 60)
    model = Gated()
    first, *others = model.queue(1, 2, 3)
    model.results([first])
    assert model.batcher.submit(Call("a", 1, 4)) == "4!"
    assert model.results(others) == ["2!", "3!"]
    assert model.batches == [[1], [2, 3, 4]]


@pytest.mark.parametrize("lanes", [1, 2])
def test_random_crowds_get_their_own_results(lanes):
    busy = [threading.Lock() for _ in range(lanes)]

    def run(lane, calls):
        assert len({call.kind for call in calls}) == 1
        assert sum(call.rows for call in calls) <= 6
        assert busy[lane].acquire(blocking=False)
        time.sleep(0.0003)
        busy[lane].release()
        return [call.inputs for call in calls]

    batcher = Batcher(run, lanes, 6)

    def caller(seed):
        rng = random.Random(seed)
        for step in range(rng.randrange(20, 80)):
            assert batcher.submit(Call(rng.choice("aab"), rng.randint(1, 3), (seed, step))) == (seed, step)
            if rng.random() < 0.05:
                with batcher.paused():
                    assert not any(lock.locked() for lock in busy)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(caller, range(12), timeout=60))
