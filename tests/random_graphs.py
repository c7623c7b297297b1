"""Seeded graphs of stages, what each gives in plain Python, and a check of a running pipeline against that."""

import itertools
import os
import random
import signal
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple

import graph_models as models
import torch

from stepline import Pipeline, QueryError, Stage
from stepline.workers.splitting import lines, sentences

SPLITS = {"sentences": sentences, "lines": lines, f"{models.__file__}:clauses": models.clauses}
DEADLINE = 60


class Node(NamedTuple):
    name: str
    model: Any
    settings: dict
    gives: str
    """`text`, or for steps a name that streams of equal length share."""


def random_graph(draw):
    """The query and the column `extra` are equally long steps, and the column `note` is text."""
    kinds, nodes = {"query": "same", "extra": "same", "note": "text"}, []
    for number in range(draw.randint(3, 6)):
        name = f"s{number}"
        first = draw.choice([*kinds, *list(kinds)[3:] * 2, *list(kinds)[-1:]])
        alike = [other for other in kinds if other != first and kinds[other] == kinds[first]]
        if draw.random() < 0.08 and kinds[first] != "text":
            alike = [other for other in kinds if other != first and kinds[other] != "text"]
        reads = [first, *draw.sample(alike, min(len(alike), draw.choice([1, 1, 2])))] if draw.random() < 0.5 else first
        make = _text_stage if kinds[first] == "text" else _step_stage
        model, settings, gives = make(draw, reads, kinds[first], name)
        if settings.get("per") != "value":
            settings |= {"device": "cpu", "compile": "off", "slots": draw.choice([1, 2, 5, 16])}
            settings |= {"chunk": draw.choice([1, 3, 8])}
        settings |= {"name": name, "reads": reads, "replicas": draw.choice([1, 1, 1, 2])}
        nodes.append(Node(name, model, settings, gives))
        kinds[name] = gives
    return nodes


def _step_stage(draw, reads, length, name):
    choices = [
        (models.Mix(draw.randint(2, 9)), {}, length),
        (models.Delay(), {}, length),
        (models.Reverse(), {"per": "query"}, length),
        (models.Thin(), {}, name),
        (draw.choice([models.Spell, models.Spell, models.Fickle])(), {}, "text"),
    ]
    return draw.choice(choices + [(models.running_sum, {"per": "value"}, length)] * isinstance(reads, str))


def _text_stage(draw, reads, _, name):
    settings = {"split": draw.choice(list(SPLITS))} if isinstance(reads, str) and draw.random() < 0.6 else {}
    if draw.random() < 0.25:
        return models.shout, settings | {"per": "value"}, "text"
    if set([reads] if isinstance(reads, str) else reads) != {"note"}:
        settings["via"] = "value"
    model = draw.choice([models.Read, models.Read, models.Rewrite, models.Windows])()
    return model, settings, name if type(model) is models.Read else "text"


def random_record(draw):
    length = draw.choice([0, 1, 2, *[draw.randint(3, 40)] * 6, draw.randint(100, 300)])
    steps = [torch.tensor([draw.randrange(100) for _ in range(length)], dtype=torch.long) for _ in range(2)]
    note = "".join(draw.choices(["ab", "c", "d", ". ", "!", "\n", " ", "Dr. "], k=draw.randint(0, 25)))
    return {"input": steps[0], "extra": steps[1], "note": note}


def plain(nodes, record):
    """Each stage's value by its name, or None if the record fails."""
    values = {"query": record["input"].tolist(), "extra": record["extra"].tolist(), "note": record["note"]}
    for name, model, settings, gives in nodes:
        reads = settings["reads"]
        value = values[reads] if isinstance(reads, str) else {each: values[each] for each in reads}
        function = getattr(model, "plain", model)
        try:
            if model is models.running_sum:
                values[name] = [each % models.PRIME for each in itertools.accumulate(value)]
            elif "split" not in settings:
                values[name] = function(value)
            elif gives != "text":
                values[name] = [step for part in SPLITS[settings["split"]](value) for step in function(part)]
            else:
                values[name] = ""
                for part in SPLITS[settings["split"]](value):
                    before, _, value = value.partition(part)
                    values[name] += before + function(part)
                values[name] += value
        except ValueError:
            return None
    return values


def check(seed, count=40, crash=False, device="cpu"):
    """Run a random graph with cancels and streams, and perhaps kill one of its workers on the way."""
    draw = random.Random(seed)
    nodes = random_graph(draw)
    on_device = [{"device": device} if "device" in node.settings else {} for node in nodes]
    stages = [Stage(node.model, **node.settings | own) for node, own in zip(nodes, on_device, strict=True)]
    read = {name for node in nodes for name in _as_list(node.settings["reads"])}
    columns = [node.name for node in nodes[:-1] if node.name not in read or draw.random() < 0.3]
    records = [random_record(draw) for _ in range(count)]
    records[0] = {"input": torch.arange(9), "extra": torch.arange(9), "note": "ab. ab"}
    with Pipeline(stages, columns=columns, placement=draw.choice(["streams", "streams", "processes"])) as pipe:

        def fields(record):
            return {name: record[name] for name in ("extra", "note") if name in read}

        wait([pipe.submit(records[0]["input"], **fields(records[0]))], DEADLINE)
        futures, cancelled = [], set()
        for number, record in enumerate(records):
            futures.append(pipe.submit(record["input"], **fields(record)))
            if draw.random() < 0.3:
                wait(futures[-3:-2], draw.random() / 50)
                if futures[victim := draw.randrange(max(0, number - 4), number + 1)].cancel():
                    cancelled.add(victim)
            if crash and number == count // 2:
                os.kill(draw.choice(_workers(pipe)), signal.SIGKILL)
        assert not wait(futures, DEADLINE).not_done, f"seed {seed} is stuck"
        for number, (record, future) in enumerate(zip(records, futures, strict=True)):
            if number not in cancelled:
                found = None if future.exception() else {nodes[-1].name: future.result(), **future.values}
                assert future.exception() is None or type(future.exception()) is QueryError, future.exception()
                _compare(found, plain(nodes, record), [*columns, nodes[-1].name], (seed, number, future.exception()))
        while crash and not pipe.report().restarts:
            wait([pipe.submit(records[0]["input"], **fields(records[0]))], DEADLINE)
        for record in records[:4]:
            _check_stream(pipe.stream(record["input"], **fields(record)), nodes, record, seed)
        for router in pipe._thread.runtime.routers:  # No index may be lost, or freed twice.
            assert len(set(router.free)) == len(router.free), seed
    return nodes


def _check_stream(stream, nodes, record, seed):
    expected, last = plain(nodes, record), nodes[-1]
    try:
        steps = [step for chunk in stream for step in chunk.tolist()]
    except QueryError as error:
        is_fickle = any(type(node.model) is models.Fickle for node in nodes) and "the text changed" in str(error)
        assert expected is None or is_fickle, (seed, error)
        return
    has_value = last.gives == "text" or last.settings.get("per") == "value"
    _compare({last.name: stream.output if has_value else steps}, expected, [last.name], seed)


def _compare(found, expected, names, context):
    if found is not None:
        found = {name: each.tolist() if isinstance(each, torch.Tensor) else each for name, each in found.items()}
    assert found == (expected and {name: expected[name] for name in names}), (context, found, expected)


def _as_list(reads):
    return [reads] if isinstance(reads, str) else reads


def _workers(pipe):
    """The children of this pipeline's fork server."""
    server = pipe._thread.runtime._supervisor._fork_server._process.pid
    return [int(pid) for pid in Path(f"/proc/{server}/task/{server}/children").read_text().split()]
