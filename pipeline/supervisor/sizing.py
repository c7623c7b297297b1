"""The sizes of the batches, windows and rings of a chain whose types are known."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from stepline.ipc.link import LinkPlan, Peer
from stepline.ipc.ring import RingShape
from stepline.supervisor.placement import CPU, Station
from stepline.supervisor.tuning import CPU_SLOTS, GPU_SLOTS, WIDEST_CPU, WIDEST_GPU, Demand, Tuner, power_of_two
from stepline.workers.costs import Costs
from stepline.workers.plans import SUPERVISOR, Loaded, Traits

SOURCE, SINK = Peer("source", SUPERVISOR), Peer("sink", SUPERVISOR)

# The supervisor holds the input and output of three queries a slot. Slots beyond the usual must keep those below this.
_HELD_BYTES = 2**31
_LONG_QUERY = 4096
# Narrow batches are quick, so the supervisor's pauses cost more of them.
_SPARE_SEATS = 256
_SPOOL_ENTRY_BYTES = 2**20
_WIDE_WINDOW_BYTES, _WIDE_WINDOW = 2**25, 1024
# Small entries are cheap, and more of them ride out a pause and can be returned several at a time.
_RING_BYTES, _SHALLOWEST_RING, _DEEPEST_RING = 2**24, 4, 32


@dataclass(frozen=True)
class Sized:
    station: Station
    traits: Traits
    slots: int
    chunk: int
    costs: Costs | None = None

    @property
    def spools(self) -> bool:
        """It makes a query's output at once, and sends it in pieces of any size."""
        return self.station.settings.per == "query"

    @property
    def gives_one_a_step(self) -> bool:
        return not (self.spools or self.traits.has_emit or self.station.settings.max_steps)

    @property
    def keeps_length(self) -> bool:
        return self.gives_one_a_step and self.station.settings.keep != "last"

    @property
    def columns(self) -> int:
        """The most outputs that one query gives in one batch."""
        if self.station.settings.keep == "last":
            return 1
        return max(self.chunk * self.traits.burst, self.traits.flush_width)


def tuners(
    stations: list[Station], traits: list[Traits], loaded: list[list[Loaded]], limits: list[int], demand: Demand
) -> list[Tuner]:
    """`demand` describes the chain's queries, and `limits` are the most that `slots: auto` may be."""
    demands = [demand]
    for station, its_traits in zip(stations, traits, strict=True):
        if not Sized(station, its_traits, 1, 1).keeps_length:
            demand = Demand((1,) if station.settings.keep == "last" else (), demand.count)
        demands.append(demand)
    held = _steps(demands[0]) * traits[0].takes.row_bytes + _steps(demands[-1]) * traits[-1].gives.row_bytes
    found = []
    for station, its_traits, replicas, limit, its_demand in zip(
        stations, traits, loaded, limits, demands, strict=False
    ):
        settings = station.settings
        if settings.per == "query":
            settings = settings.model_copy(update={"slots": 1, "chunk": 1})
        elif allocated := [each.slots for each in replicas if each.slots]:
            settings = settings.model_copy(update={"slots": min(allocated)})
        usual = CPU_SLOTS if station.uses_cpu else GPU_SLOTS
        most = min(limit, max(usual, power_of_two(_HELD_BYTES / (3 * held * len(replicas)))))
        found.append(Tuner(settings, its_traits, its_demand, usual, most, min(each.free_bytes for each in replicas)))
    return found


def _steps(demand: Demand) -> float:
    return fmean(demand.lengths or [_LONG_QUERY])


def slots_limit(station: Station, count: int | None) -> int:
    """The most that `slots: auto` may be, for a job of `count` queries."""
    if station.settings.hf_name:  # It takes its memory as it loads, before anything can be timed.
        limit = CPU_SLOTS if station.uses_cpu else GPU_SLOTS
    else:
        limit = WIDEST_CPU if station.uses_cpu else WIDEST_GPU
    return limit if count is None else min(limit, power_of_two(2 * count - 1))


def cpu_work(stages: list[Sized], threads: dict[str, int]) -> dict[str, float] | None:
    """The core-seconds that each process on the CPU spends on an input step, given the `threads` that it was timed on.

    None unless every such stage has been timed, and is known to take as many steps as the others.
    """
    on_cpu = [i for i, stage in enumerate(stages) if stage.station.uses_cpu]
    if not on_cpu or not all(stage.keeps_length for stage in stages[on_cpu[0] : on_cpu[-1]]):
        return None
    work = defaultdict[str, float](float)
    for stage in (stages[i] for i in on_cpu):
        replicas = stage.station.replicas
        if stage.costs is None or stage.station.settings.max_steps or any(each.device != CPU for each in replicas):
            return None
        seconds = stage.costs.seconds(stage.slots, stage.chunk) / (stage.slots * stage.chunk)
        for replica in replicas:
            work[replica.peer.mailbox] += seconds * threads[replicas[0].peer.mailbox] / len(replicas)
    return dict(work)


def capacity(stages: list[Sized]) -> int:
    """The queries to admit: a batch for every stage, and more for those on their way between them and back."""
    widths = [stage.slots * len(stage.station.replicas) for stage in stages]
    return sum(widths) + max(max(widths), min(2 * max(widths), _SPARE_SEATS), 8)


def plan_links(stages: list[Sized], seats: int) -> list[LinkPlan]:
    """From the source's link to the sink's."""
    links = []
    for producer, consumer in pairwise([None, *stages, None]):
        row_bytes = (producer.traits.gives if producer else stages[0].traits.takes).row_bytes
        spools = producer is None or producer.spools
        columns = 1 if producer is None or spools else producer.columns
        rows = max(1, _SPOOL_ENTRY_BYTES // row_bytes) if producer is None or spools else producer.slots * columns
        depth = min(_DEEPEST_RING, max(_SHALLOWEST_RING, _RING_BYTES // (rows * row_bytes)))
        window, least_credit = None, 1
        if consumer and not consumer.traits.whole_input:
            window = 2 * (columns + consumer.chunk)
            if spools:
                # Narrow rows, such as token ids, then cross in one parcel a query.
                window = max(2 * window, min(_WIDE_WINDOW, _WIDE_WINDOW_BYTES // (seats * row_bytes)))
                least_credit = window // 4
        links.append(
            LinkPlan(
                producers=producer.station.peers if producer else (SOURCE,),
                consumers=consumer.station.peers if consumer else (SINK,),
                seats=seats,
                ring=RingShape(depth, rows, row_bytes),
                window=window,
                least_credit=least_credit,
                consumer_slots=consumer.slots if consumer else 0,
                consumer_chunk=consumer.chunk if consumer else 0,
            )
        )
    return links
