"""The plain loop over a graph: one query, one stage after the other, each on the whole of its input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stepline.config import Config
from stepline.config.graph import Edge, Node
from stepline.config.names import QUERY
from stepline.errors import SetupError
from stepline.ipc.layout import Steps
from stepline.runtime import Request, inputs
from stepline.runtime.parts import concatenate, join_values
from stepline.runtime.segment import last_step
from stepline.runtime.stage_run import made_up_steps
from stepline.supervisor.startup import RunningPipeline
from stepline.tools.verify.plain import PlainRow, PlainStage, Run, as_steps
from stepline.workers.codec import Codec
from stepline.workers.errors import ModelError
from stepline.workers.models.plain_loop import join
from stepline.workers.parts import Part, Parts, mark_tensors
from stepline.workers.values import Value, assemble, named, to_arrays

RowKey = tuple[int, int]
"""A stage's number, and the key of a row."""


@dataclass
class Walk:
    """One query's way through the graph."""

    query: Request
    recorded: Mapping[RowKey, Steps] | None
    """If given, each row's output is taken from here, and no model runs."""
    rows: dict[RowKey, tuple[PlainRow, list[Value], Run]] = field(default_factory=dict)
    """Each row, with its input and its output."""
    values: dict[int, Any] = field(default_factory=dict)
    steps: dict[int, Steps] = field(default_factory=dict)

    @property
    def truncated(self) -> bool:
        return any(run.truncated for _, _, run in self.rows.values())


class PlainPipeline:
    """Every stage's plain loop, with `split`, `encode` and `decode` wherever the pipeline uses them."""

    def __init__(self, config: Config, pipeline: RunningPipeline, devices: list[str]) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._seed, self._nodes = config.seed, pipeline.graph.nodes
        self._plans = {plan.placement.index: plan for plan in pipeline.stages}
        try:
            self.stages = {i: PlainStage(plan, config, torch.device(devices[i])) for i, plan in self._plans.items()}
            self._codecs = {
                node.index: Codec(node.settings, config.seed + node.index)
                for node in self._nodes
                if node.encodes or node.decodes
            }
        except ModelError as error:
            raise SetupError(f"the plain loop cannot start: {error}") from None
        self.tolerance = max((stage.tolerance for stage in self.stages.values()), default=0.0)

    def run(self, query: Request, recorded: Mapping[RowKey, Steps] | None = None) -> Walk:
        walk, key = Walk(query, recorded), inputs.query_key(self._seed, query.id)
        for node in self._nodes:
            read = {edge.name: self._get(walk, edge, node) for edge in node.reads}
            value = read if node.takes_mapping else next(iter(read.values()), "")
            if node.settings.split:
                found = self._codecs[node.index].split(value)
                results = [self._whole(walk, node, part, inputs.part_key(key, n)) for n, part in enumerate(found.parts)]
                value, steps = self._joined(node, results)
                if results and (node.is_function or node.decodes):
                    value = join_values([each for each, _ in results], found.separators)
                elif node.is_function or node.decodes:
                    sample = None if node.is_function else made_up_steps(self._plans[node.index].spec, node.settings)
                    value = self._codecs[node.index].blank(found.separators[0], sample)
            else:
                value, steps = self._whole(walk, node, value, key)
            walk.values[node.index], walk.steps[node.index] = value, steps
        return walk

    def _get(self, walk: Walk, edge: Edge, node: Node) -> Any:
        if edge.producer is None:
            return walk.query.input if edge.name == QUERY else (walk.query.fields or {}).get(edge.name)
        if edge.via == "value":
            return walk.values[edge.producer]
        steps = walk.steps[edge.producer]
        return self._as_value(edge.producer, steps) if node.is_function else steps

    def _whole(self, walk: Walk, node: Node, value: Any, key: int) -> tuple[Any, Any]:
        """The stage's value and its steps."""
        if node.is_function:
            return self._codecs[node.index].apply(value, key), None
        if not node.encodes:
            return self._row(walk, node, Part(inputs.flatten(value) if node.takes_mapping else value), key)
        codec = self._codecs[node.index]
        encoded = codec.encode(value, {edge.name: self._get(walk, edge, node) for edge in node.names})
        if not isinstance(encoded, Parts):
            return self._row(walk, node, encoded if isinstance(encoded, Part) else Part(encoded), key)
        results = [self._row(walk, node, part, inputs.part_key(key, n)) for n, part in enumerate(encoded.parts)]
        value, steps = self._joined(node, results)
        return codec.join([each for each, _ in results], encoded.note) if node.decodes else value, steps

    def _row(self, walk: Walk, node: Node, part: Part, key: int) -> tuple[Any, Any]:
        i, takes = node.index, self.stages[node.index].takes
        xs = as_steps(takes.unpack(takes.pack(inputs.InputType(takes).convert(part.steps))))
        row = PlainRow(key, walk.query.fields or {}, part.context, part.max_steps)
        if walk.recorded is None:
            run = self.stages[i].run(xs, row)
        else:
            run = Run(as_steps(walk.recorded[i, key]) if (i, key) in walk.recorded else [])
        walk.rows[i, key] = row, xs, run
        steps = self._as_given(i, run.steps)
        return self._codecs[i].decode(steps, part.note) if node.decodes else self._as_value(i, steps), steps

    def _joined(self, node: Node, results: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        if node.is_function:
            return None, None
        steps = concatenate([each for _, each in results] or [self._as_given(node.index, [])])
        return [each for each, _ in results] if self._plans[node.index].gives_one else mark_tensors(steps), steps

    def _as_value(self, stage: int, steps: Steps) -> Any:
        return mark_tensors(last_step(steps) if self._plans[stage].gives_one else steps)

    def _as_given(self, stage: int, steps: list[Value]) -> Steps:
        """In the type that the stage gives in the pipeline."""
        gives = self._plans[stage].spec.gives
        if not steps:
            return gives.unpack(np.zeros(0, np.uint8))
        parts = named(join(steps))
        return to_arrays(assemble(gives, [parts[each.name].to(getattr(torch, each.dtype)) for each in gives.fields]))
