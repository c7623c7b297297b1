"""Having the workers time their stages."""

from collections import Counter

from stepline.supervisor.crew import Crew
from stepline.supervisor.placement import CPU, Station, processes, sharers
from stepline.supervisor.sizing import Sized, plan_links
from stepline.supervisor.tuning import Tuner
from stepline.workers.costs import Costs
from stepline.workers.plans import Blueprint

_TIMED_STEPS = 5


def measure(crew: Crew, stations: list[Station], tuners: list[Tuner]) -> list[Costs | None]:
    """Each station's first replica is timed, if a size or its share of the cores depends on that."""
    # Idle rows need no seat, so the smallest links will do.
    small = [Sized(station, tuner.traits, 1, _TIMED_STEPS) for station, tuner in zip(stations, tuners, strict=True)]
    links = plan_links(small, seats=1)
    divides_cores = list(processes(stations).values()).count(CPU) > 1
    asked = {}
    for i, (station, tuner) in enumerate(zip(stations, tuners, strict=True)):
        matters = "auto" in (tuner.settings.slots, tuner.settings.chunk) or (divides_cores and station.uses_cpu)
        plan = Blueprint(1, _TIMED_STEPS, links[i], links[i + 1], gpu_lanes=(), checks_tokens=i > 0)
        widths = tuner.widths_to_time(_gpu_sharers(stations, station)) if matters else []
        asked[crew.ask(station.peers[0], "measure", plan, widths, crew.turns)] = station.settings.label
    hosted = Counter(peer.mailbox for station in stations for peer in station.peers)
    return [
        Costs(timings, _gpu_sharers(stations, station), hosted[station.peers[0].mailbox]) if timings else None
        for station, timings in zip(stations, crew.gather(asked), strict=True)
    ]


def _gpu_sharers(stations: list[Station], station: Station) -> int:
    device = station.replicas[0].device
    return 0 if device == CPU else sharers(stations, device)
