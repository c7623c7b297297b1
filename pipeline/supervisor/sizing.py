"""The sizes of the batches, windows and rings of a pipeline whose types are known."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from stepline.ipc.control import SUPERVISOR, ModelInfo, ModelSpec
from stepline.ipc.costs import Costs
from stepline.ipc.link import Address, LinkConfig
from stepline.ipc.ring import RingShape
from stepline.ipc.settings import StageSettings
from stepline.supervisor.autotune import CPU_SLOTS, GPU_SLOTS, WIDEST_CPU, WIDEST_GPU, Tuner, Workload, power_of_two
from stepline.supervisor.placement import CPU, StagePlacement

# The supervisor holds the input and output of three queries a slot. Slots beyond the usual must keep those below this.
_HELD_BYTES = 2**31
_LONG_QUERY = 4096
_FEWEST_HF_SLOTS = 16
# Narrow batches are quick, so the supervisor's pauses cost more of them.
_SPARE_REQUESTS = 256
_WHOLE_ENTRY_BYTES, _BATCH_ENTRY_BYTES = 2**20, 2**25
_WIDE_WINDOW_BYTES, _WIDE_WINDOW = 2**25, 1024
# Small entries are cheap, and more of them ride out a pause and can be returned several at a time.
_RING_BYTES, _SHALLOWEST_RING, _DEEPEST_RING = 2**24, 4, 32


@dataclass(frozen=True)
class StagePlan:
    """A stage with its types and sizes."""

    placement: StagePlacement
    spec: ModelSpec
    slots: int
    chunk: int
    costs: Costs | None = None

    @property
    def settings(self) -> StageSettings:
        return self.placement.settings

    @property
    def keeps_length(self) -> bool:
        """Whether it gives exactly one output for each input step."""
        return not (self.settings.runs_whole or self.spec.has_emit or self.settings.max_steps or self.gives_one)

    @property
    def gives_one(self) -> bool:
        """Whether a query's output is one step at most, which its result holds unwrapped."""
        return self.settings.keep == "last" or self.spec.gives_one

    @property
    def columns(self) -> int:
        """The most outputs that one query gives in one batch."""
        if self.settings.keep == "last":
            return 1
        return max(self.chunk * self.spec.burst, self.spec.flush_width)


def tuners(
    placements: list[StagePlacement],
    spec: list[ModelSpec],
    loaded: list[list[ModelInfo]],
    limits: list[int],
    workload: Workload,
    producers: Sequence[int | None] = (),
) -> list[Tuner]:
    """`workload` describes one segment's queries, and `limits` are the most that `slots: auto` may be.

    `producers` has the place in these lists of a stage that streams to each. By default that is the one before.
    """
    workloads, given = list[Workload](), list[Workload]()
    for placement, its_spec, producer in zip(placements, spec, producers or [None, *range(len(spec) - 1)], strict=True):
        workloads.append(taken := workload if producer is None else given[producer])
        plan = StagePlan(placement, its_spec, 1, 1)
        given.append(taken if plan.keeps_length else Workload((1,) if plan.gives_one else (), workload.count))
    held = _steps(workloads[0]) * spec[0].takes.row_bytes + _steps(given[-1]) * spec[-1].gives.row_bytes
    found = []
    for placement, its_spec, replicas, limit, its_workload in zip(
        placements, spec, loaded, limits, workloads, strict=True
    ):
        settings = placement.settings
        if settings.runs_whole or its_spec.batch_steps:
            untuned = ("slots", "chunk") if settings.per == "query" else ("chunk",)
            settings = settings.model_copy(update={key: 1 for key in untuned if getattr(settings, key) == "auto"})
        elif allocated := [each.slots for each in replicas if each.slots]:
            settings = settings.model_copy(update={"slots": min(allocated)})
        if replicas[0].chunk and settings.chunk == "auto":
            settings = settings.model_copy(update={"chunk": replicas[0].chunk})
        usual = CPU_SLOTS if placement.uses_cpu else GPU_SLOTS
        most = min(limit, max(usual, power_of_two(_HELD_BYTES / (3 * held * len(replicas)))))
        found.append(Tuner(settings, its_spec, its_workload, usual, most, min(each.free_bytes for each in replicas)))
    return found


def _steps(workload: Workload) -> float:
    return fmean(workload.lengths or [_LONG_QUERY])


def slots_limit(placement: StagePlacement, count: int | None) -> int:
    """The most that `slots: auto` may be, for a job of `count` queries."""
    # An hf: stage is never timed, and on a CPU a wide batch seldom pays.
    limit = (CPU_SLOTS if placement.settings.hf_name else WIDEST_CPU) if placement.uses_cpu else WIDEST_GPU
    if count is None or placement.settings.split:
        return limit
    # One query of an hf: stage may be several rows, such as the windows of a recording.
    return min(limit, max(power_of_two(2 * count - 1), _FEWEST_HF_SLOTS if placement.settings.hf_name else 1))


def cpu_work(stages: list[StagePlan], threads: dict[str, int]) -> dict[str, float] | None:
    """The core-seconds that each process on the CPU spends on an input step, given the `threads` that it was timed on.

    None unless every such stage has been timed, and is known to take as many steps as the others.
    """
    on_cpu = [i for i, stage in enumerate(stages) if stage.placement.uses_cpu]
    if not on_cpu or not all(stage.keeps_length for stage in stages[on_cpu[0] : on_cpu[-1]]):
        return None
    work = defaultdict[str, float](float)
    for stage in (stages[i] for i in on_cpu):
        replicas = stage.placement.replicas
        if stage.costs is None or stage.settings.max_steps or any(each.device != CPU for each in replicas):
            return None
        seconds = stage.costs.seconds(stage.slots, stage.chunk) / (stage.slots * stage.chunk)
        for replica in replicas:
            work[replica.address.process] += seconds * threads[replicas[0].address.process] / len(replicas)
    return dict(work)


def capacity(stages: list[StagePlan]) -> int:
    """The queries to admit: a batch for every stage, and more for those on their way between them and back."""
    widths = [stage.slots * len(stage.placement.replicas) for stage in stages]
    return sum(widths) + max(max(widths), min(2 * max(widths), _SPARE_REQUESTS), 8)


def plan_link(
    producer: StagePlan | None, consumer: StagePlan | None, row_bytes: int, requests: int, sink_bytes: int = 0
) -> LinkConfig:
    """The link between two stages, or with None the supervisor. `sink_bytes` asks for a larger ring to that."""
    sends_whole = producer is None or producer.settings.runs_whole
    columns = 1 if producer is None or sends_whole else producer.columns
    rows = max(1, _WHOLE_ENTRY_BYTES // row_bytes) if producer is None or sends_whole else producer.slots * columns
    if producer and not producer.gives_one:  # The output of a per: batch stage's batch crosses in one entry.
        rows = max(rows, min(producer.spec.batch_steps, _BATCH_ENTRY_BYTES // row_bytes))
    ring_bytes = _RING_BYTES if consumer else max(_RING_BYTES, sink_bytes)
    depth = min(_DEEPEST_RING, max(_SHALLOWEST_RING, ring_bytes // (rows * row_bytes)))
    window, least_credit = None, 1
    if consumer and not consumer.spec.whole_input:
        window = 2 * (columns + consumer.chunk)
        if sends_whole:
            # Narrow rows, such as token ids, then cross in one message a query.
            window = max(2 * window, min(_WIDE_WINDOW, _WIDE_WINDOW_BYTES // (requests * row_bytes)))
            least_credit = window // 4
    link = "-".join(str(end.placement.index) if end else "" for end in (producer, consumer))

    def ends(stage: StagePlan | None, side: str) -> tuple[Address, ...]:
        addresses = stage.placement.addresses if stage else (Address(SUPERVISOR, SUPERVISOR),)
        return tuple(Address(f"{side}{link}/{replica}", each.process) for replica, each in enumerate(addresses))

    return LinkConfig(
        producers=ends(producer, "out"),
        consumers=ends(consumer, "in"),
        max_requests=requests,
        ring=RingShape(depth, rows, row_bytes),
        window=window,
        least_credit=least_credit,
        consumer_slots=consumer.slots if consumer else 0,
        consumer_chunk=consumer.chunk if consumer else 0,
    )
