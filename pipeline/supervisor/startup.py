"""Bringing a pipeline up. A `LoadedPipeline` has its models; given its input types, it becomes a `RunningPipeline`."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from stepline.config import Config
from stepline.config.graph import Graph, Segment
from stepline.errors import SetupError
from stepline.ipc.control import (
    Accept,
    Build,
    BuildResult,
    Command,
    Connect,
    EngineConfig,
    Load,
    LoadCodec,
    Measure,
    ModelInfo,
    ModelSpec,
    Probe,
)
from stepline.ipc.costs import Costs
from stepline.ipc.host import HostReader, HostWriter
from stepline.ipc.layout import Layout
from stepline.ipc.link import Address, LinkConfig, Receiver, Sender
from stepline.ipc.ring import Reader, RingShape
from stepline.supervisor.autotune import Tuner, Workload
from stepline.supervisor.fork_server import Crash, MemoryKill
from stepline.supervisor.placement import CPU, Placement, divide_cores, processes, sharers, usable_cores
from stepline.supervisor.sizing import StagePlan, capacity, cpu_work, plan_links, tuners
from stepline.supervisor.workers import WorkerGroup

T = TypeVar("T")

# Linking takes well under a second. A peer copy that hangs must not cost the stage's whole timeout.
_PEER_LINK_SECONDS = 20


class BrokenPeerCopy(Crash):
    """Linking failed in a pipeline that copies between GPUs. It may yet work through pinned memory."""


@dataclass(frozen=True)
class SinkRing:
    """The ring in which the supervisor's process takes a segment's output. `Feed` has it on the training GPU."""

    reader: Callable[[RingShape], Reader] = HostReader
    wanted_bytes: int = 0


@dataclass(frozen=True)
class LinkedSegment:
    """A segment's stages, with the supervisor's ends of its first and last link."""

    stages: list[StagePlan]
    capacity: int
    """How many requests it runs at once, live ones aside."""
    source: Sender
    sink: Receiver
    encoders: list[Address]
    decoders: list[Address]


@dataclass(frozen=True)
class RunningPipeline:
    workers: WorkerGroup
    stages: list[StagePlan]
    infos: list[list[ModelInfo]]
    built: list[list[BuildResult]]
    """Like `infos`, by stage and then by replica."""
    segments: list[LinkedSegment]

    @property
    def capacity(self) -> int:
        return sum(segment.capacity for segment in self.segments)

    def call_stages(self, command: Command[T]) -> list[list[T]]:
        """Every replica's answer, by stage."""
        return [self.workers.call(dict.fromkeys(stage.placement.addresses, command)) for stage in self.stages]


class LoadedPipeline:
    """Workers that have loaded their models. The constructor starts them, and waits for that."""

    def __init__(self, config: Config, placement: Placement, workers: WorkerGroup, mps: dict[str, str]) -> None:
        """`mps` holds the variables that lead a worker to the MPS daemon, or away from any."""
        self._config, self._placement, self._stages, self.workers = config, placement, placement.stages, workers
        self._cores = placement.cores or usable_cores()
        self._threads = divide_cores(self._stages, self._cores)
        self._codecs: dict[tuple[str, int], list[Address]] = {}
        self._loading: dict[int, str] = {}
        self._spawn_stages(mps)
        # Between hf: stages it is known what travels, so their tokenizers need not wait for their weights.
        is_hf = [True, *(bool(stage.hf_name) for stage in config.stages), True]
        for i, stage in enumerate(config.stages):
            if is_hf[i] and is_hf[i + 1] and not stage.via:
                self.codecs("encode", i)
            if is_hf[i + 1] and is_hf[i + 2] and not any(after.via for after in config.stages[i + 1 : i + 2]):
                self.codecs("decode", i)

        self.infos = self._call_each(self._load)
        self.graph = Graph.of(config.stages, [replicas[0] for replicas in self.infos])
        for segment in self.graph.segments:
            self.encoders(segment), self.decoders(segment)
        self.slots = list(placement.slots_limits)
        """What each stage was last given."""
        workers.gather(self._loading)

    def encoders(self, segment: Segment) -> list[Address]:
        return self.codecs("encode", segment.stages[0]) if segment.encodes else []

    def decoders(self, segment: Segment) -> list[Address]:
        return self.codecs("decode", segment.stages[-1]) if segment.decodes else []

    def codecs(self, method: str, stage: int) -> list[Address]:
        """The processes that run a stage's `encode` or `decode`, one for each replica. The first call starts them."""
        if (method, stage) not in self._codecs:
            settings, folder = self._config.stages[stage], self._config.folder
            self._codecs[method, stage] = [Address(*[f"{method}{stage}r{r}"] * 2) for r in range(settings.replicas)]
            for address in self._codecs[method, stage]:
                self.workers.labels[address] = settings.label
                self.workers.spawn(
                    address.process, settings.label, settings.timeout, folder, self._placement.visible([]), 1
                )
                self._loading[self.workers.send(address, LoadCodec(settings, self._config.seed + stage))] = (
                    settings.label
                )
        return self._codecs[method, stage]

    def warm_up(self, extremes: bool) -> None:
        """Have the GPU stages probe a guessed type all at once. Even a wrong guess loads libraries and kernels."""
        for i, stage in enumerate(self._stages):
            guess, dtype = self.infos[i][0].takes_guess, self.infos[i - 1][0].dtype if i else None
            if stage.settings.takes:
                guess = Layout.parse(stage.settings.takes)
            elif guess and dtype:
                guess = Layout(tuple(f._replace(dtype=dtype) if f.is_float else f for f in guess.fields))
            for replica in stage.replicas:
                if replica.device != CPU and guess and not stage.settings.runs_whole:
                    self.workers.send(replica.address, Probe(guess, extremes))

    def probe(self, segment: Segment, candidates: list[Layout], extremes: bool) -> list[ModelSpec]:
        """Check each stage on what the one before it gives. The first gets the first type that it accepts."""
        specs = [self._probe_first(segment.stages[0], candidates, extremes)]
        for i in segment.stages[1:]:
            settings, takes = self._config.stages[i], specs[-1].gives
            try:
                if settings.takes and set((declared := Layout.parse(settings.takes)).fields) != set(takes.fields):
                    raise SetupError(f"{settings.label}: takes is {declared}, which does not fit; remove or correct it")
                specs.append(self._probe(i, takes, extremes))
            except SetupError as error:
                first, _, rest = str(error).partition("\n")
                fit = f"\nIts input is the output of {self._config.stages[i - 1].label}, {takes}."
                raise SetupError(f"{first}{fit}\n{rest}".rstrip()) from None
        return specs

    def build(
        self, specs: list[ModelSpec], workload: Workload, live_requests: int, ring: SinkRing | None = None
    ) -> RunningPipeline:
        """Choose the sizes, and have all stages allocate, capture and connect."""
        stages, segments = self._plan(specs, workload), self.graph.segments
        self.slots = [stage.slots for stage in stages]
        groups = [[stages[i] for i in segment.stages] for segment in segments]
        ring = ring or SinkRing()
        links = [plan_links(group, capacity(group) + live_requests, ring.wanted_bytes) for group in groups]
        inputs, outputs = ([link for each in links for link in each[part]] for part in (slice(-1), slice(1, None)))
        work = cpu_work(stages, self._threads) if len(segments) == 1 else None
        threads = divide_cores(self._stages, self._cores, work)
        firsts = {segment.stages[0] for segment in segments}

        def build(i: int, r: int) -> Build:
            stage, consumer = stages[i], self._stages[i].replicas[r]
            producers = () if i in firsts else self._stages[i - 1].replicas
            on_gpu = tuple(self._placement.on_gpu(producer, consumer) for producer in producers) or (False,)
            costs = stage.costs if stage.settings.chunk == "auto" else None
            cores = threads[consumer.address.process]
            return Build(
                EngineConfig(i, stage.slots, stage.chunk, inputs[i], outputs[i], on_gpu, i not in firsts, cores, costs)
            )

        built = self._call_each(build)
        ends = self._link(built, links, ring)
        self.workers.is_starting = False
        linked = [
            LinkedSegment(group, capacity(group), source, sink, self.encoders(segment), self.decoders(segment))
            for segment, group, (source, sink) in zip(segments, groups, ends, strict=True)
        ]
        return RunningPipeline(self.workers, stages, self.infos, built, linked)

    def _plan(self, specs: list[ModelSpec], workload: Workload) -> list[StagePlan]:
        choosers: list[Tuner] = []
        for number, segment in enumerate(self.graph.segments):
            part = slice(segment.stages.start, segment.stages.stop)
            known = Workload((), workload.count) if number else workload
            choosers += tuners(
                self._stages[part], specs[part], self.infos[part], self._placement.slots_limits[part], known
            )
        return [
            StagePlan(stage, tuner.spec, *tuner.choose(costs), costs)
            for stage, tuner, costs in zip(self._stages, choosers, self._measure(choosers), strict=True)
        ]

    def _measure(self, choosers: list[Tuner]) -> list[Costs | None]:
        """Time each stage's first replica, if a size or its share of the cores depends on that."""
        stages, commands, gpu_sharers = self._stages, {}, []
        divides_cores = list(processes(stages).values()).count(CPU) > 1
        firsts = {segment.stages[0] for segment in self.graph.segments}
        for i, (stage, tuner) in enumerate(zip(stages, choosers, strict=True)):
            device = stage.replicas[0].device
            gpu_sharers.append(0 if device == CPU else sharers(stages, device))
            matters = "auto" in (tuner.settings.slots, tuner.settings.chunk) or (divides_cores and stage.uses_cpu)
            # Idle rows belong to no request, so the smallest links will do.
            first, last = plan_links([StagePlan(stage, tuner.spec, 1, tuner.steps_to_time)], requests=1)
            config = EngineConfig(i, 1, tuner.steps_to_time, first, last, (), i not in firsts)
            widths = tuner.widths_to_time(gpu_sharers[i]) if matters else []
            commands[stage.addresses[0]] = Measure(config, widths, self.workers.turns)
        hosted = Counter(address.process for stage in stages for address in stage.addresses)
        return [
            Costs(timings, sharing, hosted[stage.addresses[0].process]) if timings else None
            for stage, sharing, timings in zip(stages, gpu_sharers, self.workers.call(commands), strict=True)
        ]

    def _link(
        self, built: list[list[BuildResult]], links: list[list[LinkConfig]], ring: SinkRing
    ) -> list[tuple[Sender, Receiver]]:
        """Attach each producer to its consumers' rings, and check a pattern in each ring that lies on a GPU."""
        sockets, segments, ends = self.workers.sockets, self.graph.segments, []
        # Indexed by a stage, then by the consumer that made the offers, then by that stage's replica.
        offers = {i - 1: [replica.offers for replica in replicas] for i, replicas in enumerate(built)}
        for segment, (first, *_, last) in zip(segments, links, strict=True):
            source = Sender(first, 0, sockets, [HostWriter(each.offers[0]) for each in built[segment.stages[0]]])
            sink = Receiver(last, 0, sockets, [ring.reader(last.ring) for _ in last.producers])
            offers[segment.stages[-1]] = [sink.offers()]
            ends.append((source, sink))

        copies_between_gpus, firsts = bool(self._placement.peer_copies()), {segment.stages[0] for segment in segments}
        timeout = _PEER_LINK_SECONDS if copies_between_gpus else math.inf
        try:
            answers = self._call_each(lambda i, r: Connect([made[r] for made in offers[i]]), timeout)
            accepted = self._call_each(
                lambda i, r: Accept([None] if i in firsts else [made[r] for made in answers[i - 1]]), timeout
            )
            accepted += [
                [sink.accept([made[0] for made in answers[segment.stages[-1]]])]
                for segment, (_, sink) in zip(segments, ends, strict=True)
            ]
            if not all(map(all, accepted)):
                raise SetupError("a test pattern did not arrive intact")
        except SetupError as error:
            if copies_between_gpus:
                raise BrokenPeerCopy(str(error)) from None
            raise SetupError(f"the stages cannot be linked: {error}") from None
        except Crash as crash:
            if copies_between_gpus and not (crash.out_of_memory or isinstance(crash, MemoryKill)):
                raise BrokenPeerCopy(str(crash)) from None
            raise
        return ends

    def _probe_first(self, i: int, candidates: list[Layout], extremes: bool) -> ModelSpec:
        guess, errors = self.infos[i][0].takes_guess, []
        for takes in candidates:
            # A model that looks its input up in a table may also swallow floats, and round them into token ids.
            if takes.float_fields and guess and not guess.float_fields and takes.as_integers() in candidates:
                with suppress(SetupError):
                    if len((spec := self._probe(i, takes.as_integers(), extremes)).bounds) == len(takes.fields):
                        return spec
            try:
                return self._probe(i, takes, extremes)
            except SetupError as error:
                errors.append(error)
        raise errors[0]

    def _probe(self, i: int, takes: Layout, extremes: bool) -> ModelSpec:
        return self.workers.call(dict.fromkeys(self._stages[i].addresses, Probe(takes, extremes)))[0]

    def _call_each(self, command: Callable[[int, int], Command[Any]], timeout: float = math.inf) -> list[list[Any]]:
        """Send every replica its `command(stage, replica)` at once. The answers come by stage, then by replica."""
        stages = self._stages
        commands = {
            address: command(i, r) for i, stage in enumerate(stages) for r, address in enumerate(stage.addresses)
        }
        answers = iter(self.workers.call(commands, timeout))
        return [[next(answers) for _ in stage.replicas] for stage in stages]

    def _load(self, i: int, r: int) -> Load:
        placement, replica = self._placement, self._stages[i].replicas[r]
        return Load(
            settings=self._config.stages[i],
            replica=r,
            seed=self._config.seed + i,
            tf32=self._config.tf32,
            gpu=None
            if replica.device == CPU
            else placement.gpus_seen_by(replica.address.process).index(replica.device),
            sharers=sharers(self._stages, replica.device),
            slots_limit=placement.slots_limits[i],
        )

    def _spawn_stages(self, mps: dict[str, str]) -> None:
        placement = self._placement
        self.workers.labels |= {address: stage.settings.label for stage in self._stages for address in stage.addresses}
        for name in processes(self._stages):
            hosted = [stage.settings for stage in placement.hosted_by(name)]
            label = " and ".join(dict.fromkeys(settings.label for settings in hosted))
            timeout = max(settings.timeout for settings in hosted)
            environment = placement.visible(placement.gpus_seen_by(name)) | mps
            self.workers.spawn(name, label, timeout, self._config.folder, environment, self._threads[name])
