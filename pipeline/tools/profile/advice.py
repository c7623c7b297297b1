"""Naming what limits a pipeline, and what to change."""

from collections.abc import Iterator

from stepline.ipc.control import Activity
from stepline.tools.profile.measure import Profile, StageProfile

_SATURATED, _WELL_FILLED, _NOTABLE = 0.6, 0.75, 0.15
_SLOWED, _UNBALANCED = 1.25, 1.5


def diagnose(profile: Profile) -> tuple[str, list[str]]:
    """The bottleneck, and changes in the order of their likely gain."""
    changes = list(_for_the_chain(profile))
    engaged = max(profile.stages, key=lambda stage: stage.share(Activity.BUSY) + stage.share(Activity.OVERHEAD))
    name, busy, overhead = engaged.report.name, engaged.share(Activity.BUSY), engaged.share(Activity.OVERHEAD)
    if busy + overhead < _SATURATED:
        cause, change = _outside_the_stages(profile)
        return cause, [*changes, change]
    if overhead > busy and not _share_a_thread(profile):
        change = f"Raise chunk or slots on {name}, so that each batch holds more work."
        return f"the host's work between the batches of {name}, {overhead:.0%} of the time", [*changes, change]
    busiest = max(profile.stages, key=lambda stage: stage.share(Activity.BUSY))
    changes += _for_a_stage(profile, busiest)
    cause = f"{busiest.report.name}, busy {busiest.share(Activity.BUSY):.0%} of the time"
    return cause, changes or ["No setting stands out. More speed takes a faster model, or replicas on more devices."]


def _share_a_thread(profile: Profile) -> bool:
    return profile.placement == "streams" and sum("cpu" in stage.report.devices for stage in profile.stages) > 1


def _for_the_chain(profile: Profile) -> Iterator[str]:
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
        (end for lane in last.lanes for _, end, doing, _ in lane.spans() if doing == Activity.BUSY), default=0
    )
    if profile.decodes and finished < (1 - _NOTABLE) * profile.seconds:
        return (
            f"the decode method of {last.report.name}",
            "Raise that stage's replicas: each has a process that decodes.",
        )
    if last.share(Activity.BLOCKED) > _NOTABLE:
        return "collecting the outputs", f"Make {last.report.name} give less: keep: last, or a narrower type."
    if profile.queries < profile.capacity:
        return "each stage waits for the one before it", "Lower chunk, so that steps are handed on sooner."
    if profile.encodes:
        return (
            f"the encode method of {first.report.name}",
            "Raise that stage's replicas: each has a process that encodes.",
        )
    return (
        "feeding the queries in",
        "Use .parquet, .npz or .safetensors for wide inputs, or split the job with --shard.",
    )


def _for_a_stage(profile: Profile, stage: StageProfile) -> Iterator[str]:
    report, others = stage.report, [other for other in profile.stages if other is not stage]
    on_gpu, steps = "cpu" not in report.devices, not stage.settings.runs_whole
    if is_one_by_one := stage.settings.per == "query":
        yield f"Give {report.name} a step method, per: batch or more replicas: per: query runs one query at a time."
    elif on_gpu and not report.graphs and stage.settings.pad != "off":
        yield f"Make {report.name} fit a CUDA graph; the note at start-up says what prevents it."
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
