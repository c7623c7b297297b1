"""Most scripts need a GPU or minutes to run. This shows at least that what they import still exists."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
PROGRAM = """
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in ("mosec", "torchvision"):  # The tests do not install these.
            raise
"""


@pytest.mark.parametrize("folder", ["bench", "demo", "stress"])
def test_each_script_can_be_imported(folder):
    names = [path.stem for path in (SCRIPTS / folder).glob("*.py")]
    subprocess.run([sys.executable, "-c", PROGRAM, *names], cwd=SCRIPTS / folder, check=True)
