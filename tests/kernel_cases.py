"""Builds a layer with its inputs, and the float64 answer to compare with."""

import copy
from functools import partial

import torch
from torch import nn

from stepline.workers.kernels.layer import Weights

MODULES = {
    "lstm_cell": nn.LSTMCell,
    "gru_cell": nn.GRUCell,
    "rnn_tanh_cell": nn.RNNCell,
    "rnn_relu_cell": partial(nn.RNNCell, nonlinearity="relu"),
    "linear": nn.Linear,
}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Case:
    def __init__(self, kind, batch, inputs, width, dtype=torch.float32, device="cpu", bias=True):
        torch.manual_seed(batch + inputs + width)
        self.kind = kind
        self.module = MODULES[kind](inputs, width, bias=bias).to(device, dtype)
        self.x = torch.randn(batch, inputs).to(device, dtype)
        parts = {"linear": 0, "lstm_cell": 2}.get(kind, 1)
        self.state = tuple(torch.randn(batch, width).to(device, dtype) for _ in range(parts))

    def by_module(self):
        return call(self.module, self.x, self.state)

    def by_backend(self, layers):
        module = self.module
        weights = Weights(*module.parameters()) if self.state else Weights(module.weight, None, module.bias)
        return torch.cat(layers.run(self.kind, self.x, self.state, weights), 1)

    def steps_by_backend(self, layers, xs):
        return torch.cat(
            layers.run_steps(self.kind, xs.flatten(0, 1), self.state, Weights(*self.module.parameters())), 1
        )

    def exact_steps(self, xs):
        module, state, outputs = copy.deepcopy(self.module).double(), tuple(part.double() for part in self.state), []
        for x in xs.double():
            outputs.append(call(module, x, state))
            state = outputs[-1].chunk(len(state), 1)
        return torch.cat(outputs)

    def exact(self):
        return call(copy.deepcopy(self.module).double(), self.x.double(), tuple(part.double() for part in self.state))


def call(module, x, state):
    """All of the module's outputs, side by side."""
    if len(state) == 2:
        return torch.cat(module(x, state), 1)
    return module(x, *state)


def error(got, want):
    """The relative error of the worst row."""
    return ((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
