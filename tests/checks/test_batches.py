"""A `per: batch` model that would give wrong results is refused, and a right one never is."""

import random

import pytest
import torch
import torch.nn.functional as F
from batch_stage import BatchStage
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from stepline import SetupError, Stage
from stepline.workers.errors import ModelError, RowsMixError

FLOATS = "float32[8]"
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Layers(nn.Module):
    """Runs `function(self, xs, real, lengths)`, where `real` is `[n, T, 1]`."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.calls = function, 0
        self.linear, self.conv, self.table = nn.Linear(8, 8), nn.Conv1d(8, 8, 5), nn.Embedding(50, 8)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, xs, lengths):
        xs = xs if xs.is_floating_point() else self.table(xs)
        real = torch.arange(xs.shape[1], device=xs.device) < lengths[:, None]
        return self.function(self, self.linear(xs), real[..., None], lengths)

    def convolve(self, xs, padding=0):
        return self.conv(F.pad(xs.mT, (padding, padding))).mT


def packed(self, xs, real, lengths):
    return pad_packed_sequence(self.rnn(pack_padded_sequence(xs, lengths.cpu(), True))[0], True)


def by_fft(self, xs, real, lengths):
    """A causal convolution. Padding cancels out, but for its rounding."""
    size, kernel = 2 * xs.shape[1], 0.9 ** torch.arange(xs.shape[1], device=xs.device)[:, None]
    product = torch.fft.rfft(xs.float(), size, 1) * torch.fft.rfft(kernel, size, 0)
    return torch.fft.irfft(product, size, 1)[:, : xs.shape[1]].to(xs.dtype), lengths


def masked_afterwards(self, xs, real, lengths):
    weights = (xs[..., :1] / 16).softmax(1) * real
    return (xs * weights).sum(1) / weights.sum(1)


def old_style_mask(self, xs, real, lengths):
    return (xs @ xs.mT - 10_000 * ~real.mT).softmax(2) @ xs, lengths


def caches_a_table(self, xs, real, lengths):
    if len(getattr(self, "places", ())) < xs.shape[1]:
        self.places = torch.arange(xs.shape[1], device=xs.device)[:, None]
    return xs + self.places[: xs.shape[1]], lengths


RIGHT = {
    "mean": lambda self, xs, real, lengths: (xs * real).sum(1) / lengths[:, None],
    "overflow": lambda self, xs, real, lengths: ((4 * xs).exp() * real).sum(1),
    "attention": lambda self, xs, real, lengths: (self.encoder(xs, src_key_padding_mask=~real[..., 0]), lengths),
    "labels": lambda self, xs, real, lengths: {"label": self.encoder(xs, None, ~real[..., 0])[:, 0].argmax(1)},
    "convolution": lambda self, xs, real, lengths: (self.convolve(xs), lengths - 4),
    **{each.__name__: each for each in (packed, by_fft, masked_afterwards, old_style_mask, caches_a_table)},
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_passes_in_every_type(name, device):
    for takes in (FLOATS, "int64"):
        for dtype in ("float32", "bfloat16", "float16"):
            assert BatchStage(Layers(RIGHT[name]), takes, device, dtype=dtype).probed.notes == []


READS_PADDING = {
    "mean": lambda self, xs, real, lengths: xs.mean(1),
    "divides by the width": lambda self, xs, real, lengths: (xs * real).mean(1),
    "by the longest": lambda self, xs, real, lengths: (xs * real).sum(1) / lengths.max(),
    "mean after attention": lambda self, xs, real, lengths: self.encoder(xs, None, ~real[..., 0]).mean(1),
    "last step": lambda self, xs, real, lengths: xs[:, -1],
    "backward RNN": lambda self, xs, real, lengths: (self.rnn(xs)[0], lengths),
    "convolution": lambda self, xs, real, lengths: (self.convolve(xs, 2), lengths),
    "below 16-bit rounding": lambda self, xs, real, lengths: (xs + xs.mean(1, keepdim=True) / 64, lengths),
    "its lengths": lambda self, xs, real, lengths: (xs, torch.full_like(lengths, xs.shape[1])),
}


@pytest.mark.parametrize("name", READS_PADDING)
def test_a_model_that_padding_changes_is_refused(name, device):
    for takes, dtype in [(FLOATS, "float32"), ("int64", "bfloat16")]:
        with pytest.raises(RowsMixError, match=r"^padding changes the output.*Use lengths.*pad: off"):
            BatchStage(Layers(READS_PADDING[name]), takes, device, dtype=dtype)


def test_a_maximum_that_zeros_would_win_only_on_other_input_is_refused():
    with pytest.raises(RowsMixError, match="padding changes"):
        BatchStage(lambda xs, lengths: xs.amax(1), FLOATS)


@pytest.mark.parametrize(("pad", "notes"), [("off", 0), ("auto", 1)])
def test_without_padding_only_equal_lengths_share_a_batch(pad, notes):
    stage, queries = (
        BatchStage(lambda xs, lengths: xs.mean(1), FLOATS, pad=pad),
        [torch.randn(n, 8) for n in (3, 5) * 2],
    )
    torch.testing.assert_close(stage.run(queries), [query.mean(0, keepdim=True) for query in queries])
    assert stage.batches == [[5, 5], [3, 3]]
    assert ["equal length" in note for note in stage.probed.notes] == [True] * notes


def counts_calls(self, xs, real, lengths):
    self.calls += 1
    return xs, lengths


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, xs, real, lengths: (xs - xs.mean(0), lengths), "affect each other.*only the others.*per: query"),
        (lambda self, xs, real, lengths: (xs / xs.abs().max().clamp(min=500), lengths), "when only the others do"),
        (lambda self, xs, real, lengths: (xs * len(xs), lengths), "when a query runs alone"),
        (lambda self, xs, real, lengths: (xs * (1 + (len(xs) > 20)), lengths), "when a query runs alone"),
        (lambda self, xs, real, lengths: (xs + random.random(), lengths), "differs between two calls"),
        (counts_calls, "changes self.calls"),
        (lambda self, xs, real, lengths: xs, r"follows the length of its input; return \[n, ...\]"),
        (lambda self, xs, real, lengths: xs[:, 0].squeeze(), r"For n = 1 it gave \[8\]"),
        (lambda self, xs, real, lengths: (xs, lengths, None), r"it gave \(\[3, 16, 8\], \[3\], a NoneType\)"),
        (lambda self, xs, real, lengths: (xs, lengths / 2), r"should be int64\[n\].*float32\[3\]"),
    ],
)
@pytest.mark.parametrize("pad", ["on", "auto"])
def test_an_unfit_model_is_refused_with_the_cause(function, message, pad):
    with pytest.raises(ModelError, match=message):
        BatchStage(Layers(function), FLOATS, pad=pad)


def test_a_model_without_lengths_is_told_of_them():
    with pytest.raises(ModelError, match=r"called as forward\(xs, lengths\): TypeError"):
        BatchStage(nn.Linear(8, 8), FLOATS)


def test_a_model_that_draws_runs_with_a_note():
    assert (
        "will not repeat" in BatchStage(lambda xs, lengths: (xs + torch.rand_like(xs), lengths), FLOATS).probed.notes[0]
    )
    assert BatchStage(lambda xs, lengths: (xs + 0 * torch.rand(()), lengths), FLOATS).probed.notes == []


def test_a_fault_that_only_real_input_sets_off_is_found_while_running(device):
    def long_inputs_leak(xs, lengths):
        return (xs + (xs.shape[1] > 100) * xs.mean(0)), lengths

    stage = BatchStage(long_inputs_leak, FLOATS, device)
    with pytest.raises(RowsMixError, match="affect each other"):
        stage.run([torch.randn(200, 8) for _ in range(4)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per": "query", "pad": "off"}, "pad is only for per: batch"),
        ({"per": "batch", "generate": {"max_steps": 3}}, "generate needs a model with state, and per: batch has none"),
        ({"per": "batch", "context": {"speaker": "int64"}}, "context needs a model with state"),
    ],
)
def test_a_setting_that_cannot_apply_is_an_error(settings, message):
    with pytest.raises(SetupError, match=message):
        Stage("m.py:M", **settings)
