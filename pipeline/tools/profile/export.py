"""Writes a profile as a trace for ui.perfetto.dev, and as an SVG picture."""

import json
from typing import Any
from xml.etree import ElementTree

import numpy as np

from stepline.ipc.control import Activity
from stepline.tools.profile.measure import Profile, Timeline, duration

COLOURS = ("#2f6fb7", "#dd7a1f", "#2e9470", "#8a5cb8", "#b5485d", "#6b7a2a")
INK, FAINT = "#1f2328", "#656d76"
_WIDTH, _LEFT, _PLOT, _MARGIN = 960, 170, 690, 24
_BAR, _PITCH = 24, 30
_IDLE_COLOURS = {Activity.OVERHEAD: "#aab2bd", Activity.BLOCKED: "#f4c7c3", Activity.STARVED: "#edeff2"}
_BINS, _CLOSE_UP_BATCHES, _NAME_LENGTH = 138, 14, 18


def trace(profile: Profile) -> str:
    """The run in the Trace Event format, with a track for each replica."""
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "stepline"}}]
    timelines = [pair for stage in profile.stages for pair in zip(stage.timelines, stage.report.devices, strict=True)]
    for number, (timeline, device) in enumerate(timelines, 2):
        track = {"pid": 1, "tid": number}
        events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": f"{timeline.name} on {device}"}})
        for start, end, activity, rows in timeline.spans():
            # Whole microseconds, since Perfetto drops a span that rounding has made overlap its neighbour.
            since, until = round(start * 1e6), round(end * 1e6)
            is_busy = activity == Activity.BUSY
            name, details = (
                (timeline.name, {"queries": rows} if rows else {}) if is_busy else (activity.name.lower(), {})
            )
            if is_busy or until > since:
                span = {"ts": since, "dur": until - since, "name": name, "cat": activity.name.lower(), "args": details}
                events.append({"ph": "X", **track, **span})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def picture(profile: Profile) -> str:
    """The stages in series, each replica over the whole pipelined run on the same scale, and a close-up."""
    return _Picture(profile).draw()


class Canvas:
    """Boxes and text in an SVG. It has a white background, so it reads the same on a dark page."""

    def __init__(self) -> None:
        font = {"font-family": "Helvetica, Arial, sans-serif", "font-size": "13"}
        self._svg = ElementTree.Element("svg", font, xmlns="http://www.w3.org/2000/svg")
        self.add("rect", width="100%", height="100%", fill="white")

    def finish(self, width: float, height: float) -> str:
        self._svg.attrib.update(width=f"{width:g}", height=f"{height:g}", viewBox=f"0 0 {width:g} {height:g}")
        return ElementTree.tostring(self._svg, "unicode")

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> None:
        self.add("rect", x=x, y=y, width=width, height=height, fill=fill)

    def text(self, x: float, y: float, text: str, anchor: str = "start", fill: str = INK, **style: str) -> None:
        # XML has no way to write most control characters.
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        self.add("text", x=x, y=y, text_anchor=anchor, fill=fill, **style).text = printable

    def add(self, tag: str, **attributes: object) -> ElementTree.Element:
        written = {
            name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._svg, tag, written)


class _Picture(Canvas):
    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self._profile = profile
        self._colours = [COLOURS[i % len(COLOURS)] for i in range(len(profile.stages))]
        self._timelines = [
            (timeline, self._colours[i]) for i, stage in enumerate(profile.stages) for timeline in stage.timelines
        ]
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
        for timeline, colour in self._timelines:
            # Each activity's share of a slice of time, stacked. The tallest is drawn first, behind the others.
            heights = np.ones(_BINS)
            for activity, fill in (*reversed(_IDLE_COLOURS.items()), (Activity.BUSY, colour)):
                outline = "".join(
                    f"V{self._y + _BAR * (1 - h):.1f}H{x:.1f}" for h, x in zip(heights, xs[1:], strict=True)
                )
                self.add("path", d=f"M{_LEFT} {self._y + _BAR}{outline}V{self._y + _BAR}Z", fill=fill)
                heights = heights - np.diff(timeline.seconds_until(times, activity)) / times[1]
            self.text(xs[-1] + 8, self._y + 16.5, f"{timeline.share(Activity.BUSY):.0%} busy", fill=FAINT)
            self._end_row(timeline.name)
        # The shorter time's label runs left of its line and the longer one's right, so they never meet.
        marks = sorted([(profile.ideal[1], profile.ideal[0]), (profile.seconds, "pipeline")])
        for (seconds, name), anchor, shift in zip(marks, ("end", "start"), (-6, 6), strict=True):
            x = _LEFT + self._length(seconds)
            dashes = "none" if name == "pipeline" else "3 3"
            self.add("path", d=f"M{x:.1f} {top - 4}V{self._y + 14}", stroke=INK, stroke_dasharray=dashes)
            self.text(x + shift, self._y + 12, f"{name}: {duration(seconds)}", anchor)
        self._y += 16

    def _close_up(self) -> None:
        since, until = _window([timeline for timeline, _ in self._timelines])
        self._heading("Close-up", f"{duration(until - since)} from the middle of that run; each block is one batch")
        scale = _PLOT / (until - since)
        for timeline, colour in self._timelines:
            for start, end, activity, _ in timeline.spans(since, until):
                width = (end - start) * scale
                if activity == Activity.BUSY:
                    width = max(width - 1, width / 2)  # A hairline parts batches that touch.
                self.box(_LEFT + (start - since) * scale, self._y, width, _BAR, _IDLE_COLOURS.get(activity, colour))
            self._end_row(timeline.name)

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


def _window(timelines: list[Timeline]) -> tuple[float, float]:
    """A few batches of the busiest timeline, from the middle of its work."""
    timeline = max(timelines, key=lambda timeline: timeline.share(Activity.BUSY))
    batches = (timeline.activities == Activity.BUSY).nonzero()[0]
    chosen = batches[max(0, (len(batches) - _CLOSE_UP_BATCHES) // 2) :][:_CLOSE_UP_BATCHES]
    return (
        (float(timeline.edges[chosen[0]]), float(timeline.edges[chosen[-1] + 1]))
        if len(chosen)
        else (0.0, timeline.edges[-1])
    )
