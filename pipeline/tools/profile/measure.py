"""Running a sample as a pipeline, and then with the stages taking turns."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepline.errors import PipelineError
from stepline.ipc.control import Activity, Recording, StartProfile, StopProfile
from stepline.ipc.settings import StageSettings
from stepline.runtime import Request, StageReport
from stepline.tools.profile.lanes import Lane
from stepline.tools.session import Session, unrun

_LETTERS = "NMPQRSTUVW"
_REPEAT_SECONDS, _MOST_PASSES = 2.0, 3


class _Pass(NamedTuple):
    began: float
    ended: float
    errors: list[str]
    recordings: list[list[Recording]]


@dataclass(frozen=True)
class StageProfile:
    letter: str
    settings: StageSettings
    report: StageReport
    alone: float
    """The seconds that its batches take with no other stage running: those of its slowest replica."""
    occupancy: float
    lanes: list[Lane]

    def share(self, activity: Activity) -> float:
        return float(np.mean([lane.share(activity) for lane in self.lanes]))


@dataclass(frozen=True)
class Profile:
    stages: list[StageProfile]
    seconds: float
    queries: int
    errors: list[str]
    steps: int
    """Those of the last stage."""
    capacity: int
    placement: str
    mps: str
    encodes: bool
    decodes: bool

    @property
    def series(self) -> tuple[str, float]:
        return " + ".join(stage.letter for stage in self.stages), sum(stage.alone for stage in self.stages)

    @property
    def ideal(self) -> tuple[str, float]:
        return f"max({', '.join(stage.letter for stage in self.stages)})", max(stage.alone for stage in self.stages)


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def measure(session: Session, queries: Sequence[Request]) -> Profile:
    pipeline = session.pipeline
    for _ in session.run(unrun(queries[: pipeline.capacity])):  # Captures the graphs that start-up left for later.
        pass
    best = min(_passes(session, queries, None), key=lambda each: each.ended - each.began)
    if len(best.errors) == len(queries):
        raise PipelineError(f"every query of the sample failed, the first with\n  {best.errors[0]}")
    with tempfile.NamedTemporaryFile(prefix="stepline-turns-") as lock:
        in_turns = list(_passes(session, queries, Path(lock.name)))

    report, stages = session.runtime.report(), []
    for i, (stage, replicas) in enumerate(zip(pipeline.stages, best.recordings, strict=True)):
        label = stage.settings.label
        names = [f"{label} #{r}" for r in range(len(replicas))] if len(replicas) > 1 else [label]
        stages.append(
            StageProfile(
                letter=_LETTERS[i] if len(report.stages) <= len(_LETTERS) else f"T{i}",
                settings=stage.settings,
                report=report.stages[i],
                alone=min(max(each.work_seconds for each in run.recordings[i]) for run in in_turns),
                occupancy=sum(each.steps for each in replicas) / max(1, sum(each.slot_steps for each in replicas)),
                lanes=[Lane.of(name, each, best.began, best.ended) for name, each in zip(names, replicas, strict=True)],
            )
        )
    return Profile(
        stages=stages,
        seconds=best.ended - best.began,
        queries=len(queries),
        errors=best.errors,
        steps=sum(each.steps for each in best.recordings[-1]),
        capacity=pipeline.capacity,
        placement=report.placement,
        mps=report.mps,
        encodes=bool(pipeline.segments[0].encoders),
        decodes=bool(pipeline.segments[-1].decoders),
    )


def _passes(session: Session, queries: Sequence[Request], turns: Path | None) -> Iterator[_Pass]:
    """A short run is repeated, since one pause, such as a late capture, would be much of its time."""
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MOST_PASSES):
        session.call_stages(StartProfile(turns))
        requests = unrun(queries)
        began = time.monotonic()
        errors = [event.error for event in session.run(requests) if isinstance(event, Request) and event.error]
        ended = time.monotonic()
        yield _Pass(began, ended, errors, session.call_stages(StopProfile()))
        if ended > deadline:
            return
