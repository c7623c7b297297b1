"""Running a file of Triton kernel tests on a GPU, and also in Triton's interpreter."""

import os
import subprocess
import sys

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
on_a_gpu_or_interpreted = (lambda test: test) if INTERPRETED else pytest.mark.gpu


def run_interpreted(path):
    # Triton reads the variable when it is imported.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--noconftest", path]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
