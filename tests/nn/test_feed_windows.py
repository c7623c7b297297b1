"""How features reach the loop: windows, the cache, failures and GPUs. Without transformers, a feed starts quickly."""

import random
import signal
from pathlib import Path

import pytest
import torch
from nn.byte_model import Bytes, assert_right, make_items, tokenize

from stepline import Feed, PipelineError, SetupError
from stepline.nn.feed.link import EncoderLink

ITEMS = make_items(1500)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cached(request):
    """Its cache holds about half of the tokens. Its sampler is a list, for the tests to change."""
    items, sampler = [*ITEMS, ("", 1500), ("a text that it cannot take!", 1501)], list(range(1500))
    room = sum(len(text) for text, _ in ITEMS) // 2 * Bytes().width * 4
    with Feed(items, tokenize, Bytes(), 50, sampler=sampler, cache_bytes=room, device=request.param, workers=1) as feed:
        yield feed, items, sampler


def test_the_cache_spares_the_encoder_as_many_tokens_as_fit(cached, monkeypatch):
    (feed, items, sampler), sent = cached, []
    source = feed._workers.link._source
    monkeypatch.setattr(
        source, "load", lambda rows, *rest, load=source.load: (sent.append(len(rows)), load(rows, *rest))
    )
    for seed in range(2):
        sent.clear()
        sampler[:] = random.Random(seed).sample(range(1500), 1500)
        assert assert_right(list(feed), items) == sampler
    assert sum(sent) == pytest.approx(sum(len(text) for text, _ in ITEMS) / 2, rel=0.01)


def test_a_text_without_tokens_gets_zeros(cached):
    feed, items, sampler = cached
    sampler[:] = [1500, 3]
    assert assert_right(feed, items) == sampler
    sampler[:] = [1500]
    assert [(features.shape, mask.shape) for features, mask, _ in feed] == [((1, 0, 8), (1, 0))]


def test_the_encoder_s_error_comes_in_its_turn_and_the_feed_goes_on(cached):
    (feed, items, sampler), served = cached, []
    sampler[:] = [*range(120), 1501, *range(120, 1500)]
    with pytest.raises(PipelineError, match=r"(?s)the encoder: it raised ValueError: too loud.*in forward"):
        served.extend(feed)
    assert assert_right(served, items) == sampler[:100]
    sampler.remove(1501)
    assert assert_right(feed, items) == sampler


def test_ctrl_c_while_features_arrive_leaves_the_feed_whole(cached, monkeypatch):
    feed, items, sampler = cached
    sampler[:] = range(1500)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        note = EncoderLink._note
        patch.setattr(EncoderLink, "_note", lambda *args: (signal.raise_signal(signal.SIGINT), note(*args)))
        list(feed)
    assert assert_right(feed, items) == sampler


def test_a_window_larger_than_the_ring_passes_and_a_failed_text_is_not_cached():
    items = [*((f"{i} " * 1000, i) for i in range(2300)), ("", 2300), ("!", 2301)]
    sampler = list(range(2302))
    options = {"max_length": 2000, "pool": "mean", "sampler": sampler, "cache_bytes": 2**30, "device": "cpu"}
    with Feed(items, tokenize, Bytes(width=2), 2302, **options) as feed:
        for _ in range(2):
            with pytest.raises(PipelineError, match="too loud"):
                list(feed)
        sampler.pop()
        assert assert_right(feed, items, "mean") == sampler


def test_the_encoder_gets_the_same_batches_in_every_run(tmp_path):
    class Logged(Bytes):
        calls = 0

        def forward(self, input_ids, attention_mask):
            self.calls += 1
            with Path(tmp_path, "shapes").open("a") as file:
                print(*attention_mask.sum(1).tolist(), file=file)
            return super().forward(input_ids, attention_mask)

    runs = []
    with Feed(ITEMS, tokenize, Logged(), 16, device="cpu", workers=2) as feed:
        for _ in range(3):
            feed.epoch = 0
            (tmp_path / "shapes").unlink()
            assert len(list(feed)) == 94
            # A check repeats a batch, and runs some of its texts alone.
            runs.append(
                list(dict.fromkeys(line for line in (tmp_path / "shapes").read_text().splitlines() if " " in line))
            )
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("after", [lambda x: x + x.mean(0), lambda x: x + torch.randn_like(x)], ids=["mixes", "draws"])
def test_an_encoder_whose_features_are_not_a_text_s_own_is_refused(after):
    with pytest.raises(SetupError, match=r"^Feed: the encoder's features for a text change.*in the training loop$"):
        Feed(ITEMS, tokenize, Bytes(after=after), device="cpu")


def test_an_encoder_that_feels_padding_gets_one_warning(caplog):
    with Feed(ITEMS, tokenize, Bytes(after=lambda x: x.flip(1)), device="cpu") as feed:
        assert_right(feed, ITEMS, after=lambda x: x.flip(1))
    assert caplog.messages == ["Feed: the encoder is changed by padding, so only inputs of equal length run together"]


def test_a_buffer_that_cannot_fit_is_refused_with_advice():
    with pytest.raises(SetupError, match="out of memory; lower batch_size, max_length or cache_bytes"):
        Feed(ITEMS, tokenize, Bytes(), max_length=10**30, device="cpu")
