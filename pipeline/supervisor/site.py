"""Where the stages run on this machine: the GPUs that each process sees, and the memory that each ring lies in."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from stepline.ipc.link import used_lanes
from stepline.supervisor.gpus import VISIBLE
from stepline.supervisor.placement import CPU, Replica, Station, processes


@dataclass
class Site:
    """The placement, with the limits that earlier attempts have shown to be needed. It outlasts the workers."""

    stations: list[Station]
    gpus: list[str]
    has_external_mps: bool
    slots_limits: list[int]
    peer_access: frozenset[tuple[str, str]] = frozenset()
    """The GPUs, as (from, to), between which rows may travel as peer copies."""

    def hosted_by(self, process: str) -> list[Station]:
        return [station for station in self.stations if any(peer.mailbox == process for peer in station.peers)]

    def on_gpu(self, producer: Replica, consumer: Replica) -> bool:
        """Whether a ring between two replicas lies in GPU memory."""
        return producer.device == consumer.device != CPU or (producer.device, consumer.device) in self.peer_access

    def peer_copies(self) -> set[tuple[str, str]]:
        """The part of `peer_access` that the chain uses."""
        return {
            (before.replicas[producer].device, after.replicas[consumer].device)
            for before, after in pairwise(self.stations)
            for producer, consumer in used_lanes(len(before.replicas), len(after.replicas))
        } & self.peer_access

    def gpus_seen_by(self, process: str) -> list[str]:
        """The GPUs that a worker process sees, in the order of its cuda:0, cuda:1, ...

        Under `device: cuda:N` they keep the user's numbers up to N, since the model may say `cuda:N` too. Otherwise the
        worker's own GPU is its cuda:0. Those that it exchanges peer copies with come last.
        """
        if (own := processes(self.stations)[process]) == CPU:
            return []
        is_numbered = any(station.settings.device.startswith("cuda:") for station in self.hosted_by(process))
        first = self.gpus[: self.gpus.index(own) + 1] if is_numbered else [own]
        peers = {gpu for pair in self.peer_copies() if own in pair for gpu in pair}
        return [*first, *sorted(peers - set(first))]

    def gpus_seen(self) -> list[str]:
        """The GPUs that any worker sees."""
        seen = {gpu for process in processes(self.stations) for gpu in self.gpus_seen_by(process)}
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
        automatic = [s.settings.slots == "auto" and s.settings.per != "query" for s in self.stations]
        self.slots_limits = [
            max(1, slots // 2) if auto else slots for slots, auto in zip(before, automatic, strict=True)
        ]
        return self.slots_limits != before
