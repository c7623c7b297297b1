"""How a run went: the content of `report.json`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from stepline.runtime.records import Report


@dataclass
class Summary:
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
    """Of the last stage, in this run."""
    seconds: float = 0.0
    """From the first query in to the last result on the disk."""
    steps_per_second: float = 0.0
    write_seconds: float = 0.0
    """For writing the output file at the end."""
    pipeline: Report | None = None
    """None if no query had to run."""
