"""A job's folder, and a stand-in for the runtime that lets a test choose the instant of a stop."""

import json
import random

import pytest

from stepline.config import load_config
from stepline.console import Console
from stepline.errors import Interrupted
from stepline.job import Job
from stepline.runtime import Report
from stepline.signals import Signals

ROWS = 30
CONFIG = """
input: in.jsonl
output: out.jsonl
stages:
  - {model: models.py:Model, weights: 'weights.pt:state', args: {files: [vocab.txt], cache: cache.bin, size: 3}}
"""


class Doubler:
    """Finishes one query a poll, in a random order, and failures first."""

    input_type = None
    keeps_order = False

    def __init__(self, stop_after=None, fails=lambda value: False, window=8, on_poll=lambda: None):
        self.stop_after, self.fails, self.window, self.on_poll = stop_after, fails, window, on_poll
        self.waiting, self.ran, self.samples, self.steps = [], [], None, 0
        self.rng = random.Random(0)

    @property
    def room(self):
        return self.window - len(self.waiting)

    def start(self, samples, count):
        self.samples = [sample.input for sample in samples]

    def submit(self, queries):
        self.waiting += queries

    def keep_order(self):
        self.keeps_order = True

    def poll(self, timeout):
        self.on_poll()
        if len(self.ran) == self.stop_after:
            raise Interrupted
        if not self.waiting:
            return []
        query = self.rng.choice([query for query in self.waiting if self.fails(query.input)] or self.waiting)
        self.waiting.remove(query)
        self.ran.append(query.input)
        query.output = 2 * query.input
        return [query.fail("model: too odd") if self.fails(query.input) else query]

    def report(self):
        return Report([], "processes", "off", 0.0)

    def interrupt(self):
        pass

    def close(self):
        pass


class Project:
    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out.jsonl"
        files = {"models.py": "from parts import cell", "parts/cell.py": "from . import gate", "parts/gate.py": ""}
        (folder / "parts").mkdir(parents=True)
        for name, text in {**files, "job.yaml": CONFIG, "weights.pt": "w", "vocab.txt": "v"}.items():
            (folder / name).write_text(text)
        self.write_input(ROWS)

    def write_input(self, rows):
        (self.folder / "in.jsonl").write_text("".join(f'{{"input": {row}}}\n' for row in range(rows)))

    def run(self, *overrides, backend=None, shard=None, limit=None, **options):
        self.backend = backend or Doubler()
        job = Job(load_config(self.folder / "job.yaml", overrides), Console(), Signals(), shard, limit)
        return job.run(lambda files: self.backend, **options)

    def stop_after(self, count, fails=lambda value: False, **options):
        with pytest.raises(Interrupted):
            self.run(backend=Doubler(count, fails), **options)

    def records(self, name="out.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def report(self):
        return json.loads((self.folder / "out.jsonl.job/report.json").read_text())
