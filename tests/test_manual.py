"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stepline
from stepline.config import Config, load_config
from stepline.ipc.settings import Generate, StageSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language, is_whole):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
        if is_whole(code)
    ]


def run(command, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def is_program(code):
    return code.startswith(("import torch", "from stepline"))


@pytest.mark.parametrize("code", examples("python", lambda code: is_program(code) and "hf:" not in code))
def test_a_whole_program_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    run(["python", "example.py"], tmp_path)


@pytest.mark.sweep(first=0)
@pytest.mark.parametrize("code", examples("python", lambda code: is_program(code) and "hf:" in code))
def test_a_program_with_real_weights_runs(code, tmp_path):
    test_a_whole_program_runs(code, tmp_path)


@pytest.mark.sweep(first=1)
@pytest.mark.parametrize("code", examples("sh", lambda code: code.startswith("stepline init")))
def test_commands_that_start_from_a_template_succeed(code, tmp_path):
    run(["bash", "-ec", code], tmp_path)


def test_every_public_name_and_key_is_in_the_manual():
    quoted = " ".join(re.findall(r"`[^`\n]+`", "".join(page.read_text() for page in PAGES)))
    keys = {*Config.model_fields, *StageSettings.model_fields, *Generate.model_fields} - {"origins"}  # Not a key.
    assert not (keys | set(stepline.__all__)) - set(re.findall(r"\w+", quoted))


@pytest.mark.parametrize("text", examples("yaml", lambda text: re.search("^stages:", text, re.M)))
def test_a_whole_config_loads(text, tmp_path):
    for name in re.findall(r"[\w/]+\.(?:py|pt|safetensors)\b", text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "job.yaml").write_text(text)
    assert len(load_config(str(tmp_path / "job.yaml"), ()).stages) == text.count("model:")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall("^#.*", text, re.M)
        ]
        assert not anchor or anchor in headings


def test_the_files_and_names_that_the_architecture_page_gives_exist():
    named = re.findall(r"`([^`\n]+)`", (ROOT / "docs/architecture.md").read_text())
    assert not [name for name in named if re.fullmatch(r"(\w+/)+[\w.]*", name) and not (ROOT / name).exists()]
    source = "".join(file.read_text() for top in ("pipeline", "workers", "ipc") for file in (ROOT / top).rglob("*.py"))
    defined = set(re.findall(r"(?:class|def) (\w+)", source))
    classes = [name for name in named if re.fullmatch(r"[A-Z][a-z]\w+(\.\w+)?", name)]
    assert classes and not [name for name in classes if not defined.issuperset(name.split("."))]
