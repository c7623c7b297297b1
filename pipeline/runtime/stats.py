"""What ran and how much, summed over restarts."""

from collections import Counter
from dataclasses import dataclass

from stepline.ipc.control import GetUsage, Usage
from stepline.supervisor.placement import CPU
from stepline.supervisor.sizing import StagePlan
from stepline.supervisor.startup import RunningPipeline


@dataclass
class StageReport:
    name: str
    devices: list[str]
    takes: str
    gives: str
    dtype: str
    slots: int
    chunk: int
    graphs: bool
    fused: list[str]
    """The operations that run as fused kernels."""
    memory_bytes: int
    """Held on the device, over all replicas."""
    steps: int = 0
    occupancy: float = 0.0
    """Useful steps over `slots` times the steps run."""
    compiled: str = "no"
    """Whether the step's small operations run as compiled kernels: `yes`, `not yet`, `no`, or how many pieces do."""
    layer_by_layer: float = 0.0
    """The share of the step's operations that take a whole chunk at once."""
    draws: bool = False
    """Whether it takes random draws, which depend on each query's id."""


@dataclass
class Report:
    """What ran, and how."""

    stages: list[StageReport]
    placement: str
    mps: str
    """`private`, `external`, `off`, `unavailable` or `not needed`."""
    startup_seconds: float
    restarts: int = 0


class Stats:
    """Follows one set of workers after another, and makes a `Report` of them all."""

    def __init__(self, placement: str) -> None:
        self.startup_seconds = 0.0
        self.restarts = 0
        self._placement = placement
        self._pipeline: RunningPipeline | None = None
        self._gpus: list[str] = []
        self._earlier_steps = Counter[str]()
        self._earlier_slot_steps = Counter[str]()

    def follow(self, pipeline: RunningPipeline, gpus: list[str]) -> None:
        for name, usage in self._pipeline.workers.usage.items() if self._pipeline else ():
            self._earlier_steps[name] += usage.steps
            self._earlier_slot_steps[name] += usage.slot_steps
        self._pipeline, self._gpus = pipeline, gpus

    def refresh(self) -> None:
        """Heartbeats bring the figures a fraction of a second late. This asks for the exact ones."""
        if pipeline := self._pipeline:
            for stage, answers in zip(pipeline.stages, pipeline.call_stages(GetUsage()), strict=True):
                pipeline.workers.usage.update(
                    zip((each.name for each in stage.placement.addresses), answers, strict=True)
                )

    def last_stage_steps(self) -> int:
        pipeline = self._pipeline
        return self._usage(pipeline, pipeline.stages[-1]).steps if pipeline and pipeline.stages else 0

    def report(self, mps: str) -> Report:
        pipeline = self._pipeline
        stages = [self._stage(pipeline, i) for i in range(len(pipeline.graph.nodes))] if pipeline else []
        return Report(stages, self._placement, mps, self.startup_seconds, self.restarts)

    def _usage(self, pipeline: RunningPipeline, stage: StagePlan) -> Usage:
        names = [address.name for address in stage.placement.addresses]
        known = [pipeline.workers.usage[name] for name in names if name in pipeline.workers.usage]
        return Usage(
            steps=sum(usage.steps for usage in known) + sum(self._earlier_steps[name] for name in names),
            slot_steps=sum(usage.slot_steps for usage in known) + sum(self._earlier_slot_steps[name] for name in names),
            memory_bytes=sum(usage.memory_bytes for usage in known),
            fused=sorted({kind for usage in known for kind in usage.fused}),
            compiled=known[0].compiled if known else "no",
            layer_by_layer=known[0].layer_by_layer if known else 0.0,
        )

    def _stage(self, pipeline: RunningPipeline, i: int) -> StageReport:
        if (stage := next((each for each in pipeline.stages if each.placement.index == i), None)) is None:
            settings = pipeline.graph.nodes[i].settings
            return StageReport(settings.label, [CPU] * settings.replicas, "a value", "a value", "", 1, 1, False, [], 0)
        usage, devices = self._usage(pipeline, stage), [replica.device for replica in stage.placement.replicas]
        return StageReport(
            name=stage.settings.label,
            devices=[CPU if device == CPU else f"cuda:{self._gpus.index(device)}" for device in devices],
            takes=str(stage.spec.takes),
            gives=str(stage.spec.gives),
            dtype=pipeline.infos[i][0].dtype or "",
            slots=stage.slots,
            chunk=stage.chunk,
            graphs=all(built.graphs for built in pipeline.built[i]),
            fused=usage.fused,
            memory_bytes=usage.memory_bytes,
            compiled=usage.compiled,
            layer_by_layer=usage.layer_by_layer,
            draws=stage.spec.uses_rng,
            steps=usage.steps,
            occupancy=usage.steps / max(1, usage.slot_steps),
        )
