"""Profiles a sample, and prints the timings, the bottleneck and what to change."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from stepline.config import Config
from stepline.console import Console
from stepline.errors import SetupError
from stepline.ipc.control import Activity
from stepline.signals import Signals
from stepline.tools.profile.export import picture, trace
from stepline.tools.profile.measure import Profile, StageProfile, duration, measure
from stepline.tools.session import read_sample, started

# The sample fills the pipeline this many times, so that filling and draining it is a small part of the run.
_FILLS = 4
# The shares of the time, and the ratios of times, from which the advice applies.
_SATURATED, _WELL_FILLED, _NOTABLE = 0.6, 0.75, 0.15
_SLOWED, _UNBALANCED = 1.25, 1.5
_MORE_REPLICAS = "Raise that stage's replicas: each has a process that {}."


def profile_config(config: Config, count: int | None, folder: Path, console: Console, signals: Signals) -> None:
    read_sample(config, 1)  # An empty input is refused before the models load.
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {folder}: {error.strerror}; name another with -o") from None
    with started(config, console, signals, count) as session:
        queries = read_sample(config, count or _FILLS * session.pipeline.capacity, console.note)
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
            *(stage.report.compiled, f"{stage.report.layer_by_layer:.0%}"),
            f"{stage.letter} = {duration(stage.alone)}",
            *(f"{stage.share(activity):.0%}" for activity in Activity),
            f"{stage.occupancy:.0%}",
        ]
        for stage in profile.stages
    ]
    shares = [activity.name.lower() for activity in Activity]
    console.table(["stage", "device", "slots", "chunk", "compiled", "by layer", "alone", *shares, "occupancy"], rows)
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
    bottleneck, changes = _diagnose(profile)
    console.say(f"\nBottleneck: {bottleneck}.", "bold")
    for change in changes:
        console.say(f"- {change}")


def _diagnose(profile: Profile) -> tuple[str, list[str]]:
    """The bottleneck, and changes in the order of their likely gain."""
    changes = list(_advice_for_the_pipeline(profile))
    engaged = max(profile.stages, key=lambda stage: stage.share(Activity.BUSY) + stage.share(Activity.OVERHEAD))
    name, busy, overhead = engaged.report.name, engaged.share(Activity.BUSY), engaged.share(Activity.OVERHEAD)
    function, seconds = max(profile.functions.items(), key=lambda each: each[1], default=("", 0.0))
    if (share := seconds / profile.seconds) > max(busy + overhead, _SATURATED / 2):
        return f"the function {function}, busy {share:.0%} of the time", [_MORE_REPLICAS.format("calls it")]
    if busy + overhead < _SATURATED:
        cause, change = _outside_the_stages(profile)
        return cause, [*changes, change]
    if overhead > busy and not _share_a_thread(profile):
        change = f"Raise chunk or slots on {name}, so that each batch holds more work."
        return f"the host's work between the batches of {name}, {overhead:.0%} of the time", [*changes, change]
    busiest = max(profile.stages, key=lambda stage: stage.share(Activity.BUSY))
    changes += _advice_for_a_stage(profile, busiest)
    cause = f"{busiest.report.name}, busy {busiest.share(Activity.BUSY):.0%} of the time"
    return cause, changes or ["No setting stands out. More speed takes a faster model, or replicas on more devices."]


def _share_a_thread(profile: Profile) -> bool:
    return profile.placement == "streams" and sum("cpu" in stage.report.devices for stage in profile.stages) > 1


def _advice_for_the_pipeline(profile: Profile) -> Iterator[str]:
    if profile.queries < profile.capacity:
        yield (
            f"Profile with --queries {2 * profile.capacity}: the pipeline holds {profile.capacity:,} at once, so "
            f"{profile.queries:,} show its latency more than its throughput."
        )
    if _share_a_thread(profile):
        yield "Set placement: processes. In one process, stages on the CPU take turns."
    elif profile.mps in ("off", "unavailable"):
        yield f"Set placement: streams. MPS is {profile.mps}, so the processes that share a GPU take turns on it."


def _outside_the_stages(profile: Profile) -> tuple[str, str]:
    first, last = profile.stages[0], profile.stages[-1]
    finished = max(
        (end for timeline in last.timelines for _, end, doing, _ in timeline.spans() if doing == Activity.BUSY),
        default=0,
    )
    if profile.decodes and finished < (1 - _NOTABLE) * profile.seconds:
        return f"the decode method of {last.report.name}", _MORE_REPLICAS.format("decodes")
    if last.share(Activity.BLOCKED) > _NOTABLE:
        return "collecting the outputs", f"Make {last.report.name} give less: keep: last, or a narrower type."
    if profile.queries < profile.capacity:
        return "each stage waits for the one before it", "Lower chunk, so that steps are handed on sooner."
    if profile.encodes:
        return f"the encode method of {first.report.name}", _MORE_REPLICAS.format("encodes")
    change = "Use .parquet, .npz or .safetensors for wide inputs, or split the job with --shard."
    return "feeding the queries in", change


def _advice_for_a_stage(profile: Profile, stage: StageProfile) -> Iterator[str]:
    report, others = stage.report, [other for other in profile.stages if other is not stage]
    on_gpu, steps = "cpu" not in report.devices, not stage.settings.runs_whole
    if is_one_by_one := stage.settings.per == "query":
        yield f"Give {report.name} a step method, per: batch or more replicas: per: query runs one query at a time."
    elif on_gpu and not report.graphs and stage.settings.pad != "off":
        yield f"Make {report.name} fit a CUDA graph; the note at start-up says what prevents it."
    if report.compiled == "not yet":
        yield f"Set compile: on for {report.name}, to time it as a long job would run it: it has not been compiled yet."
    if steps and stage.occupancy < _WELL_FILLED and profile.queries >= profile.capacity:
        yield f"The batches of {report.name} are {stage.occupancy:.0%} full: lower its chunk or its slots."
    elif steps and on_gpu and stage.occupancy >= _WELL_FILLED and stage.settings.slots != "auto":
        yield f"Raise slots from {report.slots}, or leave it at auto: a wider batch costs less a query."
    if on_gpu and report.dtype == "float32":
        yield f"Set dtype: bfloat16 on {report.name}, or tf32: true, if its results can bear the rounding."
    if profile.queries < profile.capacity:
        return
    slowdown = stage.share(Activity.BUSY) * profile.seconds / max(stage.alone, 1e-9)
    if slowdown > _SLOWED and any(set(other.report.devices) & set(report.devices) for other in others):
        remedy = "Give it a GPU of its own" if on_gpu else "Give the job more cores"
        yield f"{remedy}: beside the other stages, the batches of {report.name} take {slowdown:.1f}x as long as alone."
    if not is_one_by_one and others and stage.alone > _UNBALANCED * max(other.alone for other in others):
        spare = "GPUs" if on_gpu else "cores"
        yield f"Raise replicas on {report.name}, if there are {spare} to spare: the other stages wait for it."
