"""A `Report`, as the commands print it."""

from collections.abc import Callable

from stepline.console import Console
from stepline.runtime import Report, StageReport

_CELLS: dict[str, Callable[[StageReport], object]] = {
    "takes": lambda stage: stage.takes,
    "gives": lambda stage: stage.gives,
    "device": lambda stage: ", ".join(stage.devices),
    "dtype": lambda stage: stage.dtype or "-",
    "slots": lambda stage: stage.slots,
    "chunk": lambda stage: stage.chunk,
    "graphs": lambda stage: "yes" if stage.graphs else "no",
    "fused": lambda stage: ", ".join(stage.fused) or "no",
    "memory": lambda stage: f"{stage.memory_bytes / 2**20:,.0f} MiB",
    "occupancy": lambda stage: f"{stage.occupancy:.0%}",
}


def show_stages(console: Console, report: Report, *columns: str) -> None:
    rows = [[stage.name, *(_CELLS[column](stage) for column in columns)] for stage in report.stages]
    console.table(["stage", *columns], rows)
    restarts = f", restarts: {report.restarts}" if report.restarts else ""
    console.say(f"Placement: {report.placement}, MPS: {report.mps}, start-up: {report.startup_seconds:.1f} s{restarts}")
