"""Draws a pipeline's graph as text, with what travels on each edge."""

from stepline.config.graph import Edge, Node
from stepline.supervisor.startup import RunningPipeline


def draw(pipeline: RunningPipeline) -> list[str]:
    """One line for each edge, from the record's input to its result."""
    graph, specs = pipeline.graph, {plan.placement.index: plan.spec for plan in pipeline.stages}

    def giving(producer: int | None) -> str:
        if producer is None or graph.nodes[producer].is_function:
            return "value"
        return "value, from decode" if graph.nodes[producer].decodes else f"steps of {specs[producer].gives}"

    def travelling(edge: Edge, node: Node) -> str:
        if edge.via == "steps":
            way = "streamed" if edge.in_ring else "whole" if node.is_function or node.takes_mapping else "part by part"
            zipped = ", zipped" if node.takes_mapping and not node.encodes else ""
            return f"steps of {specs[edge.producer or 0].gives}, {way}{zipped}"
        split = f", split into {node.settings.split}" if node.settings.split else ""
        if node.is_function:
            return giving(edge.producer) + split
        steps = "steps" if node.takes_mapping and not node.encodes else f"steps of {specs[node.index].takes}"
        return f"{giving(edge.producer)}{split}, {'through encode to' if node.encodes else 'as'} {steps}"

    def result(name: str, node: Node) -> tuple[str, str, str]:
        saved = f", saved as {node.settings.save}" if node.settings.save else ""
        return node.settings.label, f"[{name}]", giving(node.index) + saved

    rows = []
    for node in graph.nodes:
        rows += [(edge.name, node.settings.label, travelling(edge, node)) for edge in node.reads]
        rows += [
            (edge.name, node.settings.label, f"{giving(edge.producer)}, as {{{edge.name}}}") for edge in node.names
        ]
    rows += [result(name, graph.nodes[i]) for name, i in graph.carried.items()]
    rows.append(result("output", graph.nodes[-1]))
    left, right = (max(len(row[column]) for row in rows) for column in (0, 1))
    return [f"{producer + ' ':-<{left + 2}}-> {consumer:{right}}  {what}" for producer, consumer, what in rows]
