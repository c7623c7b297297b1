"""Builds a layer with its inputs, and the float64 answer to compare with."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn.functional import linear

from stepline.workers.compile.kernels.layer import Weights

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

    def to(self, device):
        self.module.to(device)
        self.x, self.state = self.x.to(device), tuple(part.to(device) for part in self.state)
        return self

    @property
    def weights(self):
        module = self.module
        return Weights(*module.parameters()) if self.state else Weights(module.weight, None, module.bias)

    def by_module(self):
        return call(self.module, self.x, self.state)

    def by_backend(self, layers):
        return torch.cat(layers.run(self.kind, self.x, self.state, self.weights), 1)

    def steps_by_backend(self, layers, xs):
        return torch.cat(layers.run_steps(self.kind, xs.flatten(0, 1), self.state, self.weights), 1)

    def exact_steps(self, xs):
        module, state, outputs = copy.deepcopy(self.module).double(), tuple(part.double() for part in self.state), []
        for x in xs.double():
            outputs.append(call(module, x, state))
            state = outputs[-1].chunk(len(state), 1)
        return torch.cat(outputs)

    def exact(self):
        return call(copy.deepcopy(self.module).double(), self.x.double(), tuple(part.double() for part in self.state))

    def worst_error(self, got, precision):
        """The largest error of any one output, as a share of what is allowed. Above 1, `got` is wrong.

        Each dot product may err by `precision` times the sum of its terms' sizes, and the gates pass that on.
        """
        w_ih, w_hh, b_ih, b_hh = (None if w is None else w.double() for w in self.weights)
        state = [part.double() for part in self.state]
        sums, sizes = [], []
        for x, w, b in zip([self.x.double(), *state[:1]], (w_ih, w_hh), (b_ih, b_hh), strict=False):
            gates = {"lstm_cell": 4, "gru_cell": 3}.get(self.kind, 1)
            sums += linear(x, w, b).chunk(gates, 1)
            sizes += linear(x.abs(), w.abs(), None if b is None else b.abs()).chunk(gates, 1)
        want, last_terms = _apply_gates(self.kind, sums, state)
        # Beside the products, the gates round too, and so does any result below float32's normal range.
        allowed = 1.5e-6 * last_terms + 2.0**-149 * (self.x.shape[1] + want.shape[1])
        for i, size in enumerate(sizes):
            moved = ([*sums[:i], sums[i] + sign * precision * size, *sums[i + 1 :]] for sign in (-1, 1))
            allowed += torch.maximum(*((_apply_gates(self.kind, each, state)[0] - want).abs() for each in moved))
        return ((got.double() - want).abs() / allowed).nan_to_num(torch.inf).max().item()


def _apply_gates(kind, sums, state):
    """The outputs from the input's sums and then the state's, and the sizes of the terms that are added last."""
    if kind == "lstm_cell":
        write, forget, candidate, read = (a + b for a, b in zip(sums[:4], sums[4:], strict=True))
        kept, new = forget.sigmoid() * state[1], write.sigmoid() * candidate.tanh()
        # A GPU's sigmoid gives 0 for a result below float32's normal range.
        size = kept.abs() + new.abs() + 1e-30 * (forget.minimum(write).minimum(read) < -80) * (1 + state[1].abs())
        return torch.cat([read.sigmoid() * (kept + new).tanh(), kept + new], 1), torch.cat([size, size], 1)
    if kind == "gru_cell":
        reset, update = (sums[0] + sums[3]).sigmoid(), (sums[1] + sums[4]).sigmoid()
        candidate = (sums[2] + reset * sums[5]).tanh()
        return candidate + update * (state[0] - candidate), candidate.abs() + state[0].abs()
    output = {"rnn_tanh_cell": torch.tanh, "rnn_relu_cell": torch.relu}.get(kind, torch.clone)(sum(sums))
    return output, output.abs() * (kind == "rnn_tanh_cell")


def call(module, x, state):
    """All of the module's outputs, side by side."""
    if len(state) == 2:
        return torch.cat(module(x, state), 1)
    return module(x, *state)


def error(got, want):
    """The relative error of the worst row."""
    return ((got.double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
