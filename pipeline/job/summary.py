"""How a run went: the content of `report.json`, and of the last lines on the screen."""

from dataclasses import dataclass, field
from typing import Any, Literal

from stepline.console import Console
from stepline.runtime import Report
from stepline.stage_table import show_stages


@dataclass
class Summary:
    """The outcome of one run of a job."""

    output: str
    status: Literal["finished", "stopped", "failed"] = "failed"
    queries: int = 0
    succeeded: int = 0
    failed: int = 0
    resumed: int = 0
    """Queries whose results came from earlier runs."""
    reason: str | None = None
    """Why the run failed."""
    first_errors: list[dict[str, Any]] = field(default_factory=list)
    steps: int = 0
    """The steps that the last stage took in this run."""
    seconds: float = 0.0
    """The time from submitting the first query to saving the last result."""
    steps_per_second: float = 0.0
    write_seconds: float = 0.0
    """The time spent writing the output file after the last query."""
    pipeline: Report | None = None
    """None if no query had to run."""

    def show(self, console: Console) -> None:
        if report := self.pipeline:
            show_stages(console, report, "device", "dtype", "slots", "chunk", "graphs", "fused", "occupancy")
            console.say(f"{self.steps:,} steps in {self.seconds:.1f} s: {self.steps_per_second:,.0f} steps/s")
        failed = f", {self.failed:,} failed" if self.failed else ""
        counts = f"{self.succeeded:,} of {self.queries:,} queries succeeded{failed}"
        console.say(f"{counts}. Results: {self.output}", "yellow" if failed else "green")
        for failure in self.first_errors:
            console.say(f"  id {failure['id']!r:.80}: {failure['error']:.500}")
        if failed:
            console.say("Each failure is a record with an error. --retry-failed runs those queries again.")
