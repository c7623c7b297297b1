"""Models that read and write files in the ways that people's models do. Tests copy this file into a job's folder."""

import functools
import glob
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import safetensors.torch
import torch
from torch import nn


def number(path):
    return float(Path(path).read_text())


def read_natively(path):
    with pa.OSFile(os.fsencode(path)) as file:
        return float(file.read())


@functools.cache
def gain(speaker):
    return number(f"speakers/{speaker}.gain")


@functools.cache
def vocabulary():
    return number("vocabulary.txt")


class Reader(nn.Module):
    """Its output is the sum of the numbers in everything that it reads."""

    def __init__(self, native, clips):
        super().__init__()
        sys.path.insert(0, str(Path(__file__).parents[1] / "src"))
        import helper

        self.clips = clips
        self.offset = (
            helper.NUMBER
            + number(sorted(glob.glob("checkpoints/*.ckpt"))[-1])  # noqa: PTH207
            + sum(number(path) for path in Path().glob("*.extra"))
            + sum(path.suffix == ".class" for path in Path().iterdir())
            + safetensors.torch.load_file("table.safetensors")["x"].item()
            + read_natively(f"{native}/deep/value.yaml")
            + number("hub/models--me--mine/snapshots/abc/config.json")
            + (number("options/override") if Path("options/override").exists() else 0)
        )
        self.keep_caches(native)

    def keep_caches(self, folder):
        with Path("history").open("a+") as history:
            history.write(f"{len(Path('history').read_text())}\n")
        torch.save(time.time(), f"{folder}/cache.pt")
        with tempfile.TemporaryDirectory(dir=".") as temporary:
            subprocess.run(["cp", "history", temporary], check=True)
            Path(temporary, "history").read_text()

    def encode(self, record):
        subprocess.run(["cp", f"{self.clips}/{record['clip']}", "converted.tmp"], check=True)
        total = number("converted.tmp") + read_natively(record["file"]) + gain(record["speaker"]) + vocabulary()
        total += sum(map(number, Path(record["frames"]).iterdir()))
        return torch.tensor([total])

    def forward(self, x):
        Path("slow").exists()
        return x + self.offset

    def decode(self, y):
        return y.item() + number("suffix.txt")


class Weighted(nn.Module):
    """Gives its weight for every step. If there is a script `crash`, the input 1000 runs it and kills the worker."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        if (x == 1000).any() and Path("crash").exists():
            subprocess.run(["sh", "crash"], check=True)
            Path("crash").unlink()
            os._exit(1)
        return torch.ones_like(x) * self.weight


class ChangedBetweenLoads(nn.Module):
    """Another program changes its table just after the stage has read it."""

    def __init__(self):
        super().__init__()
        self.table = number("table")
        subprocess.run(["sh", "-c", "echo 2 > table"], check=True)

    def encode(self, value):
        return torch.tensor([self.table])

    def forward(self, x):
        return x


class Offset(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.offset = number(f"{folder}/offset")

    def forward(self, x):
        return x + self.offset


class KeepsDatabase(nn.Module):
    def __init__(self, database):
        super().__init__()
        with sqlite3.connect(database) as connection:
            connection.execute("insert into loads values (1)")

    def forward(self, x):
        return x
