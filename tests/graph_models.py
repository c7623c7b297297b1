"""Small models in exact integers, for graphs of stages. Each has `plain`, which says in plain Python what it gives."""

import os
import time
from pathlib import Path

import torch
from torch import nn

from stepline import Part, Parts

PRIME = 8191
POISON = 4242


def total(x):
    """The fields of a zipped step, weighted by the order of their names."""
    return sum(weight * x[name] for weight, name in enumerate(sorted(x), 1)) if isinstance(x, dict) else x


def plain_total(xs):
    if not isinstance(xs, dict):
        return xs
    return [total(dict(zip(xs, step, strict=True))) for step in zip(*xs.values(), strict=True)]


class Mix(nn.Module):
    """Each output depends on all the steps so far."""

    def __init__(self, factor=3):
        super().__init__()
        self.factor = factor

    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long)

    def step(self, x, state):
        state = (state * self.factor + total(x)) % PRIME
        return state, state

    def plain(self, xs):
        state = 0
        return [state := (state * self.factor + x) % PRIME for x in plain_total(xs)]


class Delay(nn.Module):
    """Gives each step one step late, and the last one from `flush`."""

    def initial_state(self, n):
        return torch.zeros(n, dtype=torch.long), torch.zeros(n, dtype=torch.bool)

    def step(self, x, state):
        held, has_one = state
        return held, (total(x) % PRIME, torch.ones_like(has_one)), has_one

    def flush(self, state):
        return state

    def plain(self, xs):
        return [x % PRIME for x in plain_total(xs)]


class Thin(nn.Module):
    """Gives each step as many times as its remainder by 3 says."""

    def step(self, x):
        x = total(x) % PRIME
        return torch.stack([x, x + 1], 1), torch.stack([x % 3 > 0, x % 3 > 1], 1)

    def plain(self, xs):
        return [x % PRIME + i for x in plain_total(xs) for i in range(x % PRIME % 3)]


class Reverse(nn.Module):
    """It needs its whole input: `per: query`."""

    def forward(self, xs):
        return total(xs).flip(1) % PRIME

    def plain(self, xs):
        return [x % PRIME for x in reversed(plain_total(xs))]


class Spell(Mix):
    """Steps to text."""

    def decode(self, steps):
        return "".join("ab. cd!\ne "[code % 10] for code in steps.tolist())

    def plain(self, xs):
        return self.decode(torch.tensor(Mix.plain(self, xs)))


class Fickle(Spell):
    """Its text changes from the start as it grows, so that no draft of it holds."""

    def decode(self, steps):
        return super().decode(steps + len(steps) // 9)


class Read(Mix):
    """Text to steps."""

    def encode(self, value):
        text = "|".join(map(str, value.values())) if isinstance(value, dict) else value
        if "dd!" in text:
            raise ValueError("no shouting")
        return torch.tensor([ord(letter) for letter in text], dtype=torch.long)

    def plain(self, value):
        return Mix.plain(self, self.encode(value).tolist())


class Rewrite(Read, Spell):
    def plain(self, value):
        return self.decode(torch.tensor(Read.plain(self, value)))


class Windows(Rewrite):
    """Runs each 7 letters of a text by themselves."""

    def encode(self, value):
        codes = super().encode(value)
        return Parts([Part(codes[i : i + 7], note=str(i)) for i in range(0, len(codes), 7)], note="; ")

    def decode(self, steps, note=""):
        return note + super().decode(steps)

    def join(self, values, note=""):
        return note.join(values)

    def plain(self, value):
        parts = self.encode(value).parts
        return "; ".join(self.decode(torch.tensor(Mix.plain(self, p.steps.tolist())), p.note) for p in parts)


def shout(value):
    return (" ".join(f"{name}={each}" for name, each in value.items()) if isinstance(value, dict) else value).upper()


def running_sum(steps):
    return steps.cumsum(0) % PRIME


def clauses(text):
    return [part for part in text.split("c") if part]


def dies_once(text, marker):
    """It kills its worker the first time that it meets the word."""
    if "boom" in text and not Path(marker).exists():
        Path(marker).touch()
        os._exit(3)
    return text


class Waits(nn.Module):
    """Copies its text, but holds back the letter `POISON` until a file exists, or else writes `?`."""

    def __init__(self, path):
        super().__init__()
        self.path = Path(path)

    def encode(self, text):
        return torch.tensor([ord(letter) for letter in text], dtype=torch.long)

    def step(self, x):
        deadline = time.monotonic() + 20
        while (x == POISON).any() and not self.path.exists():
            if time.monotonic() > deadline:
                return torch.full_like(x, ord("?"))
            time.sleep(0.01)
        return x

    def decode(self, steps):
        return "".join(map(chr, steps.tolist()))
