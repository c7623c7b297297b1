"""A model's code imports what it would in plain Python, whichever other models share its process."""

import csv
import json
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from stepline import Stage
from stepline.workers.errors import ModelError
from stepline.workers.models.load import load_model


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def load(model, **settings):
    return load_model(Stage(model, per="step", **settings).settings, 0)


# A helper's file, and a model whose `gain(x)` returns that helper's GAIN.
HELPERS = {
    "at the top": ("utils.py", "import utils\ndef gain(x): return utils.GAIN"),
    "in a function": ("utils.py", "def gain(x):\n import utils\n return utils.GAIN"),
    "in a package": ("lib/deep/values.py", "def gain(x):\n from lib.deep.values import GAIN\n return GAIN"),
    "by name": ("utils.py", "from importlib import import_module\ndef gain(x): return import_module('utils').GAIN"),
    "by a library": ("utils.py", "import pkgutil\ndef gain(x): return pkgutil.resolve_name('utils:GAIN')"),
    "through sys.path": (
        "src/utils.py",
        "import sys\nsys.path.insert(0, __file__[:-8] + 'src')\ndef gain(x):\n import utils\n return utils.GAIN",
    ),
    "relative": ("utils.py", "def gain(x):\n from .utils import GAIN\n return GAIN"),
    "named as a library": ("csv.py", "def gain(x):\n import csv\n return csv.GAIN"),
    "named as a library's package": ("json/tool/__init__.py", "import json.tool\ndef gain(x): return json.tool.GAIN"),
}


@pytest.mark.parametrize(("helper", "model"), HELPERS.values(), ids=HELPERS)
def test_each_model_gets_its_own_helper(helper, model):
    for folder, gain in (("a", 2), ("b", 10)):
        write({f"{folder}/{helper}": f"GAIN = {gain}", f"{folder}/model.py": model, f"{folder}/json/__init__.py": ""})
    first, second = load("a/model.py:gain"), load("b/model.py:gain")
    assert [first(0), second(0), first(0), second(0)] == [2, 10, 2, 10]
    assert (sys.modules["csv"], sys.modules["json"]) == (csv, json)


def test_models_named_by_module_or_given_live_get_the_working_folders_helper():
    lazy = HELPERS["in a function"][1]
    write({"utils.py": "GAIN = 1", "pack/m.py": lazy, "b/utils.py": "GAIN = 10", "b/model.py": lazy})
    models = [load("pack.m:gain"), load("b/model.py:gain"), load(lambda x: __import__("utils").GAIN)]
    assert [model(0) for model in models * 2] == [1, 10, 1] * 2


def test_a_model_without_the_helper_does_not_get_anothers():
    write({"a/utils.py": "GAIN = 2", "a/model.py": HELPERS["at the top"][1], "b/model.py": "import utils"})
    load("a/model.py:gain")
    with pytest.raises(ModelError, match="No module named 'utils'"):
        load("b/model.py:gain")


def test_one_file_runs_once_unless_its_models_import_as_they_are_built():
    model = """
        import sys
        open("runs", "a").write("x")
        def plain(x): return x
        def wrap(repository):
            sys.path.insert(0, repository)
            import utils
            sys.path.pop(0)
            return lambda x: utils.GAIN
    """
    write({"models.py": model, "a/utils.py": "GAIN = 2", "b/utils.py": "GAIN = 10"})
    assert load("models.py:plain") is load("models.py:plain")
    assert Path("runs").read_text() == "x"
    assert [load("models.py:wrap", args={"repository": name})(0) for name in "ab"] == [2, 10]


@pytest.mark.parametrize(
    ("file", "statement", "packages"),
    [
        ("src/pack/sub/m.py", "from ..base import N", ["src/pack", "src/pack/sub"]),
        ("src/pack/sub/m.py", "from ..base import N", []),
        ("src/pack/m.py", "from pack.base import N", ["src/pack"]),
        ("src/pack/m.py", "from base import N", ["src/pack"]),
        ("src/pack/m.py", "import csv; from . import base; N = base.N + csv.QUOTE_MINIMAL", ["src/pack"]),
        ("src/pack/__init__.py", "from .base import N", []),
        ("src/pack/model.v2.py", "from base import N", []),
        ("src/pack/pickle.py", "import pickle; N = pickle.loads(pickle.dumps(7))", []),
    ],
)
def test_a_file_finds_its_neighbours(file, statement, packages):
    write({"src/pack/base.py": "N = 7", "src/pack/csv.py": "", **{f"{name}/__init__.py": "" for name in packages}})
    write({file: f"{statement}\ndef seven(x): return N"})
    assert load(f"{file}:seven")(0) == 7


def test_a_file_is_the_module_that_its_helpers_and_its_pickles_name():
    model = """
        import pickle
        class Vocabulary: pass
        def check(saved):
            import helper
            again = pickle.loads(pickle.dumps(Vocabulary()))
            return type(pickle.loads(saved)) is type(again) is helper.Vocabulary is Vocabulary
    """
    for folder in "ab":
        write({f"{folder}/tagger.py": model, f"{folder}/helper.py": "from tagger import Vocabulary"})
    saved = pickle.GLOBAL + b"tagger\nVocabulary\n" + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.STOP
    assert [check(saved) for check in [load("a/tagger.py:check"), load("b/tagger.py:check")]] == [True, True]


def test_options_keep_their_defaults_and_a_required_one_is_explained(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["stepline", "run", "job.yaml"])
    model = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--n', {})\nn = p.parse_args().n\n"
    write({"good.py": model.format("default=4") + "def f(x): return n", "bad.py": model.format("required=True")})
    assert load("good.py:f")(0) == 4
    with pytest.raises(ModelError, match="give each option a default"):
        load("bad.py:f")


STARTS_PROCESSES = """
    import argparse, multiprocessing, time
    import torch
    argparse.ArgumentParser().parse_args()

    def gain(_):
        import utils
        return utils.GAIN

    class Scale:
        def __init__(self, method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                [self.first] = pool.map(gain, [0])
                pool.apply_async(time.sleep, [600])  # Leaving the block must end this task.
                time.sleep(0.2)
            [self.second] = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=gain)

        def __call__(self, x):
            return x * self.first * self.second * gain(0)
"""


def test_models_that_start_processes_share_a_worker_and_pass_verify():
    stages = [{"model": "a/model.py:Scale", "args": {"method": "spawn"}}]
    stages += [{"model": "b/model.py:Scale", "args": {"method": "fork"}}, {"model": "pack.m:add", "per": "step"}]
    write({"a/model.py": STARTS_PROCESSES, "a/utils.py": "GAIN = 2", "pack/m.py": "def add(x): return x + 1"})
    write({"b/model.py": STARTS_PROCESSES, "b/utils.py": "GAIN = 10", "in.jsonl": '{"input": [1]}\n'})
    write({"job.yaml": json.dumps({"input": "in.jsonl", "placement": "streams", "stages": stages})})
    for words in (["run", "job.yaml", "-o", "out.jsonl"], ["verify", "job.yaml"]):
        done = subprocess.run([sys.executable, "-m", "stepline", *words], capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(Path("out.jsonl").read_text())["output"] == [8001]
