"""The feed's reader, encoder and tray in one process, which is quick enough for many kinds of model."""

from functools import partial

import numpy as np
import pytest
import torch
from nn.feed_cases import make_encoder, make_items, make_tokenizer, plain
from torch import nn

from stepline.ipc.ring import RingShape
from stepline.nn.feed.tray import Tray
from stepline.workers.errors import ModelError
from stepline.workers.feed.encoder import Encoder, EncoderSettings
from stepline.workers.feed.groups import Grouping
from stepline.workers.feed.reader import Reader
from stepline.workers.models import pickling

ITEMS = make_items(300)
TEXTS = [text for text, _ in ITEMS]
TOKENIZER = make_tokenizer()


@pytest.fixture
def bench(tmp_path, device):
    """Builds `encode(indices) -> (features, mask, note)` for a model."""
    closers = []

    def saved(value):
        pickling.save(value, file := tmp_path / str(len(list(tmp_path.iterdir()))))
        return file

    def build(model, tokenizer=TOKENIZER, items=ITEMS, pool=None, cache_rows=0, max_length=256):
        reader = Reader(saved((items, tokenizer)), max_length)
        encoder = Encoder(saved(model), EncoderSettings(device == "cuda", False, pool, max_length, 0))
        width, dtype = encoder.probe(reader.sample())
        shape = RingShape(1, 20_000, width * dtype.itemsize)
        place = torch.empty(0, device=device).device
        tray = Tray(shape, dtype, place, device == "cuda", pool, tokenizer.padding_side == "left")
        closers.extend([encoder.close, tray.close])
        encoder.connect(tray.offer())
        tray.accept()
        encoder.build(shape.rows, cache_rows)

        def encode(indices=None):
            tokens, _ = reader.read(list(indices or range(len(items))), 0)
            note = encoder.fill(0, tokens)
            return *(each.cpu() for each in tray.take(0, 1, tokens.lengths)), note

        return encode

    with torch.no_grad():
        yield build
    for close in closers:
        close()
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.default_stream())


def assert_each_as_alone(features, mask, model, tokenizer=TOKENIZER):
    for i in range(0, len(TEXTS), 13):
        expected = plain([TEXTS[i]], tokenizer, model)[0][0]
        torch.testing.assert_close(features[i][mask[i].bool()], expected, atol=2e-4, rtol=2e-4)
    assert not features[~mask.bool()].any()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {"max_position_embeddings": 42}),
        ("bert", {"hidden_size": 256, "num_attention_heads": 4, "initializer_range": 0.03}),
        ("roberta", {}),
        ("distilbert", {"hidden_dim": 64}),
        ("mpnet", {}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        ("modernbert", {"local_attention": 8}),
        ("llama", {}),
    ],
)
def test_each_text_gets_the_features_that_it_has_alone(bench, kind, options):
    model = make_encoder(kind, **options)
    model(torch.ones(1, 2, dtype=torch.int64), output_hidden_states=True)  # This leaves hooks on it.
    features, mask, note = bench(model)()
    assert_each_as_alone(features, mask, model)
    assert note is None or (kind != "bert" and "without CUDA graphs" in note)


@pytest.mark.parametrize("kind", ["fnet", "convbert"])
def test_a_model_that_feels_padding_gets_none(bench, kind):
    model = make_encoder(kind, embedding_size=32)
    features, mask, note = bench(model)()
    assert_each_as_alone(features, mask, model)
    assert "only texts of equal length" in note


@pytest.mark.parametrize("pool", [None, "mean", "cls"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pools_and_types(bench, pool, dtype):
    model = make_encoder().to(dtype)
    features, mask, note = bench(model, pool=pool, max_length=21)()
    near = 1e-4 if dtype == torch.float32 else 0.1
    expected = plain(TEXTS, TOKENIZER, model, pool, max_length=21)
    torch.testing.assert_close((features, mask), expected, atol=near, rtol=near)
    assert note is None


def test_pairs_keep_their_token_types(bench):
    tokenizer = make_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    model, pairs = make_encoder(), list(zip(TEXTS[:50], TEXTS[50:100], strict=True))
    features, mask, _ = bench(model, tokenizer, [(list(pair), 0) for pair in pairs])()
    torch.testing.assert_close((features, mask), plain(pairs, tokenizer, model), atol=1e-4, rtol=1e-4)


def test_a_tokenizer_that_pads_on_the_left_is_followed(bench):
    model, tokenizer = make_encoder(), make_tokenizer(padding_side="left")
    features, mask, _ = bench(model, tokenizer)()
    assert torch.equal(mask, plain(TEXTS, tokenizer, model)[1])
    assert_each_as_alone(features, mask, model)


def test_the_padding_of_a_wrapped_tokenizer_is_not_taken_for_text(bench):
    model, tokenizer = make_encoder(), partial(TOKENIZER, padding=True)
    tokenizer.padding_side = "right"
    features, mask, _ = bench(model, tokenizer)()
    torch.testing.assert_close((features, mask), plain(TEXTS, TOKENIZER, model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_a_text_without_tokens_gets_zeros(bench, pool):
    encode = bench(make_encoder(), make_tokenizer(special=False), [("w1 w2", 0), ("", 0)], pool, cache_rows=9)
    assert encode([0, 0])[0][1].any()
    features, mask, _ = encode([0, 1])
    assert mask.tolist() == [[1, 1], [0, 0]]
    assert not features[1].any()
    assert encode([1])[1].shape == (1, 0)


class Table(nn.Embedding):
    def __init__(self, after=lambda self, x: x):
        super().__init__(100, 8)
        self.after = after

    def forward(self, input_ids, attention_mask):
        return self.after(self, super().forward(input_ids))


@pytest.mark.parametrize(("pool", "rows"), [(None, 2000), ("cls", 100)])
def test_the_cache_skips_the_encoder_for_as_many_texts_as_fit(bench, pool, rows, monkeypatch):
    computed, cut = [], Grouping.cut
    monkeypatch.setattr(Grouping, "cut", lambda self, *args: computed.append(args) or cut(self, *args))
    encode = bench(make_encoder(), pool=pool, cache_rows=rows)
    first, again = encode()[0], encode(range(299, -1, -1))[0]
    torch.testing.assert_close(again.flip(0), first, atol=1e-4, rtol=1e-4)
    before, after = (len(texts) if pool else lengths[texts].sum() for texts, lengths in computed)
    assert 0.98 * rows <= before - after <= 1.02 * rows


def test_a_model_that_cannot_be_captured_runs_plainly(bench, device):
    model = Table(lambda self, x: x * 2 if x.isfinite().all() else x)
    features, mask, note = bench(model)()
    ids = TOKENIZER(TEXTS, padding=True, return_tensors="pt")["input_ids"]
    torch.testing.assert_close(features, model(ids, mask) * mask[..., None])
    assert note is None if device == "cpu" else "without CUDA graphs" in note


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda self, x: x + x.mean(0), "with the other texts in its batch"),
        (lambda self, x: x + torch.randn_like(x), "change from call to call"),
        (lambda self, x: x[:, 0], r"it gave shape \[1, 8\]; pass the model without its head"),
        (lambda self, x: 1 / 0, "the encoder failed: ZeroDivisionError"),
    ],
)
def test_an_unfit_model_is_refused(bench, after, message):
    with pytest.raises(ModelError, match=message):
        bench(Table(after))


@pytest.mark.parametrize("grouping", [Grouping(4096, 0.0, 250), Grouping(2048, 0.9), Grouping(64, 1.0)])
def test_groups_hold_each_text_once_with_little_padding(grouping):
    lengths = np.random.default_rng(0).lognormal(4, 0.9, 1800).clip(1, 250).astype(np.int64)
    groups = list(grouping.cut(np.arange(1800), lengths))
    assert sorted(np.concatenate([group.texts for group in groups])) == list(range(1800))
    for texts, width in groups:
        assert lengths[texts].max() <= width <= 250
        assert len(texts) == 1 or len(texts) * width <= grouping.budget
    assert sum(len(texts) * width for texts, width in groups) < 1.12 * lengths.sum()
