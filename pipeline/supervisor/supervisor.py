"""What outlasts a crash: the keeper, the placement and the MPS daemon."""

import itertools
import os
from collections.abc import Callable

from stepline.config import Config
from stepline.errors import SetupError
from stepline.supervisor import mps
from stepline.supervisor.chain import LoadedChain
from stepline.supervisor.crew import Crew
from stepline.supervisor.gpus import VISIBLE, Survey, survey, torch_lacks_cuda
from stepline.supervisor.keeper import Keeper
from stepline.supervisor.placement import CPU, place, shares_a_gpu
from stepline.supervisor.site import Site
from stepline.supervisor.sizing import slots_limit

_TAKING_TURNS = "so the stages that share a GPU take turns on it; placement: streams overlaps them without MPS"


class Supervisor:
    """Starts sets of workers, one at a time, on the devices that it has chosen for them."""

    def __init__(self, config: Config, notify: Callable[[str], None], wake: int, check: Callable[[], None]) -> None:
        self._config, self._notify, self._wake, self._check_interrupt = config, notify, wake, check
        self._keeper: Keeper | None = None
        self._crew: Crew | None = None
        self._epochs = itertools.count()
        self.site: Site | None = None
        self.mps = "not needed"

    def load(self, count: int | None) -> LoadedChain:
        """Start a new set of workers, in place of any earlier one, to load their models for `count` queries."""
        self.stop_workers()
        if self._keeper and not self._keeper.is_alive:
            self.close()
        keeper = self._keeper = self._keeper or Keeper(self._check_interrupt)
        site = self.site = self.site or self._survey(keeper, count)
        mps_environment = self._arrange_mps(keeper, site)
        folder = keeper.wait_until_ready()
        self._crew = Crew(keeper, folder / str(next(self._epochs)), self._wake, self._check_interrupt)
        chain = LoadedChain(self._config, site, self._crew, mps_environment)
        on_gpus = [
            loaded
            for station, answers in zip(site.stations, chain.loaded, strict=True)
            for replica, loaded in zip(station.replicas, answers, strict=True)
            if replica.device != CPU
        ]
        if self.mps in ("private", "external") and not all(loaded.under_mps for loaded in on_gpus):
            self.mps = "unavailable"
        if self.mps == "unavailable":
            self._notify(f"MPS is not available here, {_TAKING_TURNS}")
        return chain

    def stop_workers(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.close()

    def close(self) -> None:
        try:
            self.stop_workers()
        finally:
            keeper, self._keeper = self._keeper, None
            if keeper:
                keeper.close()

    def _survey(self, keeper: Keeper, count: int | None) -> Site:
        config, found = self._config, Survey()
        if any(stage.device != CPU for stage in config.stages):
            # A daemon that the workers will avoid must not decide which GPUs there are.
            found = survey(mps.pipe_environment(keeper.folder) if config.mps == "off" else {}, self._check_interrupt)
            if not found.gpus and (selection := os.environ.get(VISIBLE, "")) not in ("", "-1"):
                self._notify(f"{VISIBLE}={selection} selects no GPU here, so only the CPU is used")
        if found.gpus and torch_lacks_cuda():
            self._notify("there is a GPU, but this torch was built without CUDA; install a CUDA build to use it")
            found = Survey()
        stations = place(config, gpus := list(found.gpus))
        peer_access = found.peer_access if config.peer_copies == "auto" else frozenset()
        return Site(stations, gpus, found.under_mps, [slots_limit(each, count) for each in stations], peer_access)

    def _arrange_mps(self, keeper: Keeper, site: Site) -> dict[str, str]:
        """Returns the variables that lead the workers to the daemon, or away from any."""
        shared, folder = shares_a_gpu(site.stations), keeper.folder
        if self._config.mps == "off":
            self.mps = "off" if shared else "not needed"
            return mps.pipe_environment(folder)
        if not shared:
            return {}
        if site.has_external_mps:
            self.mps = "external"
            return {}
        if mps.is_installed() and self.mps != "unavailable":
            used = site.visible(gpus := site.gpus_seen())
            keeper.call("start_mps", folder, used)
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
