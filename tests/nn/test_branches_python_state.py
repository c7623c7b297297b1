"""A graph runs no Python. Whatever Python would have changed the result must be noticed."""

import random
from collections import UserDict
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nn.twins import CALLS, compare, inference, loss_of, mlps, training
from torch import nn

SCALE = 1.0


class Slotted:
    __slots__ = ("offset",)


class Options(Slotted):
    __slots__ = ("extra",)

    def __init__(self):
        self.offset, self.extra = 0.0, UserDict(offset=0.0)


class Tuned(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(6, 3), nn.Parameter(torch.ones(1))
        self.config, self.weights, self.table = SimpleNamespace(power=1), [1.0], np.ones(1)
        self.options = Options()

    def forward(self, x):
        return self.finish(self.layer(x) * self.gain * self.weights[0] * float(self.table[0])) ** self.config.power

    def finish(self, y):
        return y * SCALE + self.shift + self.options.offset + self.options.extra["offset"]


CHANGES = {
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    "class attribute": lambda model, patch: patch.setattr(Tuned, "shift", 1.0),
    "shadowing attribute": lambda model, patch: setattr(model[0], "shift", 1.0),
    "method": lambda model, patch: patch.setattr(Tuned, "finish", lambda self, y: -y),
    "config": lambda model, patch: setattr(model[0].config, "power", 2),
    "inherited slot": lambda model, patch: setattr(model[0].options, "offset", 1.0),
    "UserDict": lambda model, patch: model[0].options.extra.update(offset=1.0),
    "list": lambda model, patch: model[0].weights.insert(0, 3.0),
    "array": lambda model, patch: model[0].table.fill(2),
    "equal parameter": lambda model, patch: setattr(model[0], "gain", nn.Parameter(model[0].gain.detach().clone())),
    "equal matrix": lambda model, patch: setattr(model[0].layer, "weight", deepcopy(model[0].layer.weight)),
    "parameter data": lambda model, patch: setattr(model[0].gain, "data", model[0].gain.data * 2),
    "submodule": lambda model, patch: setattr(model[0], "layer", model[1].layer),
    "hook": lambda model, patch: model[0].layer.register_forward_hook(lambda module, x, y: y + 1),
    "backward hook": lambda model, patch: model[0].register_full_backward_pre_hook(lambda module, g: (2 * g[0],)),
    "branch": lambda model, patch: model.append(model[0]),
    "dim": lambda model, patch: setattr(model, "dim", 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(graphed, change):
    def script(model, randn):
        with pytest.MonkeyPatch.context() as patch:
            for step in range(CALLS + 2):
                if step == CALLS:
                    CHANGES[change](model, patch)
                loss_of(y := model(randn(4, 6).requires_grad_())).backward()
                yield y

    compare([Tuned(), Tuned()], graphed, script, dim=1)


def test_an_object_that_refuses_unknown_attributes_is_watched_too(graphed):
    class Strict:
        def __getattr__(self, name):
            raise (AttributeError if name in ("__deepcopy__", "__setstate__") else KeyError)(name)

    modules = mlps()
    modules[0].options = Strict()
    compare(modules, graphed, inference(4, 6))


def test_hooks_fire_once_a_call(graphed):
    def script(model, randn):
        fired = []
        model[0][1].register_forward_hook(lambda module, x, y: fired.append(y))
        yield from training(4, 6)(model, randn)
        yield fired

    compare(mlps(), graphed, script, runs_as="has hooks")


def test_hooks_on_parameters_and_on_the_whole_need_no_loop(graphed):
    def script(model, randn):
        fired = []
        model.register_forward_hook(lambda module, x, y: y * 2)
        model[0][0].weight.register_hook(lambda gradient: fired.append(gradient.clone()))
        yield from training(4, 6)(model, randn)
        yield fired

    compare(mlps(), graphed, script, dim=1)


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function, self.calls = nn.Linear(6, 6), function, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def count(self, x):
    self.calls += 1
    return self.layer(x) * self.calls


def count_in_a_buffer(self, x):
    self.total += 1
    return self.layer(x) + self.total


def hook_a_tensor(self, x):
    (y := self.layer(x)).register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("function", "runs_as"),
    [
        (count, "changes Python state"),
        (count_in_a_buffer, "one graph"),
        (hook_a_tensor, "hook on a tensor"),
        (lambda self, x: self.layer(x) if x.sum() > 0 else -x, "reads a value on the host"),
        (lambda self, x: self.layer(x) + x[x > 0].sum(), "plain loop"),
        (lambda self, x: self.layer(x) * random.random(), "random numbers on the host"),
        (lambda self, x: self.layer(x) * np.random.rand(), "random numbers on the host"),
        (lambda self, x: x, "shares memory"),
        (lambda self, x: Doubled.apply(self.layer(x)), "one graph"),
        (lambda self, x: x @ Doubled.apply(self.layer.weight), "custom autograd function"),
        (lambda self, x: self.layer(x).detach() + x, "one graph"),
    ],
)
def test_odd_modules_train_as_in_the_loop(graphed, function, runs_as):
    def script(model, randn):
        random.seed(0)
        np.random.seed(0)
        yield from training(4, 6, steps=CALLS + 2)(model, randn)

    compare([Odd(function), *mlps()], graphed, script, runs_as=runs_as)


def test_an_input_changed_in_place_reaches_the_later_branches(graphed):
    modules = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)), *mlps()]
    compare(modules, graphed, inference(4, 6), dim=1, runs_as="changes its input in place")


def test_nested_and_integer_outputs(graphed):
    def script(model, randn):
        for _ in range(CALLS):
            (output, _), labelled = model(randn(4, 6))
            (output.sum() + labelled["scores"].square().sum()).backward()
            yield output, labelled

    pair = Odd(lambda self, x: (self.layer(x), self.layer(-x)))
    labelled = Odd(lambda self, x: {"scores": (y := self.layer(x)), "best": y.argmax(1)})
    compare([pair, labelled], graphed, script)


def test_recurrent_layers(graphed):
    def script(model, randn):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(CALLS):
            first, second = model(randn(5, 2, 6))
            (first[0].sum() + first[1].sum() + second[0].sum() + second[1].sum()).backward()
            optimizer.step()
            yield first, second

    compare([nn.GRU(6, 4), nn.RNN(6, 4)], graphed, script, runs_as="with gradients: one graph")


def test_an_error_in_a_branch_reaches_the_caller(graphed):
    def script(model, randn):
        for _ in range(CALLS):
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                model(randn(4, 5))
            yield model(randn(4, 6))

    compare(mlps(), graphed, script)
