"""A feed's real processes and rings, on machines that the mock driver makes up."""

import subprocess
import sys
from pathlib import Path

import pytest

A, B = (f"GPU-{letter * 8}-0000-4000-8000-{letter * 12}" for letter in "ab")

SCRIPT = """
import sys
import mock_torch, sitecustomize
from nn.byte_model import Bytes, assert_right, make_items, tokenize
from stepline import Feed

items = make_items(4000)
with mock_torch.in_the_caller(sitecustomize._driver):
    with Feed(items, tokenize, Bytes(), shuffle=False, device="cuda:0", encoder_device=sys.argv[1], workers=1) as feed:
        assert assert_right(feed, items) == list(range(4000))
"""


@pytest.mark.parametrize(
    ("encoder_device", "fault", "copies"),
    [("cuda:1", "corrupts", {(B, A), (B, "host")}), ("cuda:1", None, {(B, A)}), ("cuda:0", None, {(A, A)})],
)
@pytest.mark.sweep(first=1)
def test_features_visit_the_host_only_where_a_peer_copy_is_broken(machine, encoder_device, fault, copies):
    machine.has([A, B], peer_fault=fault)
    command = [sys.executable, "-c", SCRIPT, encoder_device]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Feed: the encoder runs without CUDA graphs") == 1
    assert machine.copies() == copies
    assert set(machine.loads()) == {(A if encoder_device == "cuda:0" else B, False)}
