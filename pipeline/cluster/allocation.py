"""Where on a cluster a pipeline fits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepline.config import Config
from stepline.errors import SetupError

Nodes = Sequence[Mapping[str, Any]]
"""The live nodes, as `ray.nodes` describes them."""


class Allocation(NamedTuple):
    """The resources of one pipeline: a node, or one group of its GPUs with that group's share of the cores."""

    node: str
    number: int
    host: str
    cores: int
    gpus: int

    def __str__(self) -> str:
        return f"node {self.node[:8]} ({self.host})" + (f", pipeline {self.number}" if self.number else "")


def gpus_per_pipeline(config: Config, nodes: Nodes) -> int:
    """How many GPUs a pipeline needs. `cuda:N` counts within its own group, and `auto` takes one."""
    needed = 0
    for stage in config.stages:
        if stage.device == "auto":
            needed = max(needed, any(_count(node, "GPU") for node in nodes))
        elif stage.device.startswith("cuda"):
            needed = max(needed, int(stage.device.partition(":")[2] or 0) + 1)
        elif stage.device != "cpu":
            raise SetupError(f"{stage.label}: with --ray, Ray chooses the GPUs; use auto or cuda:N instead of a UUID")
    return int(needed)


def allocate(nodes: Nodes, gpus: int) -> list[Allocation]:
    """Divide the nodes among pipelines of `gpus` GPUs. A node that offers no cores, such as a head node, gets none."""
    found = []
    for node in nodes:
        cores = _count(node, "CPU")
        count = min(cores, _count(node, "GPU") // gpus if gpus else 1)
        found += [Allocation(node["NodeID"], i, node["NodeManagerAddress"], cores // count, gpus) for i in range(count)]
    return found


def _count(node: Mapping[str, Any], resource: str) -> int:
    return int(node["Resources"].get(resource, 0))
