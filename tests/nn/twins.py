"""Running the same script on a Branches and on the plain loop, and comparing all that it leaves behind."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from stepline import Branches

CALLS = 5
"""Enough for two plain calls, the one that captures, and two replays."""


class Plain(nn.ModuleList):
    def __init__(self, modules, dim):
        super().__init__(modules)
        self.dim = dim

    def forward(self, *inputs):
        outputs = [module(inputs[i % len(inputs)]) for i, module in enumerate(self)]
        return tuple(outputs) if self.dim is None else torch.cat(outputs, self.dim)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(1, 3, 3), nn.Conv2d(3, 4, 2, padding=1), nn.Linear(36, 2)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(self.second(x), 2).relu()
        return self.head(x.view(x.size(0), -1))


def convs():
    return [nn.Sequential(nn.Conv1d(5, 4, k), nn.Tanh(), nn.MaxPool1d(12 - k + 1)) for k in (3, 4, 5, 6)]


def mlps(*middle, count=3):
    return [nn.Sequential(nn.Linear(6, 8), *deepcopy(middle), nn.Tanh(), nn.Linear(8, 3)) for _ in range(count)]


def compare(modules, device, script, dim=None, runs_as="one graph", **tolerances):
    """`script(model, randn)` yields what to compare. Weights, buffers, gradients and the generator are added."""
    found = []
    for model in (Plain(deepcopy(modules), dim), Branches(deepcopy(modules), dim)):
        model.to(device)
        torch.manual_seed(1)
        seen = list(script(model, lambda *shape: torch.randn(shape, device=device)))
        gradients = [parameter.grad for parameter in model.parameters()]
        found.append((seen, dict(model.state_dict()), gradients, torch.rand(4, device=device)))
    torch.testing.assert_close(found[1], found[0], **{"rtol": 1e-4, "atol": 1e-5} | tolerances)
    assert any(runs_as in line for line in model.explain()), model.explain()
    return model


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum((y.float() + i).square().mean() for i, y in enumerate(outputs))


def training(*shape, inputs=1, steps=CALLS):
    def script(model, randn):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
        for _ in range(steps):
            xs = [randn(*shape).requires_grad_() for _ in range(inputs)]
            optimizer.zero_grad()
            loss_of(y := model(*xs)).backward()
            yield y, [x.grad for x in xs], [parameter.grad for parameter in model.parameters()]
            optimizer.step()

    return script


def inference(*shape, mode=torch.no_grad):
    def script(model, randn):
        with mode():
            yield [model(randn(*shape)) for _ in range(CALLS)]

    return script
