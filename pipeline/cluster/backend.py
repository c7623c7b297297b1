"""The job's backend on Ray. It sends queries to each of the cluster's pipelines as that one has room."""

import itertools
import math
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stepline.cluster.actor import SAME_FILES_ADVICE, ActorReply, PipelineActor
from stepline.cluster.connection import Connection
from stepline.config import Config
from stepline.errors import Interrupted, PipelineError, SetupError, WrongResultsError
from stepline.runtime import Report, Request
from stepline.runtime.model_files import ModelFiles, describe

_NODE_CHECK_SECONDS = 1.0
# The first pipeline to start would take all of a small job, so the others get this long to join it.
_JOIN_SECONDS = 3.0
_WAITING_NOTE_SECONDS = 30.0
_NO_NODE_SECONDS = 120.0
_CLOSE_SECONDS = 5.0
_DEATHS_TO_GIVE_UP = 3

_RemoteActor: Any = ray.remote(PipelineActor)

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


class PendingQuery(NamedTuple):
    """A query that has no result yet, with its pickled input."""

    number: int
    request: Request
    data: bytes


class RemotePipeline:
    """The job's handle on one `PipelineActor`. One call is always in flight: `start`, and then each `exchange`."""

    def __init__(self, allocation: Allocation, config: Config, samples: list[bytes], files: ModelFiles) -> None:
        self.allocation = allocation
        self.pending: dict[int, PendingQuery] = {}
        """The queries that were sent and have no result yet, by number."""
        self.window = 0
        """The most queries that it should hold; 0 until it has started."""
        self.report: Report | None = None
        self.actor = _RemoteActor.options(
            num_cpus=allocation.cores,
            num_gpus=allocation.gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(allocation.node, soft=False),
            max_concurrency=3,  # A thread each for an exchange, a report and the closing.
        ).remote(config, allocation.cores, files)
        self.call = self.actor.start.remote(samples)

    def send(self, pending: list[PendingQuery]) -> None:
        self.pending.update((each.number, each) for each in pending)
        self.call = self.actor.exchange.remote([(each.number, each.data) for each in pending])

    def receive(self, reply: ActorReply, notify: Callable[[str], None]) -> list[Request]:
        # One set runs while the next waits. More would leave a slow node with much to do at the end.
        self.window = max(self.window, 2 * reply.most_running)
        if reply.report.stages:
            self.report = reply.report
        for note in reply.notes:
            notify(f"{self.allocation}: {note}")
        finished = []
        for number, *result in pickle.loads(reply.results):
            finished.append(request := self.pending.pop(number).request)
            request.files, request.output, request.values, request.truncated, request.error = result
        return finished


class Cluster:
    """A job's `Backend`. Results are journaled by the job alone, so losing a node loses nothing that was finished."""

    def __init__(self, config: Config, notify: Callable[[str], None], files: ModelFiles, address: str) -> None:
        self._config, self._notify, self._files = config, notify, files
        self._connection = Connection(address)
        self._pipelines: dict[Allocation, RemotePipeline] = {}
        self._ended_reports: list[Report] = []
        self._deaths = Counter[Allocation]()
        self._given_up: dict[Allocation, str] = {}
        self._waiting: deque[PendingQuery] = deque()
        self._finished: list[Request] = []
        self._numbers = itertools.count()
        self._interrupted = False
        self._gpus = 0
        self._samples: list[bytes] = []
        self._nodes_checked_at = self._had_pipeline_at = self._was_running_at = self._startup_seconds = 0.0

    @property
    def room(self) -> int:
        """How many more queries are wanted: the pipelines' windows and half again, so that none waits for the input."""
        return max(0, self._windows() * 3 // 2 - self._unfinished())

    @property
    def steps(self) -> int:
        return sum(report.stages[-1].steps for report in self._reports())

    @property
    def input_type(self) -> None:
        """Each pipeline converts its own inputs."""

    def start(self, samples: Sequence[Request] = (), count: int | None = None) -> None:
        """Return once a pipeline runs, or raise `SetupError`. `count` is unused, since no pipeline knows its share."""
        began_ns = time.time_ns()
        self._samples = [data for sample in samples if (data := _pickled(sample))]
        self._files.hash_all(self._check_interrupt)
        self._connection.open(self._check_interrupt)
        nodes = _live_nodes()
        self._gpus = gpus_per_pipeline(self._config, nodes)
        if not allocate(nodes, self._gpus):
            wanted = f"{self._gpus} GPUs and a CPU core" if self._gpus else "a CPU core"
            raise SetupError(f"no node of the Ray cluster offers {wanted}; add one, or change the stages' device")
        self._was_running_at = time.monotonic()
        try:
            while not self._windows():
                self._poll_pipelines(0.05)
            deadline = time.monotonic() + _JOIN_SECONDS
            while time.monotonic() < deadline and not all(pipeline.window for pipeline in self._pipelines.values()):
                self._poll_pipelines(0.05)
        except PipelineError as error:
            raise SetupError(str(error)) from None
        self._files.first_load = self._files.first_load or (began_ns, time.time_ns())
        self._startup_seconds = (time.time_ns() - began_ns) / 1e9

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if data := _pickled((request.input, request.id, request.fields, request.shares_id)):
                self._waiting.append(PendingQuery(next(self._numbers), request, data))
            else:
                self._finished.append(request.fail("input: it is nested too deeply", refused=True))

    def keep_order(self) -> None:
        """Results cross the network more slowly than an output can take them, in any order."""

    def poll(self, timeout: float) -> list[Request]:
        if not self._finished:
            self._poll_pipelines(timeout)
        finished, self._finished = self._finished, []
        return finished

    def interrupt(self) -> None:
        self._interrupted = True

    def report(self) -> Report:
        """The first pipeline's settings, with every pipeline's devices and counts."""
        if not self._interrupted:
            for pipeline, call in self._ask_all("report"):
                with suppress(RayError):
                    pipeline.report = ray.get(call)
        return _summed(self._reports(), self._startup_seconds, self._deaths.total())

    def close(self) -> None:
        try:
            # Ray would kill the actors' children, and leave their sockets and MPS daemons behind.
            self._ask_all("close")
        finally:
            self._pipelines.clear()
            self._connection.close()

    def _ask_all(self, method: str) -> list[tuple[RemotePipeline, Any]]:
        """Call a method of every running pipeline. Returns those that answered in time, each with its call."""
        calls = {getattr(each.actor, method).remote(): each for each in self._pipelines.values() if each.window}
        done = ray.wait(list(calls), num_returns=len(calls), timeout=_CLOSE_SECONDS)[0] if calls else []
        return [(calls[call], call) for call in done]

    def _check_interrupt(self) -> None:
        if self._interrupted:
            raise Interrupted

    def _windows(self) -> int:
        return sum(pipeline.window for pipeline in self._pipelines.values())

    def _unfinished(self) -> int:
        return len(self._waiting) + sum(len(pipeline.pending) for pipeline in self._pipelines.values())

    def _reports(self) -> list[Report]:
        return [*(pipeline.report for pipeline in self._pipelines.values() if pipeline.report), *self._ended_reports]

    def _poll_pipelines(self, timeout: float) -> None:
        self._check_interrupt()
        if time.monotonic() - self._nodes_checked_at >= _NODE_CHECK_SECONDS:
            self._check_nodes()
        calls = {pipeline.call: pipeline for pipeline in self._pipelines.values()}
        if not calls:
            time.sleep(timeout)
        elif ray.wait(list(calls), timeout=timeout)[0]:
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                self._exchange(calls[call])

    def _check_nodes(self) -> None:
        """Start pipelines on nodes that have joined, and give up those on nodes that have left."""
        now = self._nodes_checked_at = time.monotonic()
        current = allocate(_live_nodes(), self._gpus)
        for allocation in self._pipelines.keys() - current:
            self._note_death(self._pipelines[allocation], "it left the cluster")
        for allocation in current:
            if allocation not in self._pipelines and allocation not in self._given_up:
                self._pipelines[allocation] = RemotePipeline(allocation, self._config, self._samples, self._files)
        if self._pipelines:
            self._had_pipeline_at = now
        elif current:
            allocation = current[0]
            raise PipelineError(f"no node can run the pipeline. On {allocation}: {self._given_up[allocation]}")
        elif now - self._had_pipeline_at > _NO_NODE_SECONDS:
            raise PipelineError("the Ray cluster has no suitable node left; add one, and the same command resumes")
        if self._windows():
            self._was_running_at = now
        elif now - self._was_running_at > _WAITING_NOTE_SECONDS:
            self._was_running_at = now
            self._notify("No pipeline runs yet: the models are loading, or Ray has no free node (see `ray status`).")

    def _exchange(self, pipeline: RemotePipeline) -> None:
        try:
            reply = ray.get(pipeline.call)
        except RayError as error:
            self._note_death(pipeline, str(error))
            return
        if reply.has_wrong_results:
            raise WrongResultsError(reply.failure)
        if changes := self._files.apply(reply.file_events):
            reply = reply._replace(failure=f"{describe(changes.values())}; {SAME_FILES_ADVICE}")
        else:
            self._finished += pipeline.receive(reply, self._notify)
        if reply.failure is not None:
            self._given_up[pipeline.allocation] = reply.failure
            ray.wait([pipeline.actor.close.remote()], timeout=_CLOSE_SECONDS)
            self._remove(pipeline, reply.failure)
            return
        # When too little is left to fill every window, each pipeline gets its share of it.
        share = math.ceil(pipeline.window * min(1, self._unfinished() / self._windows()))
        count = min(share - len(pipeline.pending), len(self._waiting))
        pipeline.send([self._waiting.popleft() for _ in range(count)])

    def _note_death(self, pipeline: RemotePipeline, reason: str) -> None:
        """Give up a pipeline that died. If its node is alive, the next check of the nodes starts another there."""
        self._deaths[pipeline.allocation] += 1
        if self._deaths[pipeline.allocation] >= _DEATHS_TO_GIVE_UP:
            self._given_up[pipeline.allocation] = reason
        self._remove(pipeline, reason)

    def _remove(self, pipeline: RemotePipeline, reason: str) -> None:
        del self._pipelines[pipeline.allocation]
        ray.kill(pipeline.actor)
        self._waiting.extendleft(reversed(pipeline.pending.values()))
        self._ended_reports += [pipeline.report] if pipeline.report else []
        moved = f", and its {len(pipeline.pending):,} queries will run again" if pipeline.pending else ""
        self._notify(f"Lost the pipeline on {pipeline.allocation}{moved}: {reason.splitlines()[0]}")


def _live_nodes() -> Nodes:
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
