"""Dealing a job's queries to the cluster's pipelines, as each asks for more."""

import itertools
import math
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from stepline.cluster.connection import Connection
from stepline.cluster.host import digests
from stepline.cluster.member import Member, Order
from stepline.cluster.places import Nodes, Place, gpus_per_pipeline, places
from stepline.config import Config
from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.runtime import Finished, Query, Report

_SURVEY_SECONDS = 1.0
# The first pipeline to start would take all of a small job, so the others get this long to join it.
_LATECOMER_SECONDS = 3.0
_WAITING_NOTE_SECONDS = 30.0
_NO_NODE_SECONDS = 120.0
_CLOSE_SECONDS = 5.0
_DEATHS_TO_GIVE_UP = 3


class Cluster:
    """A job's `Backend`. Results are journaled by the job alone, so losing a node loses nothing that was finished."""

    def __init__(self, config: Config, notify: Callable[[str], None], address: str) -> None:
        self._config, self._notify = config, notify
        self._connection = Connection(address)
        self._members: dict[Place, Member] = {}
        self._former: list[Report] = []
        self._deaths = Counter[Place]()
        self._given_up: dict[Place, str] = {}
        self._waiting: deque[Order] = deque()
        self._finished: list[Finished] = []
        self._numbers = itertools.count()
        self._interrupted = False
        self._gpus = 0
        self._samples: list[bytes] = []
        self._digests: dict[str, str] = {}
        self._surveyed_at = self._staffed_at = self._worked_at = self._startup_seconds = 0.0

    @property
    def room(self) -> int:
        """Besides the windows, half as much waits here, so that an exchange never waits for the file."""
        return max(0, self._windows() * 3 // 2 - self._unfinished())

    @property
    def steps(self) -> int:
        return sum(report.stages[-1].steps for report in self._reports())

    @property
    def encodes(self) -> bool:
        return any(member.encodes for member in self._members.values())

    def start(self, samples: Sequence[Any] = (), count: int | None = None) -> None:
        """Returns once some pipeline runs. Raises `SetupError` if none can. Each one's share of `count` is unknown."""
        began = time.monotonic()
        self._samples = [data for sample in samples if (data := _pickled(sample))]
        self._digests = digests(self._config)
        self._connection.open(self._check_interrupt)
        nodes = _living_nodes()
        self._gpus = gpus_per_pipeline(self._config, nodes)
        if not places(nodes, self._gpus):
            wanted = f"{self._gpus} GPUs and a CPU core" if self._gpus else "a CPU core"
            raise SetupError(f"no node of the Ray cluster offers {wanted}; add one, or change the stages' device")
        self._worked_at = time.monotonic()
        try:
            while not self._windows():
                self._turn(0.05)
            deadline = time.monotonic() + _LATECOMER_SECONDS
            while time.monotonic() < deadline and not all(member.window for member in self._members.values()):
                self._turn(0.05)
        except PipelineError as error:
            raise SetupError(str(error)) from None
        self._startup_seconds = time.monotonic() - began

    def submit(self, query: Query) -> None:
        if data := _pickled((query.input, query.id, query.fields)):
            self._waiting.append(Order(next(self._numbers), query, data))
        else:
            self._finished.append(Finished(query, error="input: it is nested too deeply", refused=True))

    def poll(self, timeout: float) -> list[Finished]:
        if not self._finished:
            self._turn(timeout)
        finished, self._finished = self._finished, []
        return finished

    def interrupt(self) -> None:
        self._interrupted = True

    def report(self) -> Report:
        """The first pipeline's settings, with every pipeline's devices and counts."""
        if not self._interrupted:
            for member, call in self._ask_all("report"):
                with suppress(RayError):
                    member.report = ray.get(call)
        return _summed(self._reports(), self._startup_seconds, self._deaths.total())

    def close(self) -> None:
        try:
            # Ray would kill the actors' children, and leave their sockets and MPS daemons behind.
            self._ask_all("close")
        finally:
            self._members.clear()
            self._connection.close()

    def _ask_all(self, method: str) -> list[tuple[Member, Any]]:
        """The running pipelines that answered in time, each with its finished call."""
        calls = {getattr(each.actor, method).remote(): each for each in self._members.values() if each.window}
        done = ray.wait(list(calls), num_returns=len(calls), timeout=_CLOSE_SECONDS)[0] if calls else []
        return [(calls[call], call) for call in done]

    def _check_interrupt(self) -> None:
        if self._interrupted:
            raise Interrupted

    def _windows(self) -> int:
        return sum(member.window for member in self._members.values())

    def _unfinished(self) -> int:
        return len(self._waiting) + sum(len(member.orders) for member in self._members.values())

    def _reports(self) -> list[Report]:
        return [*(member.report for member in self._members.values() if member.report), *self._former]

    def _turn(self, timeout: float) -> None:
        self._check_interrupt()
        if time.monotonic() - self._surveyed_at >= _SURVEY_SECONDS:
            self._survey()
        calls = {member.call: member for member in self._members.values()}
        if not calls:
            time.sleep(timeout)
        elif ray.wait(list(calls), timeout=timeout)[0]:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                self._hear(calls[call])

    def _survey(self) -> None:
        """Follow the nodes as they come and go."""
        now = self._surveyed_at = time.monotonic()
        current = places(_living_nodes(), self._gpus)
        for place in self._members.keys() - current:
            self._lose(self._members[place], "it left the cluster")
        for place in current:
            if place not in self._members and place not in self._given_up:
                self._members[place] = Member(place, self._config, self._samples, self._digests)
        if self._members:
            self._staffed_at = now
        elif current:
            place = current[0]
            raise PipelineError(f"no node can run the pipeline. On {place}: {self._given_up[place]}")
        elif now - self._staffed_at > _NO_NODE_SECONDS:
            raise PipelineError("the Ray cluster has no suitable node left; add one, and the same command resumes")
        if self._windows():
            self._worked_at = now
        elif now - self._worked_at > _WAITING_NOTE_SECONDS:
            self._worked_at = now
            self._notify("No pipeline runs yet: the models are loading, or Ray has no free node (see `ray status`).")

    def _hear(self, member: Member) -> None:
        try:
            answer = ray.get(member.call)
        except RayError as error:
            self._lose(member, str(error))
            return
        self._finished += member.receive(answer, self._notify)
        if answer.failure is not None:
            self._given_up[member.place] = answer.failure
            ray.wait([member.actor.close.remote()], timeout=_CLOSE_SECONDS)
            self._dismiss(member, answer.failure)
            return
        # When too little is left to fill every window, each pipeline gets its share of it.
        share = math.ceil(member.window * min(1, self._unfinished() / self._windows()))
        count = min(share - len(member.orders), len(self._waiting))
        member.send([self._waiting.popleft() for _ in range(count)])

    def _lose(self, member: Member, reason: str) -> None:
        """If its node lives, the next survey starts another pipeline there."""
        self._deaths[member.place] += 1
        if self._deaths[member.place] >= _DEATHS_TO_GIVE_UP:
            self._given_up[member.place] = reason
        self._dismiss(member, reason)

    def _dismiss(self, member: Member, reason: str) -> None:
        del self._members[member.place]
        ray.kill(member.actor)
        self._waiting.extendleft(reversed(member.orders.values()))
        self._former += [member.report] if member.report else []
        moved = f", and its {len(member.orders):,} queries will run again" if member.orders else ""
        self._notify(f"Lost the pipeline on {member.place}{moved}: {reason.splitlines()[0]}")


def _living_nodes() -> Nodes:
    return [node for node in ray.nodes() if node["Alive"]]


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except RecursionError:
        return None


def _summed(reports: list[Report], startup_seconds: float, lost: int) -> Report:
    stages = []
    for alike in zip(*(report.stages for report in reports), strict=True):
        steps = sum(stage.steps for stage in alike)
        slot_steps = sum(stage.steps / stage.occupancy for stage in alike if stage.occupancy)
        devices = Counter(device for stage in alike for device in stage.devices)
        stages.append(
            replace(
                alike[0],
                devices=[f"{count} x {device}" if count > 1 else device for device, count in devices.items()],
                memory_bytes=sum(stage.memory_bytes for stage in alike),
                steps=steps,
                occupancy=steps / max(1, slot_steps),
            )
        )
    restarts = lost + sum(report.restarts for report in reports)
    return replace(reports[0], stages=stages, startup_seconds=startup_seconds, restarts=restarts)
