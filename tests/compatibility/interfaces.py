"""Describes the documented interfaces of whichever stepline is installed, through those interfaces alone.

release_0_3.json is what this prints when release 0.3.0 runs it. It is never made again with a later one.
"""

import dataclasses
import inspect
import json
import re
import runpy
import sys
import tempfile
import urllib.request
from functools import reduce
from pathlib import Path

import click
import torch

import stepline
import stepline.config
from stepline.cli import main

HERE = Path(__file__).parent
STRESS = HERE.parents[1] / "scripts" / "stress"
Harness, Served = (
    runpy.run_path(str(STRESS / file))[name]
    for file, name in [("job_harness.py", "Harness"), ("serve_harness.py", "Served")]
)

MEMBERS = {
    "Pipeline": ["__init__", "from_config", "submit", "map", "stream", "report", "close", "__enter__"],
    "Stage": ["__init__"],
    "Branches": ["__init__", "forward", "explain"],
    "Shared": ["__init__", "__call__", "explain", "close", "__enter__"],
    "Feed": ["__init__", "__iter__", "__len__", "close", "__enter__"],
    "config": ["load_config"],
}
OVERRIDES = ["stages.1.slots=64", "stages.first.state=[h, c]", "stages.6.prompt=Summarise: {input} # briefly", "seed=3"]


def names(folder):
    """What each exported class derives from, and how each of its methods can be called."""
    classes = {
        name: {base.__name__: "a base" for base in getattr(stepline, name).__mro__[1:] if _is_foreign(base)}
        for name in stepline.__all__
    }
    calls = {
        f"{owner}.{member}": _parameters(reduce(getattr, (owner, member), stepline))
        for owner, members in MEMBERS.items()
        for member in members
    }
    return {**classes, **calls}


def _is_foreign(base):
    return base is not object and not base.__module__.startswith("stepline")


def _parameters(function):
    found = {"required": []}
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found[each.kind.description] = True
            continue
        place = "keyword only" if each.kind is each.KEYWORD_ONLY else f"position {position}"
        found[each.name] = place if each.default is each.empty else f"{place}, default {each.default!r}"
        if each.default is each.empty:
            found["required"].append(each.name)
    return found


def commands(folder):
    """Each spelling of each option, with its default if it has one, and the number of required arguments."""
    found = {}
    for name, command in {"": main, **main.commands}.items():
        options = [each for each in command.params if isinstance(each, click.Option)]
        found[f"stepline {name}".strip()] = {
            "required": sum(each.required for each in command.params),
            **{spelling: _option(each) for each in options for spelling in each.opts},
        }
    return found


def _option(option):
    if option.is_flag:
        return "a flag"
    default = option.default[0] if isinstance(option.default, list | tuple) and option.default else option.default
    return f"a value, default {default}" if isinstance(default, str | int | Path) else "a value"


def configs(folder):
    """The settings that each config gives. Only defaults.yaml's include those left at their defaults."""

    def settings(name, overrides=()):
        text = (HERE / "configs_0_3" / name).read_text()
        for file in re.findall(r"[\w/]+\.(?:py|pt|safetensors)\b", text):
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).touch()
        (folder / name).write_text(text)
        config = stepline.config.load_config(folder / name, overrides)
        dump = config.model_dump_json(exclude={"folder"}, exclude_defaults=name != "defaults.yaml")
        return json.loads(dump.replace(str(folder), "FOLDER"))

    found = {path.name: settings(path.name) for path in sorted((HERE / "configs_0_3").iterdir())}
    return {**found, "every_key.yaml with --set": settings("every_key.yaml", OVERRIDES)}


def python_results(folder):
    """What a pipeline with every documented keyword returns and reports."""
    keywords = {"seed": 0, "placement": "processes", "mps": "auto", "tf32": False, "max_streams": 64}
    with stepline.Pipeline([stepline.Stage(torch.nn.GRU(2, 3), device="cpu")], **keywords) as pipe:
        future, stream = pipe.submit(torch.ones(4, 2), id=7), pipe.stream(torch.ones(4, 2), id=8)
        found = {"result": future.result(), "truncated": future.truncated, "pieces": list(stream)}
        stream.close()
        return _types({**found, "output": stream.output, "report": dataclasses.asdict(pipe.report())})


def job_results(folder):
    """The records and the report of a job in which one query fails."""
    harness = Harness(folder, {}, {})
    harness.write_input(['{"input": [1, 2]}', '{"input": [0.5]}'])
    status, _ = harness.run()
    return {"exit status": status, "records": list(map(_types, harness.records())), "report": _types(harness.report())}


def metrics(folder):
    """Each sample's name with its labels, once a server has answered a query."""
    stage = {"model": f"{STRESS}/job_models.py:Checksum", "name": "first", "device": "cpu", "takes": "int64"}
    with Served(folder, {"stages": [stage]}) as server:
        server.wait_for("Ready")
        request = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        request(f"{server.url}/run", b'{"input": [1]}').read()
        lines = request(f"{server.url}/metrics").read().decode().splitlines()
    kinds = {line.split()[2]: line.split()[3] for line in lines if line.startswith("# TYPE")}
    samples = {line.split()[0]: "a sample" for line in lines if not line.startswith("#") and "_bucket" not in line}
    return {name: kind for name, kind in (samples | kinds).items() if "_created" not in name}


def _types(value):
    """`value` with the names of types in place of its leaves, and only the first item of each list."""
    if isinstance(value, dict):
        return {key: _types(each) for key, each in value.items()}
    return [_types(each) for each in value[:1]] if isinstance(value, list) else type(value).__name__


PARTS = {part.__name__: part for part in (names, commands, configs, python_results, job_results, metrics)}

if __name__ == "__main__":
    record = {}
    for name, describe in PARTS.items():
        with tempfile.TemporaryDirectory() as folder:
            record[name] = describe(Path(folder))
    json.dump(record, sys.stdout, indent=1)
    print()
