"""What ran and how much, summed over restarts."""

from collections import Counter

from stepline.runtime.records import Report, StageReport
from stepline.supervisor.chain import ReadyChain
from stepline.supervisor.placement import CPU
from stepline.supervisor.sizing import Sized
from stepline.workers.plans import Usage


class Tally:
    def __init__(self, placement: str) -> None:
        self.startup_seconds = 0.0
        self.restarts = 0
        self._placement = placement
        self._chain: ReadyChain | None = None
        self._gpus: list[str] = []
        self._earlier_steps = Counter[str]()
        self._earlier_slot_steps = Counter[str]()

    def follow(self, chain: ReadyChain, gpus: list[str]) -> None:
        for name, usage in self._chain.crew.usage.items() if self._chain else ():
            self._earlier_steps[name] += usage.steps
            self._earlier_slot_steps[name] += usage.slot_steps
        self._chain, self._gpus = chain, gpus

    def refresh(self) -> None:
        """Heartbeats bring the figures a fraction of a second late. This asks for the exact ones."""
        if self._chain:
            crew, peers = self._chain.crew, [peer for stage in self._chain.stages for peer in stage.station.peers]
            answers = crew.gather({crew.ask(peer, "usage"): peer.name for peer in peers})
            crew.usage.update(zip((peer.name for peer in peers), answers, strict=True))

    def last_stage_steps(self) -> int:
        return self._usage(self._chain, self._chain.stages[-1]).steps if self._chain else 0

    def report(self, mps: str) -> Report:
        chain = self._chain
        stages = [self._stage(chain, i) for i, s in enumerate(chain.stages) if not s.station.between] if chain else []
        return Report(stages, self._placement, mps, self.startup_seconds, self.restarts)

    def _usage(self, chain: ReadyChain, stage: Sized) -> Usage:
        names = [peer.name for peer in stage.station.peers]
        known = [chain.crew.usage[name] for name in names if name in chain.crew.usage]
        return Usage(
            steps=sum(usage.steps for usage in known) + sum(self._earlier_steps[name] for name in names),
            slot_steps=sum(usage.slot_steps for usage in known) + sum(self._earlier_slot_steps[name] for name in names),
            memory_bytes=sum(usage.memory_bytes for usage in known),
            fused=sorted({kind for usage in known for kind in usage.fused}),
        )

    def _stage(self, chain: ReadyChain, i: int) -> StageReport:
        stage = chain.stages[i]
        usage = self._usage(chain, stage)
        return StageReport(
            name=stage.station.settings.label,
            devices=[CPU if r.device == CPU else f"cuda:{self._gpus.index(r.device)}" for r in stage.station.replicas],
            takes=str(stage.traits.takes),
            gives=str(stage.traits.gives),
            dtype=chain.loaded[i][0].dtype or "",
            slots=stage.slots,
            chunk=stage.chunk,
            graphs=all(built.graphs for built in chain.built[i]),
            fused=usage.fused,
            memory_bytes=usage.memory_bytes,
            steps=usage.steps,
            occupancy=usage.steps / max(1, usage.slot_steps),
        )
