import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "configs" / "python"


@pytest.mark.parametrize(("name", "lead", "best"), [("branches", "accuracy", 1), ("shared", "largest difference", 0)])
def test_the_example_runs_and_is_right(name, lead, best, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith(lead)]
    assert float(line.split()[-1]) == pytest.approx(best, abs=0.02)
