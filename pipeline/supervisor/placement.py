"""Deciding which device and which process each stage gets."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from stepline.config import Config
from stepline.errors import SetupError
from stepline.ipc.link import Peer
from stepline.workers import cgroups
from stepline.workers.settings import StageSettings

CPU = "cpu"
CORES_VARIABLE = "STEPLINE_CORES"
"""Caps the cores, for a pipeline that is given a share of a machine, as under Ray."""


@dataclass(frozen=True)
class Replica:
    peer: Peer
    device: str
    """`cpu`, or a GPU's UUID."""


@dataclass(frozen=True)
class Station:
    """A stage with its replicas: one of the user's, or the one that passes text between two language models."""

    settings: StageSettings
    index: int
    replicas: tuple[Replica, ...]
    between: tuple[StageSettings, StageSettings] | None = None

    @property
    def peers(self) -> tuple[Peer, ...]:
        return tuple(replica.peer for replica in self.replicas)

    @property
    def uses_cpu(self) -> bool:
        return any(replica.device == CPU for replica in self.replicas)


def place(config: Config, gpus: list[str]) -> list[Station]:
    named = [_named_device(stage, gpus) for stage in config.stages]
    load = Counter[str]()
    for stage, device in zip(config.stages, named, strict=True):
        load[device or ""] += stage.replicas

    def replica(name: str, device: str | None) -> Replica:
        if device is None:
            device = min(gpus, key=lambda gpu: load[gpu], default=CPU)
            load[device] += 1
        process = name if config.placement == "processes" else CPU if device == CPU else f"gpu{gpus.index(device)}"
        return Replica(Peer(name, process), device)

    stations = []
    for index, (stage, device) in enumerate(zip(config.stages, named, strict=True)):
        if index and stage.hf_name and (before := config.stages[index - 1]).hf_name:
            passage = StageSettings(model="text", name=stage.label, per="query", timeout=stage.timeout)
            stations.append(Station(passage, index, (replica(f"text{index}", CPU),), (before, stage)))
        stations.append(Station(stage, index, tuple(replica(f"s{index}r{r}", device) for r in range(stage.replicas))))
    return stations


def processes(stations: list[Station]) -> dict[str, str]:
    """Each process's device, by its mailbox."""
    return {replica.peer.mailbox: replica.device for station in stations for replica in station.replicas}


def sharers(stations: list[Station], device: str) -> int:
    """The replicas that compute on `device`, counting at least one."""
    return max(
        1, sum(each.device == device for station in stations if not station.between for each in station.replicas)
    )


def shares_a_gpu(stations: list[Station]) -> bool:
    gpus = [device for device in processes(stations).values() if device != CPU]
    return len(set(gpus)) < len(gpus)


def divide_cores(stations: list[Station], cores: int, work: Mapping[str, float] | None = None) -> dict[str, int]:
    """Threads for each process. Those that drive a GPU, or only tokenize, need one.

    `work` is the core-seconds that each process on the CPU spends on a query. Without it, they count as equal.
    No process gets more than OMP_NUM_THREADS.
    """
    threads = dict.fromkeys(processes(stations), 1)
    computing = processes([station for station in stations if not station.between])
    loads = {name: work[name] if work else 1.0 for name, device in computing.items() if device == CPU}
    spare = cores - (len(computing) - len(loads))
    # Never more threads than cores: those of one step spin while they wait for each other.
    for _ in range(spare - len(loads) if loads else 0):
        threads[max(loads, key=lambda name: loads[name] / threads[name])] += 1
    return {name: min(count, _most_threads() or count) for name, count in threads.items()}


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
