"""What outlasts a crash: the keeper, the placement and the MPS daemon."""

import itertools
from collections.abc import Callable

from stepline.config import Config
from stepline.supervisor import mps
from stepline.supervisor.chain import LoadedChain, Site
from stepline.supervisor.crew import Crew
from stepline.supervisor.gpus import survey, torch_lacks_cuda
from stepline.supervisor.keeper import Keeper
from stepline.supervisor.placement import CPU, place, processes, shares_a_gpu
from stepline.supervisor.sizing import slots_limit

_TAKING_TURNS = "so the stages that share a GPU take turns on it; placement: streams overlaps them without MPS"


class Supervisor:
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
        site = self.site = self.site or self._survey(count)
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

    def _survey(self, count: int | None) -> Site:
        wants_gpu = any(stage.device != CPU for stage in self._config.stages)
        gpus, external = survey({}) if wants_gpu else ([], False)
        if gpus and torch_lacks_cuda():
            self._notify("there is a GPU, but this torch was built without CUDA; install a CUDA build to use it")
            gpus = []
        stations = place(self._config, gpus)
        return Site(stations, gpus, external, [slots_limit(station, count) for station in stations])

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
            used = site.visible(*sorted(set(processes(site.stations).values()) - {CPU}))
            keeper.call("start_mps", folder, used)
            # A daemon whose server cannot start would keep the workers from the GPU altogether.
            if self.mps == "private" or survey(used | mps.pipe_environment(folder)).under_mps:
                self.mps = "private"
                return mps.pipe_environment(folder)
        self.mps = "unavailable"
        return {}
