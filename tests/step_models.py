"""Step models for the compiler and the state store: random graphs of operations, transformers, and large state."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


class RandomGraph(nn.Module):
    """A seeded graph over tokens, whose cycles run through any of its state tensors. It forgets, so it is stable."""

    def __init__(self, seed, uses_kv=False):
        super().__init__()
        torch.manual_seed(seed)
        chance, self.states = random.Random(seed), seed % 4 + 1
        names = [name for name in OPERATIONS if uses_kv or not name.startswith("attend")]
        self.plan, values = [], 1 + self.states
        for number in range(chance.randint(3, 12)):
            name = chance.choice(["attend", "attend_window"]) if uses_kv and number == 1 else chance.choice(names)
            self.plan.append((name, chance.randrange(max(0, values - 3), values), chance.randrange(values)))
            values += 1
        self.kept = [chance.randrange(values) for _ in range(self.states)]
        self.given = [values - 1, chance.randrange(values)]
        self.embed, self.place = nn.Embedding(50, WIDTH), nn.Embedding(400, WIDTH)
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.plan)
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.register_buffer("wide", torch.rand(300))

    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long), [torch.full((n, WIDTH), i / 4) for i in range(self.states)]

    def step(self, x, state):
        return self.compute(x, state, None)

    def compute(self, x, state, kv):
        count, tensors = state
        values = [self.embed(x) + self.place(count if kv is None else kv.position), *tensors]
        for (name, a, b), linear in zip(self.plan, self.linears, strict=True):
            values.append(OPERATIONS[name](self, linear, values[a], values[b], kv))
        kept = [values[i] if i <= self.states else values[i] / 4 for i in self.kept]
        return torch.cat([values[i] for i in self.given], 1), (count + 1, kept)


class RandomTransformer(RandomGraph):
    def __init__(self, seed):
        super().__init__(seed, uses_kv=True)

    def step(self, x, state, kv):
        return self.compute(x, state, kv)


def in_place(m, linear, a, b, kv):
    out = torch.zeros(len(a), WIDTH)
    out[:, :3] = a[:, 5:]
    out.view(-1, 2, 4)[:, 1] += b[:, :4]
    return out.mul_(0.5)


def by_row_number(m, linear, a, b, kv):
    places = torch.arange(len(a)) * WIDTH + 2 + (b[:, 0] * 0).long()
    return a.flatten()[places][:, None] / 2 + b / 2


def attend(m, linear, a, b, kv, window=None):
    keys = linear(b).view(-1, 2, 1, 4)
    return kv.attend(a.view(-1, 2, 4), keys[:, 0], keys[:, 1], window=window).flatten(1)


OPERATIONS = {
    "linear": lambda m, linear, a, b, kv: linear(a),
    "product": lambda m, linear, a, b, kv: a @ linear.weight,
    "mix": lambda m, linear, a, b, kv: a.tanh() * b.sigmoid(),
    "norm": lambda m, linear, a, b, kv: F.layer_norm(torch.cat([a, b + 3], 1), [2 * WIDTH])[:, ::2] / 2,
    "rms": lambda m, linear, a, b, kv: F.rms_norm(a + 2, [WIDTH], linear.bias),
    "halves": lambda m, linear, a, b, kv: torch.cat([a.chunk(2, 1)[1], b.split(4, 1)[0]], 1),
    "batch_last": lambda m, linear, a, b, kv: (a.T.softmax(0) + b.T / 2).T,
    "merged_rows": lambda m, linear, a, b, kv: (a.reshape(-1, 2).cumsum(1) / 2).view(len(b), WIDTH),
    "outer": lambda m, linear, a, b, kv: (a[:, :, None] * m.wide + b[:, :, None]).cos().mean(2),
    "einsum": lambda m, linear, a, b, kv: torch.einsum("bij,bj->bi", (a[:, :, None] * b[:, None]).tanh(), b.tanh() / 8),
    "residual_cell": lambda m, linear, a, b, kv: linear(a + m.cell(a, b)),
    "residual_linear": lambda m, linear, a, b, kv: m.cell(linear(a) + b, b),
    "cell": lambda m, linear, a, b, kv: m.cell(a, b),
    "largest": lambda m, linear, a, b, kv: torch.stack([a, b], 2).max(2).values,
    "in_place": in_place,
    "by_row_number": by_row_number,
    "attend": attend,
    "attend_window": lambda *arguments: attend(*arguments, window=37),
}


class Transformer(nn.Module):
    """Two layers on `kv` alone. It gives logits, or with `speaks` the next token, which follows from the whole past."""

    def __init__(self, window=None, positions=400, speaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.place = nn.Embedding(50, 32), nn.Embedding(positions, 32) if positions else None
        self.layers = nn.ModuleList(nn.Linear(32, 64) for _ in range(2))
        self.head, self.window, self.speaks = nn.Linear(32, 50), window, speaks

    def step(self, x, kv):
        x = self.embed(x) + (self.place(kv.position) if self.place else 0)
        for layer in self.layers:
            q, k, v = layer(F.layer_norm(x, [32])).view(-1, 4, 16).split([2, 1, 1], 1)
            x = x + 3 * kv.attend(q, k, v, window=self.window).flatten(1)
        return self.head(x).argmax(1) if self.speaks else self.head(x)


class Notebook(nn.Module):
    """Large state of whole numbers: pages that it writes in place, and two that it swaps."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.arange(256.0) % 7)

    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long), torch.ones(n, 256, 512), torch.zeros(n, 4096), torch.ones(n, 4096)

    def step(self, x, state):
        at, pages, left, right = state
        pages[torch.arange(len(x)), at % 256] = x[:, None].float()
        y = (pages[:, :, 5] * self.weights).sum(1) + left[:, 9]
        return y.long() % 50, (at + 1, pages, right, (left + x[:, None]) % 11)


class FlushingNotebook(Notebook):
    def flush(self, state):
        return state[1][:, :, 0].sum(1).long(), torch.ones(len(state[0]), dtype=torch.bool)
