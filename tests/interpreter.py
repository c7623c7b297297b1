"""Running a file of Triton kernel tests on a GPU, and also in Triton's interpreter."""

import os
import random
import subprocess
import sys

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
on_a_gpu_or_interpreted = (lambda test: test) if INTERPRETED else pytest.mark.gpu


def pytest_collection_modifyitems(items):
    """In the interpreted run, keep a seeded share of the cases."""
    chance = random.Random(0)
    items[:] = [item for item in items if chance.random() < float(os.environ["SHARE_OF_CASES"])]


def run_interpreted(path, share=1.0):
    # Triton reads the variable when it is imported.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--noconftest", path]
    variables = {"TRITON_INTERPRET": "1", "SHARE_OF_CASES": str(share)}
    return subprocess.run([*command, "-p", "interpreter"], env=os.environ | variables, capture_output=True, text=True)
