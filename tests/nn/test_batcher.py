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
        self.batcher, self.pool = Batcher(self.run, bool, most_rows), ThreadPoolExecutor(16)

    def run(self, calls):
        self.batches.append(inputs := [call.inputs for call in calls])
        self.open.wait(20)
        if "interrupt" in inputs and len(self.batches) == 2:
            raise KeyboardInterrupt
        return [f"{1 / value if value == 0 else value}!" for value in inputs]

    def queue(self, *values, kinds="aaaaaaaa", rows=1, behind=0):
        """The calls arrive in this order, and all but one that finds the model free wait."""
        futures = []
        for count, (value, kind) in enumerate(zip(values, kinds, strict=False), behind):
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
    batcher = Batcher(lambda calls: [time.sleep(0.002) or 1], bool, 8)
    for _ in range(5):
        call = Call("a", 1, None)
        call.bell = type("Bell", (), {"put": lambda self, _: None})()  # Sleeping on it would raise.
        assert batcher.submit(call) == 1


@pytest.mark.parametrize(("calls_before", "batches"), [(1, [[1], [2, 3, 4]]), (0, [[1], [2, 3], [4]])])
def test_only_a_caller_that_came_straight_back_before_is_waited_for(monkeypatch, calls_before, batches):
    monkeypatch.setattr(module, "LINGER", 1e9)
    monkeypatch.setattr(module, "_LONGEST_LINGER", 60)
    model = Gated()
    with ThreadPoolExecutor(1) as regular:
        model.results([regular.submit(model.batcher.submit, Call("a", 1, 9)) for _ in range(calls_before)])
        model.open.clear()
        model.batches.clear()
        first = regular.submit(model.batcher.submit, Call("a", 1, 1))
        while not model.batches:
            time.sleep(0.001)
        others = model.queue(2, 3, behind=1)
        model.results([first] if calls_before else [first, *others])
        assert model.results([regular.submit(model.batcher.submit, Call("a", 1, 4)), *others]) == ["4!", "2!", "3!"]
    assert model.batches == batches


def test_random_crowds_get_their_own_results():
    busy = threading.Lock()

    def start(calls):
        assert len({call.kind for call in calls}) == 1
        assert sum(call.rows for call in calls) <= 6
        assert busy.acquire(blocking=False)
        return [call.inputs for call in calls]

    batcher = Batcher(start, lambda: time.sleep(0.0003) or busy.release(), 6)

    def caller(seed):
        rng = random.Random(seed)
        for step in range(rng.randrange(20, 80)):
            assert batcher.submit(Call(rng.choice("aab"), rng.randint(1, 3), (seed, step))) == (seed, step)
            if rng.random() < 0.05:
                with batcher.paused():
                    assert not busy.locked()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(caller, range(12), timeout=60))
