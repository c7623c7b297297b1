"""What outlasts a crash: the fork server, the placement and the MPS daemon."""

import itertools
import os
from collections.abc import Callable

from stepline.config import Config
from stepline.errors import SetupError
from stepline.supervisor import mps
from stepline.supervisor.fork_server import ForkServer
from stepline.supervisor.gpus import VISIBLE, Survey, survey, torch_lacks_cuda
from stepline.supervisor.placement import CPU, Placement, place, shares_a_gpu
from stepline.supervisor.sizing import slots_limit
from stepline.supervisor.startup import LoadedPipeline
from stepline.supervisor.status import Status
from stepline.supervisor.workers import WorkerGroup

_TAKING_TURNS = "so the stages that share a GPU take turns on it; placement: streams overlaps them without MPS"


class Supervisor:
    """Starts sets of workers, one at a time, on the devices that it has chosen for them."""

    def __init__(
        self, config: Config, notify: Callable[[str], None], wake: list[int], check: Callable[[], None]
    ) -> None:
        self._config, self._notify, self._wake, self._check_interrupt = config, notify, wake, check
        self._fork_server: ForkServer | None = None
        self._workers: WorkerGroup | None = None
        self._epochs = itertools.count()
        self.placement: Placement | None = None
        self.mps = "not needed"

    def load(self, count: int | None) -> LoadedPipeline:
        """Start a new set of workers, in place of any earlier one, to load their models for `count` queries."""
        status = Status(self._notify)
        self.stop_workers()
        if self._fork_server and not self._fork_server.is_alive:
            self.close()
        fork_server = self._fork_server = self._fork_server or ForkServer(self._check_interrupt)
        placement = self.placement = self.placement or self._survey(fork_server, count)
        mps_environment = self._arrange_mps(fork_server, placement)
        folder = fork_server.wait_until_ready()
        self._workers = WorkerGroup(fork_server, folder / str(next(self._epochs)), self._wake, self._check_interrupt)
        self._workers.status = status
        loaded = LoadedPipeline(self._config, placement, self._workers, mps_environment)
        on_gpus = [
            info
            for stage, answers in zip(placement.stages, loaded.infos, strict=True)
            for replica, info in zip(stage.replicas, answers, strict=True)
            if replica.device != CPU
        ]
        if self.mps in ("private", "external") and not all(info.under_mps for info in on_gpus):
            self.mps = "unavailable"
        if self.mps == "unavailable":
            self._notify(f"MPS is not available here, {_TAKING_TURNS}")
        return loaded

    def stop_workers(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def close(self) -> None:
        try:
            self.stop_workers()
        finally:
            fork_server, self._fork_server = self._fork_server, None
            if fork_server:
                fork_server.close()

    def _survey(self, fork_server: ForkServer, count: int | None) -> Placement:
        config, found = self._config, Survey()
        if any(stage.device != CPU and stage.per != "value" for stage in config.stages):
            # A daemon that the workers will avoid must not decide which GPUs there are.
            found = survey(
                mps.pipe_environment(fork_server.folder) if config.mps == "off" else {}, self._check_interrupt
            )
            if not found.gpus and (selection := os.environ.get(VISIBLE, "")) not in ("", "-1"):
                self._notify(f"{VISIBLE}={selection} selects no GPU here, so only the CPU is used")
        if found.gpus and torch_lacks_cuda():
            self._notify("there is a GPU, but this torch was built without CUDA; install a CUDA build to use it")
            found = Survey()
        stages = place(config, gpus := list(found.gpus))
        peer_access = found.peer_access if config.peer_copies == "auto" else frozenset()
        return Placement(stages, gpus, found.under_mps, [slots_limit(each, count) for each in stages], peer_access)

    def _arrange_mps(self, fork_server: ForkServer, placement: Placement) -> dict[str, str]:
        """Returns the variables that lead the workers to the daemon, or away from any."""
        shared, folder = shares_a_gpu(placement.stages), fork_server.folder
        if self._config.mps == "off":
            self.mps = "off" if shared else "not needed"
            return mps.pipe_environment(folder)
        if not shared:
            return {}
        if placement.has_external_mps:
            self.mps = "external"
            return {}
        if mps.is_installed() and self.mps != "unavailable":
            used = placement.visible(gpus := placement.gpus_seen())
            fork_server.call("start_mps", folder, used)
            if self.mps == "private" or self._mps_serves(gpus, used | mps.pipe_environment(folder)):
                self.mps = "private"
                return mps.pipe_environment(folder)
        self.mps = "unavailable"
        return {}

    def _mps_serves(self, gpus: list[str], environment: dict[str, str]) -> bool:
        """A daemon whose server cannot start, or leaves out a GPU, would keep workers from their GPU altogether."""
        try:
            found = survey(environment, self._check_interrupt)
        except SetupError:
            return False
        return found.under_mps and len(found.gpus) == len(gpus)
