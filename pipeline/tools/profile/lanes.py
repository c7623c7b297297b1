"""From a worker's recording to what its device was doing at every moment."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stepline.ipc.control import Activity, Recording

# What a GPU takes to copy a batch in and out. A launched batch that starts any later was waiting for its input.
_COPY_SECONDS = 50e-6


@dataclass(frozen=True)
class Lane:
    """One replica's run, as spans without gaps. Times are seconds since the first query went in."""

    name: str
    edges: np.ndarray
    activities: np.ndarray
    rows: np.ndarray
    """The queries in each busy span's batch."""

    @classmethod
    def of(cls, name: str, recording: Recording, began: float, ended: float) -> Self:
        # A batch that never comes stands after the last, so that every moment has a next batch.
        launched, starts, ends = (
            np.append(each, np.inf) for each in (recording.launched, recording.starts, recording.ends)
        )
        overdue = np.maximum(launched, np.append(-np.inf, recording.ends)) + _COPY_SECONDS
        changed_at, changed_to = np.array(recording.changes).T
        edges = np.concatenate([[began, ended], changed_at, launched, overdue, starts, ends])
        edges = np.unique(edges.clip(began, ended))
        middles = (edges[:-1] + edges[1:]) / 2
        batch = ends.searchsorted(middles)
        busy = starts[batch] <= middles
        activities = np.select(
            [busy, (overdue[batch] <= middles) & recording.waits_on_device, launched[batch] <= middles],
            [Activity.BUSY, Activity.STARVED, Activity.OVERHEAD],
            changed_to[changed_at.searchsorted(middles) - 1].astype(int),
        )
        first = np.diff(np.where(busy, -1 - batch, activities), prepend=len(Activity)).nonzero()[0]
        rows = np.append(recording.rows, 0)[batch] * busy
        return cls(name, np.append(edges[first], ended) - began, activities[first], rows[first])

    def seconds_until(self, times: np.ndarray, activity: Activity) -> np.ndarray:
        spent = np.append(0, (np.diff(self.edges) * (self.activities == activity)).cumsum())
        return np.interp(times, self.edges, spent)

    def share(self, activity: Activity) -> float:
        return float(self.seconds_until(self.edges[-1], activity) / self.edges[-1])

    def spans(self, since: float = 0.0, until: float = np.inf) -> list[tuple[float, float, Activity, int]]:
        """Start, end, activity and rows, cut to a window."""
        edges = self.edges.clip(since, until)
        return [
            (float(edges[i]), float(edges[i + 1]), Activity(self.activities[i]), int(self.rows[i]))
            for i in np.diff(edges).nonzero()[0]
        ]
