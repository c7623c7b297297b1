"""Someone is waiting for these steps."""

import queue
import time

import psutil
import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens

from stepline import Pipeline
from stepline.supervisor import startup


class Endless(zoo.Prefilled):
    done = None


@pytest.mark.parametrize(("model", "most_at_first"), [(Endless, 1), (zoo.Hash, 3)])
def test_a_streamed_generation_sends_its_first_output_ahead_of_the_chunk(device, model, most_at_first):
    chain = [(model(), {"generate": {"max_steps": 70}}), (zoo.Hash(), {})]
    with Pipeline(stages(chain, device, takes="int64", slots=4, chunk=32)) as pipe:
        for length in (1, 5, 33):
            # On a busy machine, the second stage may find the next chunk beside the first output, and take both.
            first, *rest = min((list(pipe.stream(tokens(length))) for _ in range(5)), key=lambda run: len(run[0]))
            assert 1 <= len(first) <= most_at_first and len(rest[0]) >= 30
            assert_matches(torch.cat([first, *rest]), chain, tokens(length))
        futures = [pipe.submit(tokens(length)) for length in range(1, 20)]
        streams = [pipe.stream(tokens(length)) for length in range(1, 20)]
        for length, (future, stream) in enumerate(zip(futures, streams, strict=True), 1):
            assert_matches(future.result(30), chain, tokens(length))
            assert torch.cat(list(stream)).equal(future.result())


def test_streams_are_answered_step_by_step_and_use_no_cpu_while_they_pause(device, monkeypatch):
    monkeypatch.setattr(startup, "usable_cores", lambda: 64)  # With cores to spare, the processes spin.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    chain, me = [(zoo.Hash(), {}), (zoo.FloatHash(), {})], psutil.Process()
    with Pipeline(stages(chain, device, takes="int64", slots=8, chunk=16, compile="off")) as pipe:
        assert pipe._thread.runtime.pipeline.spins
        for count in (1, 100):
            feeds, inputs = [queue.Queue() for _ in range(count)], tokens(4 * count).view(4, count)
            streams, outputs = [pipe.stream(iter(feed.get, None)) for feed in feeds], []
            for step in inputs.tolist():
                for feed, token in zip(feeds, step, strict=True):
                    feed.put(token)
                outputs.append(torch.cat([next(stream) for stream in streams]))
            for i in range(count):
                assert_matches(torch.stack(outputs)[:, i], chain, inputs[:, i])

            processes = [me, *me.children(recursive=True)]
            before = [sum(process.cpu_times()[:2]) for process in processes]
            time.sleep(0.5)
            assert max(sum(each.cpu_times()[:2]) - used for each, used in zip(processes, before, strict=True)) < 0.05
            for feed, stream in zip(feeds, streams, strict=True):
                feed.put(None)
                assert list(stream) == []
