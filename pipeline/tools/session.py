"""Starts a pipeline for the commands that inspect one. `stepline check`, which does little more, is here too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from stepline.config import Config
from stepline.console import Console
from stepline.errors import PipelineError, SetupError
from stepline.formats import InputFiles, read_queries
from stepline.ipc.control import Command
from stepline.runtime import Chunk, Request, Runtime
from stepline.signals import Signals
from stepline.supervisor.fork_server import Crash
from stepline.supervisor.startup import RunningPipeline
from stepline.tools.drawing import draw

T = TypeVar("T")

_POLL_SECONDS = 0.05
# The workers wait for a poll to get their next queries.
_SUBMISSIONS_AT_ONCE = 256
# More queries than this change no size, so the rest of a large file is not counted.
_MOST_COUNTED = 2**17


class Session:
    """A started runtime. It treats a restart of the workers as an error, since what they recorded is lost."""

    def __init__(self, runtime: Runtime, pipeline: RunningPipeline) -> None:
        self.runtime, self.pipeline = runtime, pipeline

    def run(self, requests: Sequence[Request]) -> Iterator[Request | Chunk]:
        runtime, submitted, finished = self.runtime, 0, 0
        while finished < len(requests):
            if more := requests[submitted : submitted + min(runtime.room, _SUBMISSIONS_AT_ONCE)]:
                runtime.submit(more)
                submitted += len(more)
            for event in runtime.poll(0 if submitted < len(requests) and runtime.room else _POLL_SECONDS):
                if isinstance(event, Chunk):
                    runtime.mark_read(event)
                finished += isinstance(event, Request)
                yield event
            if runtime.pipeline is not self.pipeline:
                raise PipelineError("the workers had to be replaced during the sample; mend the cause, and try again")

    def call_stages(self, command: Command[T]) -> list[list[T]]:
        try:
            return self.pipeline.call_stages(command)
        except Crash as crash:
            raise PipelineError(str(crash)) from None


def copies(requests: Sequence[Request]) -> list[Request]:
    """New requests for the same queries, since a request runs only once."""
    return [Request(each.input, each.id, each.fields, row=each.row) for each in requests]


@contextmanager
def started(config: Config, console: Console, signals: Signals, count: int | None = None) -> Iterator[Session]:
    """Start as `run` would, so that types, slots and chunks come out the same. `count` replaces the input's own."""
    samples = read_queries(config) if config.input else []
    if samples and count is None and not (source := InputFiles(config)).has_pipe:
        count = source.count(_MOST_COUNTED)
    runtime = Runtime(config, console.note)
    runtime.savers.clear()  # Inspecting a pipeline writes no results.
    with signals.calling(runtime.interrupt), runtime:
        runtime.start(samples, count)
        if runtime.pipeline is None:
            raise SetupError("nothing shows the type of an input step; give the first stage takes:")
        yield Session(runtime, runtime.pipeline)


def read_sample(config: Config, count: int, notify: Callable[[str], None] = lambda note: None) -> list[Request]:
    if queries := read_queries(config, count, notify):
        return queries
    raise SetupError(f"the input {InputFiles(config)} has no queries to take a sample from; name another with -i")


def check_config(config: Config, console: Console, signals: Signals) -> None:
    if config.input:
        read_queries(config, notify=console.note)
    with started(config, console, signals) as session:
        report, pipeline = session.runtime.report(), session.pipeline
    console.stages(
        report,
        "takes",
        "gives",
        "device",
        "dtype",
        "slots",
        "chunk",
        "graphs",
        "fused",
        "compiled",
        "by layer",
        "memory",
    )
    console.say("\n".join(["", *draw(pipeline), ""]))
    console.say(f"Queries at once: {pipeline.capacity:,}")
    for stage in pipeline.stages:
        if stage.costs:
            times = ", ".join(f"{timing.step * 1e6:,.0f} us at {timing.rows:,}" for timing in stage.costs.timings)
            console.say(f"A step of {stage.settings.label} takes {times} slots.")
    console.say("Every model passed the start-up checks.", "green")
