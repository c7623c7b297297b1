"""A started chain, for the commands that look inside one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from stepline.config import Config
from stepline.console import Console
from stepline.errors import PipelineError, SetupError
from stepline.formats import Source, read_queries
from stepline.runtime import Finished, Progress, Query, Runtime
from stepline.signals import Signals
from stepline.supervisor.chain import ReadyChain
from stepline.supervisor.keeper import Crash

_POLL_SECONDS = 0.05
# The workers wait for a poll to get their next queries.
_SUBMISSIONS_AT_ONCE = 256
# More queries than this change no size, so the rest of a large file is not counted.
_AS_GOOD_AS_ENDLESS = 2**17


class Session:
    """A runtime whose workers must last: what they record is lost with them."""

    def __init__(self, runtime: Runtime, chain: ReadyChain) -> None:
        self.runtime, self.chain = runtime, chain

    def run(self, queries: Sequence[Query]) -> Iterator[Finished | Progress]:
        runtime, submitted, finished = self.runtime, 0, 0
        while finished < len(queries):
            for query in queries[submitted : submitted + min(runtime.room, _SUBMISSIONS_AT_ONCE)]:
                runtime.submit(query)
                submitted += 1
            for event in runtime.poll(0 if submitted < len(queries) and runtime.room else _POLL_SECONDS):
                finished += isinstance(event, Finished)
                yield event
            if runtime.chain is not self.chain:
                raise PipelineError("the workers had to be replaced during the sample; mend the cause, and try again")

    def ask(self, method: str, *args: Any) -> list[list[Any]]:
        """Call a method of every worker's `Stage`. The answers come by station, then by replica."""
        crew = self.chain.crew
        try:
            return [
                crew.gather(
                    {crew.ask(peer, method, *args): stage.station.settings.label for peer in stage.station.peers}
                )
                for stage in self.chain.stages
            ]
        except Crash as crash:
            raise PipelineError(str(crash)) from None


@contextmanager
def started(config: Config, console: Console, signals: Signals, count: int | None = None) -> Iterator[Session]:
    """Start as `run` would, so that types, slots and chunks come out the same. `count` replaces the input's own."""
    samples = [query.input for query in read_queries(config)] if config.input else []
    if samples and count is None:
        count = sum(1 for _ in islice(Source(config).entries(), _AS_GOOD_AS_ENDLESS))
    runtime = Runtime(config, console.note)
    with signals.calling(runtime.interrupt), runtime:
        runtime.start(samples, count)
        if runtime.chain is None:
            raise SetupError("nothing shows the type of an input step; give the first stage takes:")
        yield Session(runtime, runtime.chain)


def read_sample(config: Config, count: int) -> list[Query]:
    if queries := read_queries(config, count):
        return queries
    raise SetupError(f"the input {config.input} has no queries to take a sample from; name another with -i")
