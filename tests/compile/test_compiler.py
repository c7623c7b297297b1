"""Compiling for real: ahead, from the cache, beside a running stage, and without a compiler."""

import signal
import time

import pytest
import torch
from plain import assert_matches, stages, tokens
from torch import nn
from traced import assert_equals_single_steps, traced

from stepline import Pipeline, SetupError, Stage
from stepline.workers.compile import compiler


class Decay(nn.Module):
    """Its only pieces are the three lengths of one loop."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.decay = nn.Embedding(50, 136), nn.Parameter(torch.rand(128, 16))

    def initial_state(self, n):
        return torch.zeros(n, 128, 16)

    def step(self, x, s):
        x = self.embed(x)
        s = s * self.decay + x[:, :128, None] * x[:, None, 120:]
        return torch.einsum("bdn,bn->bd", s, x[:, :16]), s


class Gate(nn.Module):
    """It has one piece."""

    def forward(self, x):
        return x * torch.sigmoid(x + 1)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPLINE_CACHE", str(tmp_path))
    return tmp_path / "kernels"


@pytest.mark.slow
def test_what_was_compiled_ahead_serves_any_size_and_the_next_run(device, empty_cache, monkeypatch):
    chain, sequences = [(Decay(), {})], [tokens(length, length) for length in range(1, 90, 4)]
    with Pipeline(stages(chain, device, compile="on", slots=7, chunk=21)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, chain, sequence, tolerance=1e-3)
        assert pipe.report().stages[0].compiled == "yes"
    assert {path.suffix for path in empty_cache.iterdir()} == {".so", ".lock"}

    step = traced(Decay(), device=device)
    step.prepare(wait=False)
    assert step.compiled == "yes"
    for piece in step.program.pieces.values():
        monkeypatch.setattr(piece, "interpret", None)
    for rows in (1, 2, 33):
        assert_equals_single_steps(step, rows=rows, tolerance=1e-3)

    damaged = next(empty_cache.glob("*.so"))
    damaged.unlink()
    damaged.write_bytes(b"not a library")
    monkeypatch.setattr(
        compiler, "cache_folder", lambda: empty_cache.parent.rename(empty_cache.parent.with_name("moved"))
    )
    step = traced(Decay(), device=device)
    step.prepare(wait=False)
    assert step.compiled == "not yet"
    assert_equals_single_steps(step, tolerance=1e-3)


@pytest.mark.slow
def test_a_running_stage_takes_up_compiled_kernels(device, empty_cache):
    def gate():
        from stepline.workers.compile import compiler, step

        step._SECONDS_BEFORE_COMPILING = 0.5
        compiler._BACKGROUND_NICENESS = 0  # Other tests keep every core busy.
        return Gate()

    sequence, seen = torch.randn(40, 6), []
    with Pipeline([Stage(gate, device=device)]) as pipe:
        while seen[-2:] != ["yes", "yes"]:
            torch.testing.assert_close(pipe.submit(sequence).result(), Gate()(sequence))
            seen.append(pipe.report().stages[0].compiled)
            assert seen[-1] != "no"
            time.sleep(0.2)
    assert seen[0] == "not yet"


@pytest.mark.own_processes
def test_without_a_compiler_it_runs_as_before_and_says_why(empty_cache, monkeypatch, capfd):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with Pipeline([Stage(Gate(), compile="on", device="cpu")]) as pipe:
        torch.testing.assert_close(pipe.submit(torch.ones(3, 2)).result(), Gate()(torch.ones(3, 2)))
        assert pipe.report().stages[0].compiled == "no"
    waiting, line = capfd.readouterr().err.splitlines()
    assert "Gate is compiling" in waiting
    assert "Gate runs without compiled kernels" in line
    assert "compiler" in line.partition("because")[2].lower()


def test_the_compiler_ends_with_its_worker(empty_cache):
    step = traced(Gate(), "float32[6]")
    step._compiler.start(in_background=False)
    (process,) = step._compiler._processes
    process.stdout.close()  # As the worker's death would.
    assert process.wait() == -signal.SIGKILL
    assert not list(empty_cache.glob("*.so"))


@pytest.mark.parametrize("settings", [{"fuse": "off"}, {"per": "query"}])
def test_compile_on_is_refused_where_it_cannot_apply(settings):
    with pytest.raises(SetupError, match="compile: on"):
        Stage(Gate(), compile="on", **settings)
