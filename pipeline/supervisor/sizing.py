"""Choosing slots, chunks, windows and rings for a chain whose types are known."""

from dataclasses import dataclass
from itertools import pairwise

from stepline.ipc.link import LinkPlan, Peer
from stepline.ipc.ring import RingShape
from stepline.supervisor.placement import CPU, Station
from stepline.workers.plans import SUPERVISOR, Loaded, Traits

GPU_SLOTS, CPU_SLOTS = 1024, 64
SOURCE, SINK = Peer("source", SUPERVISOR), Peer("sink", SUPERVISOR)

_SHORTEST_CHUNK, _LONGEST_CHUNK = 4, 16
# A chunk of this many operations hides its hand-off. A longer one only adds latency and capture time.
_OPERATIONS_PER_CHUNK = 2048
_CHUNK_BYTES_PER_SLOT = 2**18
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

    @property
    def spools(self) -> bool:
        """It makes a query's output at once, and sends it in pieces of any size."""
        return self.station.settings.per == "query"

    @property
    def keeps_length(self) -> bool:
        settings = self.station.settings
        return not (self.spools or self.traits.has_emit or settings.max_steps or settings.keep == "last")

    @property
    def columns(self) -> int:
        """The most outputs that one query gives in one batch."""
        if self.station.settings.keep == "last":
            return 1
        return max(self.chunk * self.traits.burst, self.traits.flush_width)


def size_stage(station: Station, traits: Traits, loaded: list[Loaded], limit: int, length: float | None) -> Sized:
    """`length` is the steps in a typical input, where known, and `limit` the most that `slots: auto` may be."""
    settings = station.settings
    if settings.per == "query":
        return Sized(station, traits, 1, 1)
    step_bytes = traits.takes.row_bytes + traits.burst * traits.gives.row_bytes
    chunk = settings.chunk
    if chunk == "auto":
        if settings.max_steps:
            length = settings.max_steps / 2
        # A query's last chunk is half empty on average, so a fifth of its length wastes a tenth of the work.
        by_length = max(_SHORTEST_CHUNK, (length or 5 * _LONGEST_CHUNK) / 5)
        by_work = _OPERATIONS_PER_CHUNK / max(1, traits.operations)
        chunk = _power_of_two(min(_LONGEST_CHUNK, by_length, by_work, _CHUNK_BYTES_PER_SLOT / step_bytes))
    slots = settings.slots
    if allocated := [each.slots for each in loaded if each.slots]:
        slots = min(allocated)
    elif slots == "auto":
        # Three seats a slot, each with its state and a window of four chunks, and as much again for work in flight.
        slot_bytes = 6 * (traits.state_bytes + 4 * chunk * step_bytes)
        slots = min(limit, _power_of_two(min(each.free_bytes for each in loaded) / 2 / slot_bytes))
    return Sized(station, traits, slots, chunk)


def default_slots(station: Station) -> int:
    return CPU_SLOTS if any(replica.device == CPU for replica in station.replicas) else GPU_SLOTS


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


def _power_of_two(most: float) -> int:
    return 1 << max(1, int(most)).bit_length() - 1
