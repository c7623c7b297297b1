"""What release 0.3.0 documented still exists and means the same. tests/job/test_resume.py covers its job folders."""

import json
from pathlib import Path

import pytest
from compatibility.interfaces import PARTS

RELEASED = json.loads(Path(__file__).with_name("release_0_3.json").read_text())


def changes(released, found, place):
    """A line for each thing that is gone or differs. A mapping may have gained keys."""
    if isinstance(released, dict) and isinstance(found, dict):
        for key, value in released.items():
            yield from changes(value, found[key], f"{place}/{key}") if key in found else [f"{place}/{key} is gone"]
    elif isinstance(released, list) and isinstance(found, list) and len(released) == len(found):
        for index, pair in enumerate(zip(released, found, strict=True)):
            yield from changes(*pair, f"{place}/{index}")
    elif released != found:
        yield f"{place} was {released!r}, and is {found!r}"


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_is_gone_or_changed(part, tmp_path):
    assert list(changes(RELEASED[part], PARTS[part](tmp_path), part)) == []
