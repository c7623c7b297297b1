"""Times a sample twice: as a pipeline, and with the stages taking turns, which gives each stage's time alone."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from stepline.errors import PipelineError, SetupError
from stepline.ipc.control import Activity, Recording, StartProfile, StopProfile
from stepline.ipc.settings import StageSettings
from stepline.runtime import Request, StageReport
from stepline.tools.session import Session, copies

_LETTERS = "NMPQRSTUVW"
_REPEAT_SECONDS, _MOST_PASSES = 2.0, 3
# What a GPU takes to copy a batch in and out. A launched batch that starts any later was waiting for its input.
_COPY_SECONDS = 50e-6


@dataclass(frozen=True)
class Timeline:
    """What one replica was doing at every moment, as spans. Times are seconds since the first query went in."""

    name: str
    edges: np.ndarray
    activities: np.ndarray
    rows: np.ndarray
    """The queries in each busy span's batch."""

    @classmethod
    def of(cls, name: str, recording: Recording, began: float, ended: float) -> Self:
        # A batch that never comes stands after the last, so that every moment has a next batch.
        launched, starts, ends = (
            np.append(each, np.inf) for each in (recording.launched, recording.starts, recording.ends)
        )
        overdue = np.maximum(launched, np.append(-np.inf, recording.ends)) + _COPY_SECONDS
        changed_at, changed_to = np.array(recording.changes).T
        edges = np.concatenate([[began, ended], changed_at, launched, overdue, starts, ends])
        edges = np.unique(edges.clip(began, ended))
        middles = (edges[:-1] + edges[1:]) / 2
        batch = ends.searchsorted(middles)
        busy = starts[batch] <= middles
        activities = np.select(
            [busy, (overdue[batch] <= middles) & recording.waits_on_device, launched[batch] <= middles],
            [Activity.BUSY, Activity.STARVED, Activity.OVERHEAD],
            changed_to[changed_at.searchsorted(middles) - 1].astype(int),
        )
        first = np.diff(np.where(busy, -1 - batch, activities), prepend=len(Activity)).nonzero()[0]
        rows = np.append(recording.rows, 0)[batch] * busy
        return cls(name, np.append(edges[first], ended) - began, activities[first], rows[first])

    def seconds_until(self, times: np.ndarray, activity: Activity) -> np.ndarray:
        spent = np.append(0, (np.diff(self.edges) * (self.activities == activity)).cumsum())
        return np.interp(times, self.edges, spent)

    def share(self, activity: Activity) -> float:
        return float(self.seconds_until(self.edges[-1], activity) / self.edges[-1])

    def spans(self, since: float = 0.0, until: float = np.inf) -> list[tuple[float, float, Activity, int]]:
        """Start, end, activity and rows, cut to a window."""
        edges = self.edges.clip(since, until)
        return [
            (float(edges[i]), float(edges[i + 1]), Activity(self.activities[i]), int(self.rows[i]))
            for i in np.diff(edges).nonzero()[0]
        ]


class _Pass(NamedTuple):
    began: float
    ended: float
    errors: list[str]
    recordings: list[list[Recording]]
    functions: dict[str, float]


@dataclass(frozen=True)
class StageProfile:
    """One stage's measurements. `letter` stands for its time in formulas such as max(N, M)."""

    letter: str
    settings: StageSettings
    report: StageReport
    alone: float
    """The seconds that its batches take with no other stage running: those of its slowest replica."""
    occupancy: float
    timelines: list[Timeline]

    def share(self, activity: Activity) -> float:
        return float(np.mean([timeline.share(activity) for timeline in self.timelines]))


@dataclass(frozen=True)
class Profile:
    """The measurements of the fastest pipelined run."""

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
    functions: dict[str, float]
    """For each `per: value` stage, the seconds that a replica spent in the function."""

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
    if not pipeline.stages:
        raise SetupError("every stage is per: value, so there are no batches to profile; use Python's cProfile")
    for _ in session.run(copies(queries[: pipeline.capacity])):  # Captures the graphs that start-up left for later.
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
                report=report.stages[stage.placement.index],
                alone=min(max(each.work_seconds for each in run.recordings[i]) for run in in_turns),
                occupancy=sum(each.steps for each in replicas) / max(1, sum(each.slot_steps for each in replicas)),
                timelines=[
                    Timeline.of(name, each, best.began, best.ended) for name, each in zip(names, replicas, strict=True)
                ],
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
        encodes=pipeline.graph.nodes[pipeline.stages[0].placement.index].encodes,
        decodes=pipeline.graph.nodes[pipeline.stages[-1].placement.index].decodes,
        functions=best.functions,
    )


def _passes(session: Session, queries: Sequence[Request], turns: Path | None) -> Iterator[_Pass]:
    """A short run is repeated, since one pause, such as a late capture, would be much of its time."""
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MOST_PASSES):
        session.call_stages(StartProfile(turns))
        requests, services = copies(queries), session.runtime.services
        assert services is not None
        services.seconds.clear()
        began = time.monotonic()
        errors = [event.error for event in session.run(requests) if isinstance(event, Request) and event.error]
        ended = time.monotonic()
        functions = {
            node.settings.label: services.seconds[node.index] / node.settings.replicas
            for node in session.pipeline.graph.nodes
            if node.is_function
        }
        yield _Pass(began, ended, errors, session.call_stages(StopProfile()), functions)
        if ended > deadline:
            return
