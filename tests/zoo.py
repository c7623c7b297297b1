"""Small models of every form. Most map tokens to tokens in integers, so any slip in order or state shows exactly."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

TOKENS = 101
POISON = 77


def mix(a, b):
    return (a * 31 + b + 1) % TOKENS


class Hash(nn.Module):
    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long)

    def step(self, x, state):
        return mix(state, x), mix(state, x)


class FloatHash(nn.Module):
    """Its state is floats that hold whole numbers, in a nest."""

    def initial_state(self, n):
        return {"a": [torch.ones(n, 1)], "b": (torch.zeros(n), None)}

    def step(self, x, state):
        a = mix(state["a"][0][:, 0], x + state["b"][0])
        return a.long(), {"b": [x.float(), None], "a": (a[:, None],)}


class OnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.full((1,), 5)
        self.register_buffer("recent", torch.zeros(1, 2, dtype=torch.long))

    def step(self, x):
        self.total = mix(self.total, x + self.recent[:, 0])
        self.recent = torch.stack([self.recent[:, 1], x], 1)
        return self.total


class InPlace(nn.Module):
    def initial_state(self, n):
        return torch.zeros(n)

    def step(self, x, state):
        state.mul_(3).add_(x).remainder_(TOKENS)
        return x.copy_(state), state


class Dropper(Hash):
    def step(self, x, state):
        state = mix(state, x)
        return state, state, state % 3 == 0


class Burster(FloatHash):
    def step(self, x, state):
        y, state = super().step(x, state)
        ys = mix(y[:, None], torch.arange(3))
        return ys, state, ys % 4 != 0

    def flush(self, state):
        ys = mix(state["a"][0].long(), torch.arange(5))
        return ys, ys % 2 == 0


class Double(nn.Module):
    def forward(self, x):
        return 2 * x % TOKENS


def mirror(xs):
    return torch.cat([xs.flip(1), xs[:, ::3], xs.new_ones(1, 1)], 1)


def mirror_batch(xs, lengths):
    """For `per: batch`: every other step from the last one back, after a 1 has been put in front."""
    xs = torch.cat([xs.new_ones(len(xs), 1), xs], 1)
    places = lengths[:, None] - torch.arange(0, xs.shape[1], 2, device=xs.device)
    return xs.gather(1, places.clamp(min=0)), lengths // 2 + 1


def total(xs, lengths):
    return (xs * (torch.arange(xs.shape[1], device=xs.device) < lengths[:, None])).sum(1) % TOKENS


class Talker(Hash):
    def done(self, y, state):
        return y % 13 == 5


class Prefilled(Talker):
    def prefill(self, xs, lengths, state):
        real = torch.arange(xs.shape[1]) < lengths[:, None]
        state = ((xs + 1) * real * torch.arange(1, xs.shape[1] + 1)).sum(1) % TOKENS
        return mix(state, lengths), state


class Dice(Hash):
    def step(self, x, state, rng):
        state = mix(state, x + (rng.uniform(2) * 16).long().sum(1))
        return state, state


class Speaker(Hash):
    def initial_state(self, n, speaker):
        return speaker.sum(1)


class Counter(nn.Module):
    """Fails on a step past `limit`, as a position table does."""

    def __init__(self, limit, dtype=torch.long):
        super().__init__()
        self.counts_in = dtype
        self.register_buffer("table", torch.arange(limit) * 7)

    def initial_state(self, n):
        return torch.zeros(n, dtype=self.counts_in)

    def step(self, x, state):
        return mix(self.table[state.long()], x), state + 1


class Lookup(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.arange(size * 1.0)[:, None])

    def forward(self, x):
        return self.embed(x)[:, 0].long()


class Tagger(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(TOKENS, width), nn.LSTMCell(width, width), nn.Linear(width, 6)

    def initial_state(self, n):
        return torch.zeros(n, self.cell.hidden_size), torch.zeros(n, self.cell.hidden_size)

    def step(self, x, state):
        h, c = self.cell(self.embed(x), state)
        return self.head(h), (h, c)


class Splitter(nn.Module):
    def forward(self, x):
        return {"flag": x[:, 0] > 0, "rest": x[:, 1:], "where": torch.ones_like(x[:, :3], dtype=torch.int16)}


class Joiner(nn.Module):
    def initial_state(self, n):
        return torch.zeros(n, 5)

    def step(self, x, state):
        state = state / 2 + x["rest"] * x["where"].sum(1, keepdim=True)
        return {"sum": state, "count": x["where"][:, 0].long()}, state


class Slow(Hash):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def step(self, x, state):
        time.sleep(self.seconds)
        return super().step(x, state)


class Greedy(Slow):
    """Acts as if there were memory for eight rows."""

    def __init__(self):
        super().__init__(0.002)

    def step(self, x, state):
        if len(x) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().step(x, state)


class Faulty(Hash):
    """Misbehaves on the token POISON: always, or only while the file `once` exists."""

    def __init__(self, how, once=None):
        super().__init__()
        self.how, self.once = how, once and str(once)

    def step(self, x, state):
        # Reading the value also waits for the GPU, so no kernel is in flight when the process dies.
        if (x == POISON).any() and (self.once is None or Path(self.once).exists()):
            if self.once:
                Path(self.once).unlink()
            if self.how == "raise":
                raise ValueError("poisoned")
            if self.how == "hang":
                time.sleep(3600)
            os.kill(os.getpid(), signal.SIGSTOP if self.how == "stop" else signal.SIGKILL)
        return super().step(x, state)


def with_late_fences(model):
    """A factory whose worker's CPU acts like a GPU: fences pass late, and a download is junk until they do."""

    def build():
        from stepline.workers.cuda.device import Cpu

        pending = []

        class Late:
            def __init__(self):
                self.polls, self.copies = random.randrange(12), pending[:]
                pending.clear()

            def query(self):
                self.polls -= 1
                for target, values in self.copies if self.polls < 0 else ():
                    target[...] = values
                return self.polls < 0

        def download(self, tensor):
            pending.append((np.full_like(tensor.numpy(), 3), tensor.numpy().copy()))
            return pending[-1][0]

        Cpu.fence, Cpu.download = lambda self: Late(), download
        return model

    return build
