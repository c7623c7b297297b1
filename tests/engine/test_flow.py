"""Each test is the smallest case that breaks a flow-control rule which looks right."""

import queue
import time

import psutil
import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens

from stepline import Pipeline


def pair(first, second):
    return [(zoo.Hash(), {"slots": 1, "chunk": 1, **first}), (zoo.Hash(), {"slots": 1, "chunk": 1, **second})]


def run_and_compare(chain, lengths):
    with Pipeline(stages(chain)) as pipe:
        futures = [pipe.submit(tokens(length, seed)) for seed, length in enumerate(lengths)]
        for seed, (length, future) in enumerate(zip(lengths, futures, strict=True)):
            assert_matches(future.result(30), chain, tokens(length, seed))


def test_rows_without_a_slot_do_not_hold_their_ring_entry():
    run_and_compare(pair({"slots": 2}, {"slots": 1}), [3, 3, 30, 30])


@pytest.mark.parametrize(("producer", "consumer", "length"), [(2, 3, 3), (16, 5, 65)])
def test_the_window_holds_a_chunk_of_each_side(producer, consumer, length):
    run_and_compare(pair({"chunk": producer}, {"chunk": consumer}), [length, 10 * length])


def test_the_end_arrives_when_nothing_was_emitted():
    chain = [(zoo.Dropper(), {"slots": 1, "chunk": 1}), (zoo.Hash(), {"slots": 1, "chunk": 1})]
    with Pipeline(stages(chain)) as pipe:
        assert pipe.submit([0]).result(30).tolist() == []


def test_a_producer_stays_a_window_ahead_of_a_slow_consumer():
    chain = [(zoo.Hash(), {"slots": 1, "chunk": 1}), (zoo.Slow(0.005), {"slots": 1, "chunk": 1})]
    with Pipeline(stages(chain)) as pipe, pipe.stream(tokens(10_000)) as stream:
        for _ in range(50):
            next(stream)
        first, second = (stage.steps for stage in pipe.report().stages)
        # The two counts are taken a moment apart.
        assert second >= 50 and first - second < 40


def test_a_cancel_in_mid_chunk_loses_no_request_index():
    chain = pair({"chunk": 4}, {"chunk": 3})
    with Pipeline(stages(chain), max_streams=0) as pipe:
        for _ in range(40):  # several times the number of request indices
            with pipe.stream(tokens(5000)) as stream:
                next(stream)
            assert_matches(pipe.submit(tokens(2)).result(30), chain, tokens(2))


def test_stalled_streams_starve_no_one():
    chain, feeds = pair({"slots": 2}, {"slots": 1}), [queue.Queue() for _ in range(20)]
    with Pipeline(stages(chain, takes="int64")) as pipe:
        streams = [pipe.stream(iter(feed.get, None)) for feed in feeds]
        for feed, stream in zip(feeds, streams, strict=True):
            feed.put(4)
            assert next(stream).tolist() == [6]
        unread = [pipe.stream(tokens(50)) for _ in range(20)]
        assert_matches(pipe.submit(tokens(30)).result(30), chain, tokens(30))
        assert_matches(torch.cat(list(unread[0])), chain, tokens(50))
        for feed in feeds:
            feed.put(None)


def test_a_client_that_awaits_each_output_is_not_made_to_fill_a_chunk():
    chain, feed, outputs = pair({"chunk": 2}, {"chunk": 16}), queue.Queue(), []
    with Pipeline(stages(chain)) as pipe:
        stream = pipe.stream(iter(feed.get, None))
        for token in tokens(9).tolist():
            feed.put(token)
            outputs.append(next(stream))
        feed.put(None)
        assert list(stream) == []
    assert_matches(torch.cat(outputs), chain, tokens(9))


def test_a_short_query_does_not_wait_for_a_long_one():
    chain = pair({}, {})
    with Pipeline(stages(chain)) as pipe:
        long = pipe.submit(tokens(1_000_000))
        while not pipe.report().stages or not pipe.report().stages[1].steps:
            time.sleep(0.01)
        assert_matches(pipe.submit(tokens(5)).result(30), chain, tokens(5))
        assert not long.done()


def test_an_unread_live_stream_stops_being_fed():
    taken = []

    def endless():
        while True:
            taken.append(1)
            yield 1

    with Pipeline(stages(pair({}, {}))) as pipe, pipe.stream(endless()) as stream:
        next(stream)
        seen = -1
        while seen != len(taken) and seen < 5000:
            seen = len(taken)
            time.sleep(0.5)
        assert seen < 3000  # the first stage's window, and what waits for it


@pytest.mark.own_processes
def test_a_closed_pipeline_leaves_no_process_or_descriptor():
    me = psutil.Process()
    children, descriptors = set(me.children(recursive=True)), me.num_fds()
    with Pipeline(stages(pair({}, {}))) as pipe:
        pipe.submit(tokens(1_000_000))
        started = set(me.children(recursive=True)) - children
    assert len(started) == 3 and not any(process.is_running() for process in started)
    del pipe
    assert me.num_fds() <= descriptors + 4
