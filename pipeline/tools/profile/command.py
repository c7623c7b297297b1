"""Measuring a sample, and reporting it as text, a trace and a picture."""

from itertools import cycle, islice
from pathlib import Path

from stepline.config import Config
from stepline.console import Console
from stepline.errors import SetupError
from stepline.ipc.control import Activity
from stepline.signals import Signals
from stepline.tools.profile.advice import diagnose
from stepline.tools.profile.measure import Profile, duration, measure
from stepline.tools.profile.picture import picture
from stepline.tools.profile.trace import trace
from stepline.tools.session import read_sample, started

# Filling and draining the pipeline is then a small part of the run.
_FILLS = 4


def profile_config(config: Config, count: int | None, folder: Path, console: Console, signals: Signals) -> None:
    read_sample(config, 1)  # An empty input is refused before the models load.
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {folder}: {error.strerror}; name another with -o") from None
    with started(config, console, signals, count) as session:
        queries = read_sample(config, count or _FILLS * session.pipeline.capacity)
        if count:  # A short file is repeated.
            queries = list(islice(cycle(queries), count))
        console.note(f"Running {len(queries):,} queries as a pipeline, and then with the stages taking turns.")
        profile = measure(session, queries)
    _show(profile, console)
    (folder / "timeline.svg").write_text(picture(profile), "utf-8")
    (folder / "trace.json").write_text(trace(profile), "utf-8")
    console.say(f"\nTimeline: {folder / 'timeline.svg'}\nTrace, for ui.perfetto.dev: {folder / 'trace.json'}")


def _show(profile: Profile, console: Console) -> None:
    rows = [
        [
            *(stage.report.name, ", ".join(stage.report.devices), stage.report.slots, stage.report.chunk),
            f"{stage.letter} = {duration(stage.alone)}",
            *(f"{stage.share(activity):.0%}" for activity in Activity),
            f"{stage.occupancy:.0%}",
        ]
        for stage in profile.stages
    ]
    shares = [activity.name.lower() for activity in Activity]
    console.table(["stage", "device", "slots", "chunk", "alone", *shares, "occupancy"], rows)
    (series, series_seconds), (ideal, ideal_seconds), seconds = profile.series, profile.ideal, profile.seconds
    width = len(max(ideal, "pipeline", series, key=len)) + 2
    console.say(f"\n{series:{width}}{duration(series_seconds)}\n{ideal:{width}}{duration(ideal_seconds)}")
    console.say(
        f"{'pipeline':{width}}{duration(seconds)}: {series_seconds / seconds:.2f}x the speed of {series}, "
        f"{ideal_seconds / seconds:.0%} of the speed of {ideal}",
        "bold",
    )
    console.say(
        f"{profile.queries:,} queries, {profile.steps / seconds:,.0f} steps/s; "
        f"placement: {profile.placement}, MPS: {profile.mps}"
    )
    if profile.errors:
        console.say(f"{len(profile.errors):,} of them failed, the first with {profile.errors[0]:.300}", "yellow")
    bottleneck, changes = diagnose(profile)
    console.say(f"\nBottleneck: {bottleneck}.", "bold")
    for change in changes:
        console.say(f"- {change}")
