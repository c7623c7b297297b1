"""The run as an SVG: its time beside the stages in series, each stage over the whole run, and a close-up."""

import numpy as np

from stepline.ipc.control import Activity
from stepline.tools.profile.canvas import COLOURS, FAINT, INK, Canvas
from stepline.tools.profile.lanes import Lane
from stepline.tools.profile.measure import Profile, duration

_WIDTH, _LEFT, _PLOT, _MARGIN = 960, 170, 690, 24
_BAR, _PITCH = 24, 30
_IDLE_COLOURS = {Activity.OVERHEAD: "#aab2bd", Activity.BLOCKED: "#f4c7c3", Activity.STARVED: "#edeff2"}
_BINS, _CLOSE_UP_BATCHES, _NAME_LENGTH = 138, 14, 18


def picture(profile: Profile) -> str:
    return _Picture(profile).draw()


class _Picture(Canvas):
    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self._profile = profile
        self._colours = [COLOURS[i % len(COLOURS)] for i in range(len(profile.stages))]
        self._lanes = [(lane, self._colours[i]) for i, stage in enumerate(profile.stages) for lane in stage.lanes]
        self._longest = max(profile.seconds, profile.series[1])
        self._y = 0.0

    def draw(self) -> str:
        self._comparison()
        self._whole_run()
        self._close_up()
        self._legend()
        return self.finish(_WIDTH, self._y)

    def _comparison(self) -> None:
        profile, x = self._profile, float(_LEFT)
        devices = ", ".join(dict.fromkeys(device for stage in profile.stages for device in stage.report.devices))
        self._heading("In series", f"{profile.queries:,} queries on {devices}, each stage timed alone")
        for stage, colour in zip(profile.stages, self._colours, strict=True):
            width = self._length(stage.alone)
            self.box(x, self._y, width, _BAR, colour)
            fitting = [t for t in (f"{stage.letter}: {stage.report.name}", stage.letter) if 8 * len(t) + 8 < width]
            for text in fitting[:1]:
                self.text(x + width / 2, self._y + 16.5, text, "middle", "white")
            x += width
        self.text(x + 8, self._y + 16.5, duration(profile.series[1]))
        self._end_row(profile.series[0])

    def _whole_run(self) -> None:
        profile = self._profile
        self._heading("As a pipeline", f"{profile.series[1] / profile.seconds:.2f}x that speed")
        top, times = self._y, np.linspace(0, profile.seconds, _BINS + 1)
        xs = _LEFT + self._length(profile.seconds) * np.linspace(0, 1, _BINS + 1)
        for lane, colour in self._lanes:
            # Each activity's share of a slice of time, stacked. The tallest is drawn first, behind the others.
            heights = np.ones(_BINS)
            for activity, fill in (*reversed(_IDLE_COLOURS.items()), (Activity.BUSY, colour)):
                outline = "".join(
                    f"V{self._y + _BAR * (1 - h):.1f}H{x:.1f}" for h, x in zip(heights, xs[1:], strict=True)
                )
                self.add("path", d=f"M{_LEFT} {self._y + _BAR}{outline}V{self._y + _BAR}Z", fill=fill)
                heights = heights - np.diff(lane.seconds_until(times, activity)) / times[1]
            self.text(xs[-1] + 8, self._y + 16.5, f"{lane.share(Activity.BUSY):.0%} busy", fill=FAINT)
            self._end_row(lane.name)
        # The shorter time's label runs left of its line and the longer one's right, so they never meet.
        marks = sorted([(profile.ideal[1], profile.ideal[0]), (profile.seconds, "pipeline")])
        for (seconds, name), anchor, shift in zip(marks, ("end", "start"), (-6, 6), strict=True):
            x = _LEFT + self._length(seconds)
            dashes = "none" if name == "pipeline" else "3 3"
            self.add("path", d=f"M{x:.1f} {top - 4}V{self._y + 14}", stroke=INK, stroke_dasharray=dashes)
            self.text(x + shift, self._y + 12, f"{name}: {duration(seconds)}", anchor)
        self._y += 16

    def _close_up(self) -> None:
        since, until = _window([lane for lane, _ in self._lanes])
        self._heading("Close-up", f"{duration(until - since)} from the middle of that run; each block is one batch")
        scale = _PLOT / (until - since)
        for lane, colour in self._lanes:
            for start, end, activity, _ in lane.spans(since, until):
                width = (end - start) * scale
                if activity == Activity.BUSY:
                    width = max(width - 1, width / 2)  # A hairline parts batches that touch.
                self.box(_LEFT + (start - since) * scale, self._y, width, _BAR, _IDLE_COLOURS.get(activity, colour))
            self._end_row(lane.name)

    def _legend(self) -> None:
        self._y += 14
        entries = {
            Activity.STARVED: "starved: waits for input",
            Activity.BLOCKED: "blocked: waits for room",
            Activity.OVERHEAD: "overhead: between batches",
        }
        for i, (activity, text) in enumerate(entries.items()):
            self.box(_LEFT + 200 * i, self._y, 14, 14, _IDLE_COLOURS[activity])
            self.text(_LEFT + 200 * i + 20, self._y + 12, text, fill=FAINT)
        self._y += 14 + _MARGIN

    def _length(self, seconds: float) -> float:
        return (_PLOT - 20) * seconds / self._longest

    def _heading(self, title: str, detail: str) -> None:
        self.text(_MARGIN, self._y + 32, title, font_weight="bold")
        self.text(_LEFT, self._y + 32, detail, fill=FAINT)
        self._y += 44

    def _end_row(self, name: str) -> None:
        short = name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH - 4]}…{name[-3:]}"
        self.text(_LEFT - 10, self._y + 16.5, short, "end")
        self._y += _PITCH


def _window(lanes: list[Lane]) -> tuple[float, float]:
    """A few batches of the busiest lane, from the middle of its work."""
    lane = max(lanes, key=lambda lane: lane.share(Activity.BUSY))
    batches = (lane.activities == Activity.BUSY).nonzero()[0]
    chosen = batches[max(0, (len(batches) - _CLOSE_UP_BATCHES) // 2) :][:_CLOSE_UP_BATCHES]
    return (float(lane.edges[chosen[0]]), float(lane.edges[chosen[-1] + 1])) if len(chosen) else (0.0, lane.edges[-1])
