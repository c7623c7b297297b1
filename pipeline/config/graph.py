"""The graph of a pipeline's stages, and what travels along each of its edges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

from stepline.config.names import QUERY, carried_stages, reads_of, stage_named, uses
from stepline.config.schema import Config
from stepline.errors import SetupError
from stepline.ipc.control import ModelInfo
from stepline.ipc.settings import StageSettings

Via = Literal["steps", "value"]


class Members(NamedTuple):
    """Which of `encode`, `decode` and `join` a stage has."""

    encodes: bool = True
    decodes: bool = True
    joins: bool = False

    @classmethod
    def of(cls, replicas: Sequence[ModelInfo]) -> Self:
        """A `per: value` stage has no model on a device. It takes and gives values."""
        return cls(replicas[0].encodes, replicas[0].decodes, replicas[0].joins) if replicas else cls()


class Edge(NamedTuple):
    """One thing that a stage gets."""

    name: str
    producer: int | None
    """The number of a stage, or None for the query or a column."""
    via: Via
    """A value is what the producer's `decode` gives, if it has one."""
    in_ring: bool = False
    """Steps go straight from one stage to the next. All else passes through the supervisor."""


@dataclass(frozen=True)
class Node:
    """A stage in the graph."""

    index: int
    settings: StageSettings
    reads: tuple[Edge, ...]
    names: tuple[Edge, ...]
    """The values that its prompt and sampling keys name."""
    encodes: bool
    decodes: bool
    """Whether `encode` and `decode` are in use."""
    joins: bool
    """Whether `encode` may give parts."""
    gives_value: bool
    """Whether the result, or another stage, needs its value."""
    gives_steps: bool
    """Whether another stage needs its steps from the supervisor."""

    @cached_property
    def fed(self) -> tuple[Edge, ...]:
        """What it reads from the supervisor."""
        return tuple(edge for edge in self.reads if not edge.in_ring)

    @cached_property
    def rings(self) -> dict[str, int]:
        """The stages that stream steps to it, by name."""
        return {edge.name: edge.producer for edge in self.reads if edge.in_ring and edge.producer is not None}

    @cached_property
    def is_fed(self) -> bool:
        return bool(self.fed) or not self.reads

    @cached_property
    def is_collected(self) -> bool:
        return self.gives_value or self.gives_steps

    @cached_property
    def is_function(self) -> bool:
        return self.settings.per == "value"

    @cached_property
    def takes_mapping(self) -> bool:
        return isinstance(self.settings.reads, list)

    @cached_property
    def takes_query(self) -> bool:
        """Whether its input is the query itself, in one piece."""
        return self.reads == (Edge(QUERY, None, "value"),) and not (self.takes_mapping or self.settings.split)

    def takes_pieces(self, is_live: bool) -> bool:
        if self.is_function or self.takes_mapping or not self.fed:
            return False
        # A tokenizer must see the whole text, and parts are made of the whole value.
        needs_whole = self.joins or self.settings.hf_name
        return self.fed[0].via == "steps" or (is_live and self.takes_query and not needs_whole)


@dataclass(frozen=True)
class Graph:
    """The stages of a pipeline in their order, each with the edges that lead to it."""

    nodes: tuple[Node, ...]
    carried: dict[str, int]
    """The stages whose values a result carries, by name."""

    @classmethod
    def of(cls, config: Config, members: Sequence[Members]) -> Self:
        """It needs the loaded models, since their members decide what can travel."""
        stages, carried = config.stages, carried_stages(config)
        vias = [_via(config, members, i) for i in range(len(stages))]
        reads = [_reads(stages, members, i, via) for i, via in enumerate(vias)]
        names = [_names(config, members, i) for i in range(len(stages))]
        on_host = [edge for edges in (*reads, *names) for edge in edges if not edge.in_ring]
        valued = {len(stages) - 1, *carried.values(), *(edge.producer for edge in on_host if edge.via == "value")}
        stepped = {edge.producer for edge in on_host if edge.via == "steps"}
        nodes = []
        for i, stage in enumerate(stages):
            encodes = vias[i] == "value" or stage.per == "value"
            nodes.append(
                Node(
                    index=i,
                    settings=stage,
                    reads=reads[i],
                    names=names[i],
                    encodes=encodes,
                    decodes=i in valued and members[i].decodes,
                    joins=encodes and members[i].joins,
                    gives_value=i in valued,
                    gives_steps=i in stepped,
                )
            )
        return cls(tuple(nodes), carried)

    @cached_property
    def segments(self) -> tuple[tuple[Node, ...], ...]:
        """The groups of stages that rings connect. A query has one index in each."""
        groups: list[set[int]] = []
        for node in self.nodes:
            if not node.is_function:
                joined = [group for group in groups if group & set(node.rings.values())]
                groups = [*(group for group in groups if group not in joined), {node.index}.union(*joined)]
        return tuple(tuple(self.nodes[i] for i in group) for group in sorted(map(sorted, groups)))

    @cached_property
    def is_plain(self) -> bool:
        """Whether a query is only steps, which go in at one place and come out at one."""
        first, *others = self.nodes
        ends = first.takes_query and not (first.encodes or self.nodes[-1].decodes or self.nodes[-1].settings.save)
        return ends and not (self.carried or any(each.is_fed for each in others)) and len(self.segments) == 1

    @cached_property
    def is_lone_hf_stage(self) -> bool:
        """Whether a query only goes through the `encode`, the model and the `decode` of one `hf:` stage."""
        node, *others = self.nodes
        extras = others or node.joins or node.names or node.settings.save or self.carried
        return bool(node.settings.hf_name and node.takes_query and node.encodes and node.decodes and not extras)

    @cached_property
    def query_readers(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if Edge(QUERY, None, "value") in (*node.reads, *node.names))

    @cached_property
    def piece_readers(self) -> dict[bool, list[int]]:
        """The stages that start on the first piece of what the supervisor gives them, without and with a live query."""
        return {live: [node.index for node in self.nodes if node.takes_pieces(live)] for live in (False, True)}

    @cached_property
    def split_later(self) -> set[int | None]:
        """The stages whose text another one splits."""
        return {node.reads[0].producer for node in self.nodes if node.settings.split}


def columns_read(config: Config) -> list[str]:
    """The input columns that stages read. A request brings them in its `fields`."""
    known = {QUERY, *(stage.label for stage in config.stages)}
    return list(dict.fromkeys(name for _, _, name in uses(config) if name not in known))


def reads_query(config: Config) -> bool:
    """If nothing reads the query or carries it, a record needs no input of its own."""
    stages = config.stages
    return any(QUERY in (*reads_of(stages, i), *stage.names, *config.columns) for i, stage in enumerate(stages))


def may_stream(stages: Sequence[StageSettings]) -> Iterator[tuple[int, int]]:
    """The producers and consumers between which a ring may lie, as far as their settings tell."""
    for i, consumer in enumerate(stages):
        for producer in reads_of(stages, i).values():
            if producer is None or "value" in (consumer.via, consumer.per, stages[producer].per):
                continue
            both_hf = consumer.hf_name and stages[producer].hf_name and not isinstance(consumer.reads, list)
            if not (consumer.split or stages[producer].split) and (consumer.via or not both_hf):
                yield producer, i


def _reads(stages: Sequence[StageSettings], members: Sequence[Members], i: int, via: Via) -> tuple[Edge, ...]:
    def edge(name: str, producer: int | None) -> Edge:
        if producer is None or stages[producer].per == "value" or via == "value":
            return Edge(name, producer, "value")
        # Parts end in any order, so the supervisor puts their steps end to end.
        has_parts = stages[producer].split or members[producer].joins
        return Edge(name, producer, "steps", not (has_parts or stages[i].per == "value"))

    return tuple(edge(*each) for each in reads_of(stages, i).items())


def _names(config: Config, members: Sequence[Members], i: int) -> tuple[Edge, ...]:
    stage = config.stages[i]
    names = tuple(Edge(name, stage_named(config.stages, name), "value") for name in stage.names)
    for name, producer, _, _ in names:
        if name in stage.prompt_names and producer is not None and not members[producer].decodes:
            raise SetupError(
                f"{config.locate(i, 'prompt')}{stage.label}: the prompt needs the text of {name}, which gives steps; "
                "give that model a decode method"
            )
    return names


def _via(config: Config, members: Sequence[Members], i: int) -> Via:
    """What travels to a stage from the stages that it reads."""
    stages, stage, label = config.stages, config.stages[i], config.stages[i].label
    reads = reads_of(stages, i).values()
    producers = [producer for producer in reads if producer is not None]
    missing = [f"{stages[each].label} has no decode method" for each in producers if not members[each].decodes]
    if not members[i].encodes:
        missing.append(f"{label} has no encode method")
    lacking = missing[0] if missing else ""
    if stage.per == "value" and not stage.split:
        return stage.via or "value"
    if stage.via == "value" and lacking:
        raise SetupError(f"{config.locate(i, 'via')}{label}: via is value, but {lacking}; add it, or remove via")
    ends = stage, *(stages[producer] for producer in producers)
    implies_value = stage.split or None in reads or any(each.hf_name or each.per == "value" for each in ends)
    if producers and not (lacking or stage.via or implies_value):
        raise SetupError(
            f"{config.locate(i, 'reads')}{label}: it has encode and {stages[producers[0]].label} has decode, so either "
            "steps or a value could travel between them. Give it via: steps to stream the steps as they are, "
            "or via: value to pass them through both methods"
        )
    via = stage.via or ("steps" if lacking else "value")
    keys = [key for key in ("split", "prompt", "system", "chat") if getattr(stage, key)]
    if stage.names or (stage.generate and stage.generate.n):
        keys.append("generate")
    if via == "steps" and keys:
        way_out = f"{lacking}; add one" if lacking else "via is steps; remove that"
        raise SetupError(
            f"{config.locate(i, keys[0])}{label}: {keys[0]} needs text, but the stage gets steps, such as token ids, "
            f"as {way_out}, or remove {keys[0]}"
        )
    return via
