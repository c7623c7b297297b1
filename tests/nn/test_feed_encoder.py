"""The feed's reader, encoder and buffer in one process, which is quick enough for many kinds of model."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from batch_stage import BatchStage, taped_cpu
from nn.feed_cases import make_encoder, make_items, make_tokenizer, plain
from torch import nn

from stepline.nn.feed.features import FeatureBuffer, Options, starts
from stepline.nn.feed.models import Encoder, Read, Reader
from stepline.workers.errors import ModelError

ITEMS = make_items(120)
TEXTS = [text for text, _ in ITEMS]
TOKENIZER = make_tokenizer()


class Parts:
    """A feed's parts, joined by hand. With `cuda` or a taped CPU, the encoder's graphs are not yet turned on."""

    def __init__(self, model, device="cpu", tokenizer=TOKENIZER, items=ITEMS, pool=None, max_length=256):
        self._reader, self._items = Reader(items, tokenizer, max_length, makes_keys=False), items
        encoder = Encoder(copy.deepcopy(model), pool)
        self._sizes = {name: encoder.table_sizes.get(name) for name in self._reader.encode(None)}
        self.stage = BatchStage(encoder, dict.fromkeys(self._sizes, "int32"), device, pad="auto", max_input=max_length)
        place = torch.empty(0, device="cuda" if device == "cuda" else "cpu").device
        pads_left = tokenizer.padding_side == "left"
        options = Options(len(items), len(items), max_length, pool, pads_left, place, place, 1, 0, 60)
        self._buffer = FeatureBuffer(options, self.stage.probed.spec.gives)

    def encode(self):
        """The features and the mask of all the items, as one batch."""
        tokens, lengths, _, _ = self._reader.encode(Read(list(range(len(self._items))), 0, self._sizes))
        texts = torch.from_numpy(tokens).split(lengths.tolist())
        block = torch.cat(self.stage.run([dict(zip(self._sizes, text.T, strict=True)) for text in texts]))
        first_rows, _ = self._buffer.assign(1, lengths, [])
        heights = self._buffer.heights(lengths)
        rows = np.arange(len(block)) + (first_rows - starts(heights)).repeat(heights)
        self._buffer.write(rows, [block.view(torch.uint8).numpy()])
        return tuple(each.cpu() for each in self._buffer.gather(first_rows, lengths))


@pytest.fixture(params=["taped", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphed(request, monkeypatch):
    return taped_cpu(monkeypatch) if request.param == "taped" else "cuda"


def assert_each_as_alone(features, mask, model, tokenizer=TOKENIZER):
    for i in range(0, len(TEXTS), 7):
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
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        ("modernbert", {"local_attention": 8}),
        ("llama", {}),
    ],
)
def test_each_text_gets_the_features_that_it_has_alone_from_a_graph(graphed, kind, options):
    model = make_encoder(kind, **options)
    parts = Parts(model, graphed)
    assert parts.stage.capture_ahead() and parts.stage.probed.notes == []
    assert_each_as_alone(*parts.encode(), model)
    assert len(parts.stage.runner._graphs._graphs) > 1 and not parts.stage.runner._graphs.failures


def test_an_encoder_that_makes_tensors_on_the_host_gives_the_same_features(device):
    """MPNet does, so no CUDA graph holds it."""
    model = make_encoder("mpnet")
    assert_each_as_alone(*Parts(model, device).encode(), model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["fnet", "convbert"])
def test_a_model_that_feels_padding_gets_none(device, kind, dtype):
    if (kind, dtype) == ("fnet", torch.bfloat16):
        pytest.skip("torch has no FFT in bfloat16")
    model = make_encoder(kind, embedding_size=32).to(dtype)
    parts = Parts(model, device)
    features, mask = parts.encode()
    assert "only inputs of equal length" in parts.stage.probed.notes[0]
    assert all(len(set(lengths)) == 1 for lengths in parts.stage.batches)
    if dtype == torch.float32:
        assert_each_as_alone(features, mask, model)


@pytest.mark.parametrize("pool", [None, "mean", "cls"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pools_and_types(graphed, pool, dtype):
    model = make_encoder().to(dtype)
    parts = Parts(model, graphed, pool=pool, max_length=21)
    assert parts.stage.capture_ahead() and parts.stage.probed.notes == []
    near = 1e-4 if dtype == torch.float32 else 0.1
    torch.testing.assert_close(
        parts.encode(), plain(TEXTS, TOKENIZER, model, pool, max_length=21), atol=near, rtol=near
    )


def test_pairs_keep_their_token_types_unless_the_encoder_has_only_one(device):
    tokenizer = make_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    model, pairs = make_encoder(), list(zip(TEXTS[:50], TEXTS[50:100], strict=True))
    items = [(list(pair), 0) for pair in pairs]
    found = Parts(model, device, tokenizer, items).encode()
    torch.testing.assert_close(found, plain(pairs, tokenizer, model), atol=1e-4, rtol=1e-4)

    model = make_encoder(type_vocab_size=1)
    assert_each_as_alone(*Parts(model, device, tokenizer).encode(), model)
    with pytest.raises(ModelError, match="gave id 1, and the encoder has 1 embeddings for token_type_ids"):
        Parts(model, device, tokenizer, items).encode()


def test_a_tokenizer_that_pads_on_the_left_is_followed(device):
    model, tokenizer = make_encoder(), make_tokenizer(padding_side="left")
    features, mask = Parts(model, device, tokenizer).encode()
    assert torch.equal(mask, plain(TEXTS, tokenizer, model)[1])
    assert_each_as_alone(features, mask, model)


def test_the_padding_of_a_wrapped_tokenizer_is_not_taken_for_text():
    model, tokenizer = make_encoder(), partial(TOKENIZER, padding=True)
    tokenizer.padding_side = "right"
    found = Parts(model, tokenizer=tokenizer).encode()
    torch.testing.assert_close(found, plain(TEXTS, TOKENIZER, model), atol=1e-4, rtol=1e-4)


def test_a_tokenizer_that_does_not_truncate_is_refused():
    with pytest.raises(ModelError, match="it must truncate"):
        Reader(ITEMS, lambda texts, **_: TOKENIZER(texts), 20, False).encode(Read([*range(50)], 0, {"input_ids": None}))


class Table(nn.Embedding):
    def __init__(self, after):
        super().__init__(100, 8)
        self.after = after

    def forward(self, input_ids, attention_mask):
        return self.after(super().forward(input_ids))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda x: x[:, 0], r"it gave shape \[3, 8\]; pass the model without its head"),
        (lambda x: 1 / 0, "(?s)it raised ZeroDivisionError.*in <lambda>"),
    ],
)
def test_an_unfit_model_is_refused(after, message):
    with pytest.raises(ModelError, match=message):
        Parts(Table(after))
