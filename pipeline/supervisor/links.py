"""The links of a graph, and each replica's share of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stepline.config.graph import Node
from stepline.ipc.control import EngineConfig, ModelSpec, ZipInput
from stepline.ipc.layout import Field, Layout
from stepline.ipc.link import LinkConfig
from stepline.supervisor.placement import Placement
from stepline.supervisor.sizing import StagePlan, plan_link


class Link(NamedTuple):
    """Stages are given by their number, and None is the supervisor."""

    producer: int | None
    consumer: int | None
    config: LinkConfig


def streamed_fields(node: Node, specs: Mapping[int, ModelSpec]) -> list[Field]:
    """The fields of a zipped step that come through rings."""
    return [field for name, producer in node.rings.items() for field in specs[producer].gives.under(name)]


def fed_layout(node: Node, specs: Mapping[int, ModelSpec]) -> Layout:
    """The part of a stage's step that the supervisor gives."""
    streamed = streamed_fields(node, specs)
    return Layout(tuple(field for field in specs[node.index].takes.fields if field not in streamed))


def plan_links(segment: Sequence[Node], plans: Mapping[int, StagePlan], requests: int, sink_bytes: int) -> list[Link]:
    specs, links = {i: plan.spec for i, plan in plans.items()}, []
    for node in segment:
        i, plan = node.index, plans[node.index]
        if node.is_fed:
            links.append(Link(None, i, plan_link(None, plan, fed_layout(node, specs).row_bytes, requests)))
        for producer in node.rings.values():
            links.append(Link(producer, i, plan_link(plans[producer], plan, specs[producer].gives.row_bytes, requests)))
        if node.is_collected:
            links.append(Link(i, None, plan_link(plan, None, plan.spec.gives.row_bytes, requests, sink_bytes)))
    return links


def engine_config(
    node: Node, replica: int, plans: Mapping[int, StagePlan], links: Sequence[Link], placement: Placement, threads: int
) -> EngineConfig:
    plan, specs = plans[node.index], {i: each.spec for i, each in plans.items()}
    inputs = [link for link in links if link.consumer == node.index]
    outputs = tuple(link.config for link in links if link.producer == node.index)
    offsets = dict(zip(plan.spec.takes.fields, plan.spec.takes.offsets, strict=True))

    def on_gpu(link: Link) -> tuple[bool, ...]:
        producers = () if link.producer is None else plans[link.producer].placement.replicas
        return tuple(placement.on_gpu(each, plan.placement.replicas[replica]) for each in producers) or (False,)

    def zipped(link: Link) -> ZipInput:
        if link.producer is None:
            name, layout = " and ".join(edge.name for edge in node.fed), fed_layout(node, specs)
            fields = layout.fields
        else:
            name, layout = plans[link.producer].settings.label, specs[link.producer].gives
            fields = layout.under(name)
        spans = ((start, offsets[field], field.bytes) for field, start in zip(fields, layout.offsets, strict=True))
        return ZipInput(name, link.config, on_gpu(link), tuple(spans))

    zips = node.takes_mapping and bool(node.rings)
    narrowest = min((link.config for link in inputs), key=_window)
    return EngineConfig(
        stage=node.index,
        slots=plan.slots,
        chunk=plan.chunk,
        input_link=replace(narrowest, ring=replace(narrowest.ring, row_bytes=plan.spec.takes.row_bytes)),
        output_link=min(outputs, key=_window),
        rings_on_gpu=on_gpu(inputs[0]),
        checks_tokens=bool(node.rings),
        threads=threads,
        costs=plan.costs if plan.settings.chunk == "auto" else None,
        zipped=tuple(map(zipped, inputs)) if zips else (),
        output_links=outputs,
    )


def _window(link: LinkConfig) -> float:
    return link.window or math.inf
