"""Fused and merged branches give the loop's results, and are only made of operations that allow it."""

import pytest
import torch
import torch.nn.functional as F
from nn.twins import Net, compare, convs, inference, mlps, training
from torch import nn

from stepline.nn.branches import cache, rewrite

kernels = pytest.importorskip("stepline.nn.branches.conv_kernels")


@pytest.fixture(autouse=True)
def rewrite_everything(graphed, monkeypatch):
    monkeypatch.setattr(rewrite, "SMALLEST", 0)
    if graphed == "cpu":  # A tape cannot record Triton. test_conv_kernels.py covers the kernels.
        monkeypatch.setattr(kernels, "pool", plain_pool)
        monkeypatch.setattr(kernels, "_is_ordinary", lambda gradient: False)
        monkeypatch.setattr(kernels, "direct_conv_pool", plain_conv_pool)
        monkeypatch.setattr(kernels, "_to_tf32", torch.clone)
        monkeypatch.setattr(rewrite, "_to_channels_last", lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1))


def plain_pool(full, bias, window, activation):
    return F.max_pool2d(full.contiguous() + bias[:, None, None], window, return_indices=True)


def plain_conv_pool(x, weight, bias, window, relu, precision):
    return F.max_pool2d(F.conv2d(x, weight, bias), window).clamp(min=0 if relu else -torch.inf)


class Words(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.conv, self.finish = nn.Conv1d(5, 4, 3, bias=False), finish

    def forward(self, x):
        return self.finish(self.conv(x))


def pooled_image():
    return nn.Sequential(nn.Conv2d(5, 4, (2, 3), padding=1), nn.ReLU(), nn.MaxPool2d((3, 2)))


def words(finish):
    return lambda: [Words(finish)]


FUSED, MERGED = "fused with their pools", "branches merged"
CASES = {
    "convs": (convs, (3, 5, 12), 1, FUSED),
    "nets on one input": (lambda: [Net(), Net(), Net()], (3, 1, 12, 12), 1, MERGED),
    "nets on their own inputs": (lambda: [Net(), Net()], (3, 1, 12, 12), 2, FUSED),
    "one net repeated": (lambda: [Net()] * 2, (3, 1, 12, 12), 1, MERGED),
    "linear layers": (mlps, (2, 4, 6), 1, MERGED),
    "strided convs": (lambda: [nn.Conv1d(5, n, 3, 2) for n in (2, 4)], (3, 5, 12), 1, MERGED),
    "in place": (words(lambda y: F.max_pool1d(F.relu(y, inplace=True), y.size(2))), (3, 5, 12), 1, FUSED),
    "adaptive": (words(lambda y: F.adaptive_max_pool1d(y.sigmoid(), 1)), (3, 5, 12), 1, FUSED),
    "remainder": (words(lambda y: F.max_pool1d(y, 3)), (3, 5, 12), 1, FUSED),
}


@pytest.mark.parametrize("case", CASES)
def test_rewritten_branches_follow_the_loop(graphed, case):
    make, shape, inputs, runs_as = CASES[case]
    compare(make(), graphed, training(*shape, inputs=inputs), runs_as=runs_as)
    compare(
        make(), graphed, inference(*shape), runs_as="inside their pools" if runs_as == FUSED and inputs == 1 else MERGED
    )


@pytest.mark.parametrize(("make", "shape"), [(convs, (3, 5, 12)), (lambda: [pooled_image()], (3, 5, 9, 8))])
def test_an_input_of_many_channels_is_transposed_once(graphed, make, shape, monkeypatch):
    monkeypatch.setattr(rewrite, "MANY_CHANNELS", 5)
    model = compare(make(), graphed, training(*shape), runs_as="channels last")
    assert all(parameter.grad.is_contiguous() for parameter in model.parameters())
    compare(make(), graphed, inference(*shape), runs_as="inside their pools, channels last")


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: F.max_pool1d(y.tanh(), 10) + y.mean(),
        lambda y: (F.max_pool1d(y := y.relu(), 10), y),
        lambda y: F.max_pool1d(y.sin(), 10),
        lambda y: F.max_pool1d(y, 3, 2),
        lambda y: F.max_pool1d(y, 2, padding=1),
        lambda y: F.max_pool1d(y, 3, ceil_mode=True),
        lambda y: F.max_pool1d(y, 2, return_indices=True),
    ],
    ids=["used twice", "returned", "not monotonic", "overlapping", "padded", "ceil", "indices"],
)
def test_what_cannot_be_fused_is_left_alone(graphed, finish, monkeypatch):
    monkeypatch.setattr(cache, "agree_in_norm", lambda *_, **__: True)
    model = compare([Words(finish)], graphed, inference(3, 5, 12))
    assert model.explain()[0].endswith("one graph")


def test_a_rewrite_that_gives_other_results_is_dropped(graphed, monkeypatch):
    monkeypatch.setitem(rewrite._ACTIVATIONS, torch.Tensor.neg, "neg")
    model = compare([Words(lambda y: F.max_pool1d(y.neg(), 10))], graphed, training(3, 5, 12))
    assert model.explain()[0].endswith("one graph")


def test_a_rewrite_that_gives_nan_is_dropped(graphed, monkeypatch):
    monkeypatch.setattr(kernels, "conv_pool", lambda *args, fused=kernels.conv_pool: fused(*args) * torch.nan)
    model = compare([Words(lambda y: F.max_pool1d(y, 10))], graphed, inference(3, 5, 12))
    assert model.explain()[0].endswith("one graph")


def test_merged_branches_keep_their_gradients_apart(graphed):
    def script(model, randn):
        for _ in range(5):
            x = randn(3, 1, 12, 12).requires_grad_()
            (slope,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
            slope.square().sum().backward()
            yield slope

    model = compare([Net(), Net()], graphed, script, runs_as=MERGED)
    assert all(parameter.grad is None for parameter in model[1].parameters())
