"""Bringing a pipeline up. A `LoadedPipeline` has its models; given its input types, it becomes a `RunningPipeline`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from stepline.config import Config
from stepline.config.graph import Graph, Members, may_stream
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
from stepline.ipc.link import Address, Receiver, Sender
from stepline.ipc.ring import Reader, RingShape
from stepline.supervisor.autotune import Tuner, Workload
from stepline.supervisor.fork_server import Crash, MemoryKill
from stepline.supervisor.links import Link, engine_config, plan_links
from stepline.supervisor.placement import CPU, Placement, core_shares, divide_cores, processes, sharers, usable_cores
from stepline.supervisor.sizing import StagePlan, capacity, cpu_work, plan_link, tuners
from stepline.supervisor.workers import WorkerGroup

T = TypeVar("T")

# Linking takes well under a second. A peer copy that hangs must not cost the stage's whole timeout.
_PEER_LINK_SECONDS = 20
# A GPU runs an hf: model faster than one core tokenizes its texts or reads its audio, so spare cores share that work.
# A lone stage that may only classify or embed gets twice as many.
_MOST_CODECS = {"encode": 4, "decode": 2}
# Enough to keep a function's process busy while answers travel.
_QUERIES_FOR_A_FUNCTION = 32


class BrokenPeerCopy(Crash):
    """Linking failed in a pipeline that copies between GPUs. It may yet work through pinned memory."""


@dataclass(frozen=True)
class SinkRing:
    """The ring in which the supervisor's process takes a segment's output. `Feed` has it on the training GPU."""

    reader: Callable[[RingShape], Reader] = HostReader
    wanted_bytes: int = 0


@dataclass(frozen=True)
class LinkedSegment:
    """A segment's stages, with the supervisor's ends of its links."""

    stages: list[StagePlan]
    capacity: int
    """How many requests it runs at once, live ones aside."""
    sources: dict[int, Sender]
    sinks: dict[int, Receiver]
    """Like `sources`, by the number of the stage at the other end."""


@dataclass(frozen=True)
class RunningPipeline:
    workers: WorkerGroup
    graph: Graph
    stages: list[StagePlan]
    """Those that have a model on a device, which are all but the functions of `per: value`."""
    infos: list[list[ModelInfo]]
    built: list[list[BuildResult]]
    """Like `infos`, by the stage's number and then by replica."""
    segments: list[LinkedSegment]
    codecs: dict[tuple[str, int], list[Address]]
    spins: bool
    """Whether there are cores enough for its processes to stay awake for a live stream's next message."""

    @property
    def capacity(self) -> int:
        functions = sum(node.settings.replicas for node in self.graph.nodes if node.is_function)
        return sum(segment.capacity for segment in self.segments) + functions * _QUERIES_FOR_A_FUNCTION

    @property
    def record_readers(self) -> list[Address]:
        """The codec processes that get the query or a column."""
        nodes = [node for node in self.graph.nodes if any(edge.producer is None for edge in node.reads)]
        return [address for node in nodes if node.encodes for address in self.codecs["encode", node.index]]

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
        self._loading: dict[int, Address] = {}
        self._spawn_stages(mps)
        # Between hf: stages it is known what travels, so their tokenizers need not wait for their weights.
        rings = list(may_stream(config.stages))
        for i, stage in enumerate(config.stages):
            if stage.per == "value" or (stage.hf_name and all(consumer != i for _, consumer in rings)):
                self.codecs("encode", i)
            if stage.hf_name and all(producer != i for producer, _ in rings):
                self.codecs("decode", i)

        self.infos = self._call_each(self._load)
        self.graph = Graph.of(config, list(map(Members.of, self.infos)))
        for node in self.graph.nodes:
            if node.encodes:
                self.codecs("encode", node.index)
            if node.decodes and not node.is_function:
                self.codecs("decode", node.index)
        self.slots = list(placement.slots_limits)
        """What each stage was last given."""
        workers.gather(self._loading)

    def codecs(self, method: str, stage: int) -> list[Address]:
        """The processes that run a stage's `encode` or `decode`, at least one a replica. The first call starts them.

        Those of `encode` also run `split`, and the function of `per: value`. Those of `decode` also run `join`.
        """
        if (method, stage) not in self._codecs:
            settings, folder = self._config.stages[stage], self._config.folder
            count, environment = settings.replicas, self._placement.visible([])
            if settings.hf_name:
                environment |= {"TOKENIZERS_PARALLELISM": "false"}
            if settings.hf_name and not self._stages[stage].uses_cpu:
                most = _MOST_CODECS[method] * (1 if settings.generate or self._stages[1:] else 2)
                count = max(count, min(most, self._cores // (2 * len(self._stages))))
            self._codecs[method, stage] = [Address(*[f"{method}{stage}r{r}"] * 2) for r in range(count)]
            for address in self._codecs[method, stage]:
                self._label(address, stage)
                self.workers.spawn(address.process, settings.label, settings.timeout, folder, environment, 1)
                self._loading[self.workers.send(address, LoadCodec(settings, self._config.seed + stage))] = address
        return self._codecs[method, stage]

    def warm_up(self, extremes: bool) -> None:
        """Have the GPU stages probe a guessed type all at once. Even a wrong guess loads libraries and kernels."""
        for node, stage in zip(self.graph.nodes, self._stages, strict=True):
            if node.is_function or node.takes_mapping:
                continue
            guess = self.infos[node.index][0].takes_guess
            dtype = next((self.infos[producer][0].dtype for producer in node.rings.values()), None)
            if stage.settings.takes:
                guess = Layout.parse(stage.settings.takes)
            elif guess and dtype:
                guess = Layout(tuple(f._replace(dtype=dtype) if f.is_float else f for f in guess.fields))
            for replica in stage.replicas:
                if replica.device != CPU and guess and not stage.settings.runs_whole:
                    self.workers.send(replica.address, Probe(guess, extremes))

    def probe(self, stage: int, takes: Layout, extremes: bool) -> ModelSpec:
        """Run a stage's start-up checks on input of this type."""
        return self.workers.call(dict.fromkeys(self._stages[stage].addresses, Probe(takes, extremes)))[0]

    def build(
        self, specs: Mapping[int, ModelSpec], workload: Workload, live_requests: int, ring: SinkRing | None = None
    ) -> RunningPipeline:
        """Choose the sizes, and have all stages allocate, capture and connect."""
        graph, plans, ring = self.graph, self._plan(specs, workload), ring or SinkRing()
        self.slots = [plans[i].slots if i in plans else 1 for i in range(len(self._stages))]
        groups = [[plans[node.index] for node in segment] for segment in graph.segments]
        links = [
            link
            for segment, group in zip(graph.segments, groups, strict=True)
            for link in plan_links(segment, plans, capacity(group) + live_requests, ring.wanted_bytes)
        ]
        is_chain = all(list(node.rings.values()) == [node.index - 1] for node in graph.nodes[1:]) and len(groups) == 1
        threads = divide_cores(self._stages, self._cores, cpu_work(groups[0], self._threads) if is_chain else None)
        # A process that spins needs a core of its own. The supervisor and its caller take one each.
        spins = sum(threads.values()) + 2 <= self._cores
        # With more processes than cores, an idle one has none to lend.
        shares = core_shares(self._stages, threads) if sum(threads.values()) <= self._cores else {}

        def build(i: int, r: int) -> Build:
            process = self._stages[i].replicas[r].address.process
            config = engine_config(graph.nodes[i], r, plans, links, self._placement, threads[process])
            return Build(replace(config, spins=spins, core_shares=shares.get(process)))

        built = self._call_each(build)
        sources, sinks = self._link(built, links, ring)
        self.workers.is_starting = False
        linked = []
        for segment, group in zip(graph.segments, groups, strict=True):
            own_sources = {node.index: sources[node.index] for node in segment if node.is_fed}
            own_sinks = {node.index: sinks[node.index] for node in segment if node.is_collected}
            linked.append(LinkedSegment(group, capacity(group), own_sources, own_sinks))
        return RunningPipeline(
            self.workers, graph, list(plans.values()), self.infos, built, linked, self._codecs, spins
        )

    def _plan(self, specs: Mapping[int, ModelSpec], workload: Workload) -> dict[int, StagePlan]:
        choosers: dict[int, Tuner] = {}
        for segment in self.graph.segments:
            own, first = [node.index for node in segment], segment[0]
            known = workload if first.index == 0 else Workload((), workload.count)
            chosen = tuners(
                [self._stages[i] for i in own],
                [specs[i] for i in own],
                [self.infos[i] for i in own],
                [self._placement.slots_limits[i] for i in own],
                Workload() if first.settings.split else known,
                [next(map(own.index, node.rings.values()), None) for node in segment],
            )
            choosers |= zip(own, chosen, strict=True)
        choosers = dict(sorted(choosers.items()))
        return {
            i: StagePlan(self._stages[i], tuner.spec, *tuner.choose(costs), costs)
            for (i, tuner), costs in zip(choosers.items(), self._measure(choosers), strict=True)
        }

    def _measure(self, choosers: dict[int, Tuner]) -> list[Costs | None]:
        """Time each stage's first replica, if a size or its share of the cores depends on that."""
        stages, commands, gpu_sharers = self._stages, {}, []
        divides_cores = list(processes(stages).values()).count(CPU) > 1
        for i, tuner in choosers.items():
            stage, spec = stages[i], tuner.spec
            device = stage.replicas[0].device
            gpu_sharers.append(0 if device == CPU else sharers(stages, device))
            matters = "auto" in (tuner.settings.slots, tuner.settings.chunk) or (divides_cores and stage.uses_cpu)
            # Idle rows belong to no request, so the smallest links will do.
            plan = StagePlan(stage, spec, 1, tuner.steps_to_time)
            first, last = plan_link(None, plan, spec.takes.row_bytes, 1), plan_link(plan, None, spec.gives.row_bytes, 1)
            config = EngineConfig(i, 1, tuner.steps_to_time, first, last, (), bool(self.graph.nodes[i].rings))
            widths = tuner.widths_to_time(gpu_sharers[-1]) if matters else []
            commands[stage.addresses[0]] = Measure(config, widths, self.workers.turns)
        hosted = Counter(address.process for stage in stages for address in stage.addresses)
        return [
            Costs(timings, sharing, hosted[stages[i].addresses[0].process]) if timings else None
            for i, sharing, timings in zip(choosers, gpu_sharers, self.workers.call(commands), strict=True)
        ]

    def _link(
        self, built: list[list[BuildResult]], links: list[Link], ring: SinkRing
    ) -> tuple[dict[int, Sender], dict[int, Receiver]]:
        """Attach each producer to its consumers' rings, and check a pattern in each ring that lies on a GPU."""
        sockets, sources, sinks = self.workers.sockets, dict[int, Sender](), dict[int, Receiver]()
        inputs = [[link for link in links if link.consumer == i] for i in range(len(built))]
        outputs = [[link for link in links if link.producer == i] for i in range(len(built))]

        def offers(link: Link, producer: int) -> list[Any]:
            if link.consumer is None:
                assert link.producer is not None
                return [sinks[link.producer].offers()[producer]]
            return [each.offers[inputs[link.consumer].index(link)][producer] for each in built[link.consumer]]

        def answers(link: Link, consumer: int) -> list[Any]:
            if link.producer is None:
                return [None]
            return [each[outputs[link.producer].index(link)][consumer] for each in connected[link.producer]]

        for link in links:
            if link.producer is None and link.consumer is not None:
                sources[link.consumer] = Sender(link.config, 0, sockets, list(map(HostWriter, offers(link, 0))))
            elif link.consumer is None and link.producer is not None:
                readers = [ring.reader(link.config.ring) for _ in link.config.producers]
                sinks[link.producer] = Receiver(link.config, 0, sockets, readers)

        copies_between_gpus = bool(self._placement.peer_copies())
        timeout = _PEER_LINK_SECONDS if copies_between_gpus else math.inf
        try:
            connected = self._call_each(lambda i, r: Connect([offers(link, r) for link in outputs[i]]), timeout)
            accepted = self._call_each(lambda i, r: Accept([answers(link, r) for link in inputs[i]]), timeout)
            accepted += [
                [sink.accept(answers(link, 0)) for link in outputs[i] if link.consumer is None]
                for i, sink in sinks.items()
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
        return sources, sinks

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

    def _label(self, address: Address, stage: int) -> None:
        self.workers.labels[address] = self._config.stages[stage].label
        self.workers.locators[address] = partial(self._config.locate, stage)

    def _spawn_stages(self, mps: dict[str, str]) -> None:
        placement = self._placement
        for stage in self._stages:
            for address in stage.addresses:
                self._label(address, stage.index)
        for name in processes(self._stages):
            hosted = [stage.settings for stage in placement.hosted_by(name)]
            label = " and ".join(dict.fromkeys(settings.label for settings in hosted))
            timeout = max(settings.timeout for settings in hosted)
            environment = placement.visible(placement.gpus_seen_by(name)) | mps
            self.workers.spawn(name, label, timeout, self._config.folder, environment, self._threads[name])
