"""The graph of a pipeline's stages, and what travels along each of its edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

from stepline.config.schema import Config
from stepline.errors import SetupError
from stepline.ipc.control import ModelInfo
from stepline.ipc.settings import StageSettings


class Edge(NamedTuple):
    """Stages are given by their number. None is the query on one side, and the result on the other."""

    producer: int | None
    consumer: int | None
    via: Literal["steps", "value"]
    """Steps stream through a ring. A value is what the producer's `decode` gives to the consumer's `encode`."""


class Segment(NamedTuple):
    """Stages that stream steps to each other. The supervisor feeds the first, and collects from the last."""

    stages: range
    encodes: bool
    decodes: bool


@dataclass(frozen=True)
class Graph:
    edges: tuple[Edge, ...]

    @classmethod
    def of(cls, stages: Sequence[StageSettings], models: Sequence[ModelInfo]) -> Self:
        """The chain of these stages. It needs their models, since their members decide what can travel."""
        if stages[0].via:
            raise SetupError(
                f"{stages[0].label}: via says what comes from the stage before, and there is none; remove it"
            )
        edges = [Edge(None, 0, "value" if models[0].encodes else "steps")]
        for i in range(1, len(stages)):
            edges.append(Edge(i - 1, i, _via(stages[i - 1], stages[i], models[i - 1].decodes, models[i].encodes)))
        return cls((*edges, Edge(len(stages) - 1, None, "value" if models[-1].decodes else "steps")))

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        cuts = [edge for edge in self.edges if edge.via == "value" or None in (edge.producer, edge.consumer)]
        return tuple(
            Segment(range(first.consumer or 0, (last.producer or 0) + 1), first.via == "value", last.via == "value")
            for first, last in zip(cuts, cuts[1:], strict=False)  # noqa: RUF007
        )


def carried_stages(config: Config) -> list[str]:
    """The stages whose values a result carries beside `output`."""
    return [stage.label for stage in config.stages if stage.label in config.columns]


def columns_read(config: Config) -> list[str]:
    """The input columns that stages read. A request brings them in its `fields`."""
    known = {"query", *(stage.label for stage in config.stages)}
    return list(dict.fromkeys(name for stage in config.stages for name in stage.names if name not in known))


def may_stream(producer: StageSettings, consumer: StageSettings) -> bool:
    """Whether steps may travel between two stages, as far as their settings tell."""
    return consumer.via == "steps" if consumer.via else not (producer.hf_name and consumer.hf_name)


def _via(producer: StageSettings, consumer: StageSettings, decodes: bool, encodes: bool) -> Literal["steps", "value"]:
    before, label = producer.label, consumer.label
    lacking = f"{before} has no decode method" if not decodes else "" if encodes else f"{label} has no encode method"
    if consumer.via == "value" and lacking:
        raise SetupError(f"{label}: via is value, but {lacking}; add it, or remove via")
    if not (lacking or consumer.via or producer.hf_name or consumer.hf_name):
        raise SetupError(
            f"{label}: it has encode and {before} has decode, so either steps or a value could travel between them. "
            "Give it via: steps to stream the steps as they are, or via: value to pass them through both methods"
        )
    via = consumer.via or ("steps" if lacking else "value")
    if via == "steps" and (consumer.prompt is not None or consumer.chat):
        way_out = f"{lacking} to give it text; add one" if lacking else "via is steps; remove that"
        raise SetupError(f"{label}: prompt and chat shape text, but it gets token ids, as {way_out}, or remove them")
    return via
