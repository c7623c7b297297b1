"""`stepline check`: start the pipeline, and show what it has become."""

from stepline.config import Config
from stepline.console import Console
from stepline.signals import Signals
from stepline.tools.session import started

_COLUMNS = ("takes", "gives", "device", "dtype", "slots", "chunk", "graphs", "fused", "memory")


def check_config(config: Config, console: Console, signals: Signals) -> None:
    with started(config, console, signals) as session:
        report, pipeline = session.runtime.report(), session.pipeline
    console.stages(report, *_COLUMNS)
    console.say(f"Queries at once: {pipeline.capacity:,}")
    for stage in pipeline.stages:
        if stage.costs:
            times = ", ".join(f"{timing.step * 1e6:,.0f} us at {timing.rows:,}" for timing in stage.costs.timings)
            console.say(f"A step of {stage.settings.label} takes {times} slots.")
    for segment in pipeline.segments:
        if segment.encoders:
            console.say(f"Each input goes through the encode method of {segment.stages[0].settings.label}.")
        if segment.decoders:
            console.say(f"Each output goes through the decode method of {segment.stages[-1].settings.label}.")
    console.say("Every model passed the start-up checks.", "green")
