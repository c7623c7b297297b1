"""Bringing a chain up. A `LoadedChain` has its models; given an input type, it becomes a `ReadyChain`."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from stepline.config import Config
from stepline.errors import SetupError
from stepline.ipc.host import HostReader, HostWriter
from stepline.ipc.layout import Layout
from stepline.ipc.link import Inlet, Outlet, Peer
from stepline.supervisor.crew import Crew
from stepline.supervisor.keeper import Crash, MemoryKill
from stepline.supervisor.measuring import measure
from stepline.supervisor.placement import CPU, divide_cores, processes, sharers, usable_cores
from stepline.supervisor.site import Site
from stepline.supervisor.sizing import Sized, capacity, cpu_work, plan_links, tuners
from stepline.supervisor.tuning import Demand
from stepline.workers.plans import Assignment, Blueprint, Built, Loaded, Traits

# Linking takes well under a second. A peer copy that hangs must not cost the stage's whole timeout.
_PEER_LINK_SECONDS = 20


class BrokenPeerCopy(Crash):
    """Linking failed in a chain that copies between GPUs. It may yet work through pinned memory."""


@dataclass(frozen=True)
class ReadyChain:
    """Workers that are built and linked, with the supervisor's ends of the first and the last link."""

    crew: Crew
    stages: list[Sized]
    loaded: list[list[Loaded]]
    built: list[list[Built]]
    capacity: int
    source: Outlet
    sink: Inlet
    encoders: list[Peer]
    decoders: list[Peer]


class LoadedChain:
    """Workers that have loaded their models. The constructor starts them, and waits for that."""

    def __init__(self, config: Config, site: Site, crew: Crew, mps_environment: dict[str, str]) -> None:
        self._config, self._site, self.crew = config, site, crew
        self._threads = divide_cores(site.stations, usable_cores())
        self._spawn(mps_environment)
        self._codecs_loading: dict[int, str] = {}
        # An hf: stage is known to have codecs, so their import of transformers need not wait for its weights.
        last = len(site.stations) - 1
        self.encoders = self._spawn_codecs("encode", 0) if site.stations[0].settings.hf_name else []
        self.decoders = self._spawn_codecs("decode", last) if site.stations[last].settings.hf_name else []
        self.loaded: list[list[Loaded]] = self._each(lambda i, r: ("load", self._assignment(i, r)))
        self._rehearse()
        if self.loaded[0][0].encodes and not self.encoders:
            self.encoders = self._spawn_codecs("encode", 0)
        if self.loaded[last][0].decodes and not self.decoders:
            self.decoders = self._spawn_codecs("decode", last)
        self.slots = list(site.slots_limits)
        """What each station was last given."""
        crew.gather(self._codecs_loading)

    def probe(self, candidates: list[Layout]) -> list[Traits]:
        """Check each stage on what the one before it gives. The first stage gets the first type that it accepts."""
        traits = [self._probe_first(candidates)]
        for i in range(1, len(self._site.stations)):
            try:
                traits.append(self._probe(i, traits[-1].gives))
            except SetupError as error:
                first, _, rest = str(error).partition("\n")
                before = self._site.stations[i - 1].settings.label
                fit = f"\nIts input is the output of {before}, {traits[-1].gives}."
                raise SetupError(f"{first}{fit}\n{rest}".rstrip()) from None
        return traits

    def build(self, traits: list[Traits], demand: Demand, extra_seats: int) -> ReadyChain:
        site, crew = self._site, self.crew
        stages = self._size(traits, demand)
        self.slots = [stage.slots for stage in stages]
        links = plan_links(stages, capacity(stages) + extra_seats)
        threads = divide_cores(site.stations, usable_cores(), cpu_work(stages, self._threads))

        def blueprint(i: int, r: int) -> Blueprint:
            consumer = site.stations[i].replicas[r]
            lanes = tuple(site.on_gpu(p, consumer) for p in site.stations[i - 1].replicas) if i else (False,)
            stage, cores = stages[i], threads[consumer.peer.mailbox]
            pacing = stage.costs if stage.station.settings.chunk == "auto" else None
            return Blueprint(stage.slots, stage.chunk, links[i], links[i + 1], lanes, i > 0, cores, pacing)

        built: list[list[Built]] = self._each(lambda i, r: ("build", blueprint(i, r)))
        sink = Inlet(links[-1], 0, crew.mailbox, [HostReader(links[-1].ring) for _ in links[-1].producers])
        # Both are indexed [link][the replica that made them][the replica at the other end].
        offers = [*([each.offers for each in station] for station in built), [sink.offers()]]
        source = Outlet(links[0], 0, crew.mailbox, [HostWriter(made[0]) for made in offers[0]])
        self._link(offers, sink)
        crew.is_starting = False
        return ReadyChain(
            crew, stages, self.loaded, built, capacity(stages), source, sink, self.encoders, self.decoders
        )

    def _size(self, traits: list[Traits], demand: Demand) -> list[Sized]:
        stations = self._site.stations
        choosers = tuners(stations, traits, self.loaded, self._site.slots_limits, demand)
        stages = zip(stations, choosers, measure(self.crew, stations, choosers), strict=True)
        return [Sized(station, tuner.traits, *tuner.choose(costs), costs) for station, tuner, costs in stages]

    def _rehearse(self) -> None:
        """Have the GPU stages probe a guessed input type, to compile early. Nothing waits for the answers."""
        for i, station in enumerate(self._site.stations):
            guess, dtype = self.loaded[i][0].takes_guess, self.loaded[i - 1][0].dtype if i else None
            if station.settings.takes:
                guess = Layout.parse(station.settings.takes)
            elif guess and dtype:
                guess = Layout(tuple(f._replace(dtype=dtype) if f.is_float else f for f in guess.fields))
            for replica in station.replicas:
                if replica.device != CPU and guess and station.settings.per != "query":
                    self.crew.ask(replica.peer, "rehearse", guess)

    def _link(self, offers: list[list[list[Any]]], sink: Inlet) -> None:
        """Attach each producer to its consumers' rings, and check a pattern in each ring that lies on a GPU."""
        copies_between_gpus = bool(self._site.peer_copies())
        timeout = _PEER_LINK_SECONDS if copies_between_gpus else math.inf
        try:
            connected = self._each(lambda i, r: ("connect", [made[r] for made in offers[i + 1]]), timeout)
            answers = [[[None] * len(offers[0])], *connected]
            sink.accept([made[0] for made in answers[-1]])
            if not all(map(all, self._each(lambda i, r: ("accept", [made[r] for made in answers[i]]), timeout))):
                raise SetupError("a test pattern did not arrive intact")
        except SetupError as error:
            if copies_between_gpus:
                raise BrokenPeerCopy(str(error)) from None
            raise SetupError(f"the stages cannot be linked: {error}") from None
        except Crash as crash:
            if copies_between_gpus and not (crash.out_of_memory or isinstance(crash, MemoryKill)):
                raise BrokenPeerCopy(str(crash)) from None
            raise

    def _probe_first(self, candidates: list[Layout]) -> Traits:
        guess, errors = self.loaded[0][0].takes_guess, []
        for takes in candidates:
            # A model that looks its input up in a table may also swallow floats, and round them into token ids.
            if takes.float_fields and guess and not guess.float_fields and takes.as_integers() in candidates:
                with suppress(SetupError):
                    if len((traits := self._probe(0, takes.as_integers())).bounds) == len(takes.fields):
                        return traits
            try:
                return self._probe(0, takes)
            except SetupError as error:
                errors.append(error)
        raise errors[0]

    def _probe(self, i: int, takes: Layout) -> Traits:
        station = self._site.stations[i]
        label, declared = station.settings.label, station.settings.takes
        if i and declared and set(Layout.parse(declared).fields) != set(takes.fields):
            raise SetupError(f"{label}: takes is {Layout.parse(declared)}, which does not fit; remove or correct it")
        return self.crew.gather({self.crew.ask(peer, "probe", takes): label for peer in station.peers})[0]

    def _each(self, request: Any, timeout: float = math.inf) -> list[list[Any]]:
        """Ask every replica at once. `request(station, replica)` gives the method and its argument."""
        stations = self._site.stations
        asked = {
            self.crew.ask(peer, *request(i, r)): station.settings.label
            for i, station in enumerate(stations)
            for r, peer in enumerate(station.peers)
        }
        answers = iter(self.crew.gather(asked, timeout))
        return [[next(answers) for _ in station.replicas] for station in stations]

    def _assignment(self, i: int, r: int) -> Assignment:
        site, config = self._site, self._config
        station = site.stations[i]
        replica = station.replicas[r]
        return Assignment(
            settings=station.settings,
            index=station.index,
            replica=r,
            seed=config.seed + station.index,
            tf32=config.tf32,
            on_gpu=replica.device != CPU,
            sharers=sharers(site.stations, replica.device),
            slots_limit=site.slots_limits[i],
            between=station.between,
            gpu_index=0 if replica.device == CPU else site.gpus_seen_by(replica.peer.mailbox).index(replica.device),
        )

    def _spawn(self, mps_environment: dict[str, str]) -> None:
        site = self._site
        for name in processes(site.stations):
            hosted = [station.settings for station in site.hosted_by(name)]
            label = " and ".join(dict.fromkeys(settings.label for settings in hosted))
            timeout = max(settings.timeout for settings in hosted)
            environment = site.visible(site.gpus_seen_by(name)) | mps_environment
            self.crew.spawn(name, label, timeout, self._config.folder, environment, self._threads[name])

    def _spawn_codecs(self, kind: str, i: int) -> list[Peer]:
        settings = self._site.stations[i].settings
        peers = [Peer(f"{kind}{r}", f"{kind}{r}") for r in range(settings.replicas)]
        for peer in peers:
            self.crew.spawn(
                peer.mailbox, settings.label, settings.timeout, self._config.folder, self._site.visible([]), 1
            )
            request = self.crew.ask(peer, "load", replace(self._assignment(i, 0), codec=True))
            self._codecs_loading[request] = settings.label
        return peers
