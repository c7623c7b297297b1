"""Deciding which device and which process each stage gets."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepline.config import Config
from stepline.config.graph import may_stream
from stepline.errors import SetupError
from stepline.ipc.control import CoreShares
from stepline.ipc.link import Address, used_channels
from stepline.ipc.settings import StageSettings
from stepline.supervisor.gpus import VISIBLE
from stepline.workers import cgroups

CPU = "cpu"
CORES_VARIABLE = "STEPLINE_CORES"
"""Caps the cores, for a pipeline that is given a share of a machine, as under Ray."""


@dataclass(frozen=True)
class Replica:
    address: Address
    device: str
    """`cpu`, or a GPU's UUID."""


@dataclass(frozen=True)
class StagePlacement:
    """A stage, and where each of its replicas runs. Under `per: value` it has none, but only codec processes."""

    settings: StageSettings
    index: int
    replicas: tuple[Replica, ...]

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple(replica.address for replica in self.replicas)

    @property
    def uses_cpu(self) -> bool:
        return any(replica.device == CPU for replica in self.replicas)


@dataclass
class Placement:
    """The placement, with the limits that earlier attempts have shown to be needed. It outlasts the workers."""

    stages: list[StagePlacement]
    gpus: list[str]
    has_external_mps: bool
    slots_limits: list[int]
    peer_access: frozenset[tuple[str, str]] = frozenset()
    """The GPUs, as (from, to), between which rows may travel as peer copies."""
    sink: str = CPU
    """The device on which the supervisor's process takes the last stage's output."""
    cores: int | None = None
    """For the workers, where they may not have all."""

    def hosted_by(self, process: str) -> list[StagePlacement]:
        return [stage for stage in self.stages if any(address.process == process for address in stage.addresses)]

    def on_gpu(self, producer: Replica, consumer: Replica) -> bool:
        """Whether a ring between two replicas lies in GPU memory."""
        return producer.device == consumer.device != CPU or (producer.device, consumer.device) in self.peer_access

    def peer_copies(self) -> set[tuple[str, str]]:
        """The part of `peer_access` that the stages use."""
        replicas = [stage.replicas for stage in self.stages]
        between_stages = {
            (replicas[before][producer].device, replicas[after][consumer].device)
            for before, after in may_stream([stage.settings for stage in self.stages])
            for producer, consumer in used_channels(len(replicas[before]), len(replicas[after]))
        }
        return (between_stages | {(each.device, self.sink) for each in self.stages[-1].replicas}) & self.peer_access

    def gpus_seen_by(self, process: str) -> list[str]:
        """The GPUs that a worker process sees, in the order of its cuda:0, cuda:1, ...

        Under `device: cuda:N` they keep the user's numbers up to N, since the model may say `cuda:N` too. Otherwise the
        worker's own GPU is its cuda:0. Those that it exchanges peer copies with come last.
        """
        if (own := processes(self.stages)[process]) == CPU:
            return []
        is_numbered = any(stage.settings.device.startswith("cuda:") for stage in self.hosted_by(process))
        first = self.gpus[: self.gpus.index(own) + 1] if is_numbered else [own]
        peers = {gpu for pair in self.peer_copies() if own in pair for gpu in pair}
        return [*first, *sorted(peers - set(first))]

    def gpus_seen(self) -> list[str]:
        """The GPUs that any worker sees."""
        seen = {gpu for process in processes(self.stages) for gpu in self.gpus_seen_by(process)}
        return [gpu for gpu in self.gpus if gpu in seen]

    def visible(self, gpus: Sequence[str]) -> dict[str, str]:
        """The variable that shows a process just these GPUs, in this order.

        It holds UUIDs, because an MPS daemon renumbers its GPUs from 0: an inherited `1` would select nothing.
        """
        sees_them_already = gpus and len(self.gpus) == 1 and VISIBLE not in os.environ
        return {} if sees_them_already else {VISIBLE: ",".join(gpus)}

    def lower_slots(self, in_use: list[int]) -> bool:
        """Halve the automatic slots. Returns whether any were left to halve."""
        before = [min(pair) for pair in zip(in_use, self.slots_limits, strict=True)]
        automatic = [s.settings.slots == "auto" and s.settings.per not in ("query", "value") for s in self.stages]
        self.slots_limits = [
            max(1, slots // 2) if auto else slots for slots, auto in zip(before, automatic, strict=True)
        ]
        return self.slots_limits != before


def place(config: Config, gpus: list[str]) -> list[StagePlacement]:
    named = [_named_device(stage, gpus) for stage in config.stages]
    load = Counter[str]()
    counts = [0 if stage.per == "value" else stage.replicas for stage in config.stages]
    for count, device in zip(counts, named, strict=True):
        load[device or ""] += count

    def replica(name: str, device: str | None) -> Replica:
        if device is None:
            device = min(gpus, key=lambda gpu: load[gpu], default=CPU)
            load[device] += 1
        process = name if config.placement == "processes" else CPU if device == CPU else f"gpu{gpus.index(device)}"
        return Replica(Address(name, process), device)

    return [
        StagePlacement(stage, index, tuple(replica(f"s{index}r{r}", device) for r in range(counts[index])))
        for index, (stage, device) in enumerate(zip(config.stages, named, strict=True))
    ]


def processes(stages: list[StagePlacement]) -> dict[str, str]:
    """Each process's device, by its name."""
    return {replica.address.process: replica.device for stage in stages for replica in stage.replicas}


def sharers(stages: list[StagePlacement], device: str) -> int:
    """The replicas that compute on `device`, counting at least one."""
    return max(1, sum(each.device == device for stage in stages for each in stage.replicas))


def shares_a_gpu(stages: list[StagePlacement]) -> bool:
    gpus = [device for device in processes(stages).values() if device != CPU]
    return len(set(gpus)) < len(gpus)


def divide_cores(stages: list[StagePlacement], cores: int, work: Mapping[str, float] | None = None) -> dict[str, int]:
    """Threads for each process. One that drives a GPU needs one.

    `work` is the core-seconds that each process on the CPU spends on a query. Without it, they count as equal.
    No process gets more than OMP_NUM_THREADS.
    """
    devices = processes(stages)
    threads = dict.fromkeys(devices, 1)
    loads = {name: work[name] if work else 1.0 for name, device in devices.items() if device == CPU}
    # Never more threads than cores: those of one step spin while they wait for each other.
    for _ in range(cores - len(devices) if loads else 0):
        threads[max(loads, key=lambda name: loads[name] / threads[name])] += 1
    return {name: min(count, _most_threads() or count) for name, count in threads.items()}


def core_shares(stages: list[StagePlacement], threads: Mapping[str, int]) -> dict[str, CoreShares]:
    """For each process on the CPU, if there are several that could lend each other their `threads`."""
    names = [name for name, device in processes(stages).items() if device == CPU]
    counts = tuple(threads[name] for name in names)
    return {name: CoreShares(counts, i, _most_threads() or sum(counts)) for i, name in enumerate(names) if names[1:]}


def usable_cores() -> int:
    """torch counts the machine's cores, even in a container that may use only a few."""
    cores = len(os.sched_getaffinity(0))
    return math.ceil(min(cores, int(os.environ.get(CORES_VARIABLE, cores)), cgroups.cpu_quota()))


def _most_threads() -> int:
    """OMP_NUM_THREADS, or 0. It may list a number for each level of nesting, and OpenMP reports a bad value itself."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def _named_device(stage: StageSettings, gpus: list[str]) -> str | None:
    if stage.device in ("auto", CPU):
        return None if stage.device == "auto" else CPU
    wanted = "cuda:0" if stage.device == "cuda" else stage.device.lower()
    matches = [gpu for i, gpu in enumerate(gpus) if wanted == f"cuda:{i}" or gpu.lower().startswith(wanted)]
    if len(matches) != 1:
        visible = ", ".join(f"cuda:{i} ({gpu})" for i, gpu in enumerate(gpus))
        found = f"the visible GPUs are {visible}" if gpus else "torch sees no GPU here"
        raise SetupError(f"{stage.label}: device is {stage.device}, but {found}; name another, or use device: auto")
    return matches[0]
