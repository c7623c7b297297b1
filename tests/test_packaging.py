"""An editable install finds a new package by itself, but a wheel holds only those that setup.cfg lists."""

from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_setup_cfg_lists_every_package():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = dict(line.split(" = ") for line in setup["options"]["package_dir"].strip().splitlines())
    found = [
        ".".join([package, *marker.parent.relative_to(ROOT / folder).parts])
        for package, folder in folders.items()
        for marker in (ROOT / folder).rglob("__init__.py")
    ]
    assert sorted(setup["options"]["packages"].split()) == sorted(found)


def test_setup_cfg_lists_every_file_of_the_templates():
    setup, tools = ConfigParser(), ROOT / "pipeline/tools"
    setup.read(ROOT / "setup.cfg")
    patterns = setup["options.package_data"]["stepline.tools"].split(", ")
    files = {file for file in tools.glob("templates/**/*") if file.is_file() and file.suffix != ".pyc"}
    assert files == {file for pattern in patterns for file in tools.glob(pattern)}
