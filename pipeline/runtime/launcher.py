"""Getting a chain ready: finding its input type, and trying again where that can help."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.ipc.layout import Layout
from stepline.runtime import inputs
from stepline.runtime.backlog import Ticket
from stepline.supervisor.chain import BrokenPeerCopy, LoadedChain, ReadyChain
from stepline.supervisor.crew import Crew
from stepline.supervisor.keeper import Crash, MemoryKill, WorkerFault
from stepline.supervisor.supervisor import Supervisor
from stepline.supervisor.tuning import Demand

_ATTEMPTS = 5
_MEMORY_ADVICE = "lower slots, chunk or dtype, or use another device"
_ENCODED_SAMPLES, _TELLING_SAMPLES = 8, 16


class Launcher:
    """Brings a chain up for the runtime, at the start and after each crash."""

    def __init__(self, config: Config, supervisor: Supervisor, notify: Callable[[str], None], extra_seats: int) -> None:
        self._first, self._supervisor = config.stages[0], supervisor
        self._notify, self._extra_seats = notify, extra_seats
        self._chain: LoadedChain | None = None
        self._takes: Layout | None = None
        self._lengths: tuple[int, ...] = ()
        self.count: int | None = None
        """How many queries there will be in all, where that is known."""
        self._samples_tried = 0
        self.encodes = False
        self.is_guessing = False
        """No query has shown the input's type yet, so the chain was built for a guess."""

    @property
    def has_run(self) -> bool:
        return self._takes is not None

    @property
    def crew(self) -> Crew | None:
        return self._chain.crew if self._chain else None

    def launch(self, samples: Sequence[Any] | None) -> ReadyChain | None:
        """None if there are no `samples` yet, and nothing else tells the input's type."""
        self._samples_tried = crashes = 0
        while True:
            try:
                return self._attempt(samples)
            except Crash as crash:
                # Fewer slots may cure a kill while the stages are built, but hardly one while their weights load.
                is_curable = self._chain is not None or not isinstance(crash, MemoryKill)
                try:
                    crashes += not (self.abandon(crash) and is_curable)
                except PipelineError as error:
                    raise SetupError(str(error)) from None
                if crashes >= _ATTEMPTS:
                    advice = f"; {_MEMORY_ADVICE}" if isinstance(crash, MemoryKill) else ""
                    raise SetupError(f"{crash}, in each of {_ATTEMPTS} attempts to start{advice}") from None

    def abandon(self, crash: Crash) -> bool:
        """Stop the workers. Returns whether the next ones are set up differently, to avoid the crash."""
        chain, self._chain, site = self._chain, None, self._supervisor.site
        self._supervisor.stop_workers()
        if site is None:
            return False
        if crash.out_of_memory or isinstance(crash, MemoryKill):
            if lowered := site.lower_slots(chain.slots if chain else site.slots_limits):
                self._notify(f"out of memory, so slots: auto is lowered to at most {max(site.slots_limits)}")
            elif crash.out_of_memory:
                raise PipelineError(f"out of memory; {_MEMORY_ADVICE}. {crash}")
            return lowered
        # A peer copy that fails in a running chain cannot be told from another fault of the GPU.
        failed_running = isinstance(crash, WorkerFault) and chain is not None and not chain.crew.is_starting
        if isinstance(crash, BrokenPeerCopy) or (failed_running and site.peer_copies()):
            site.peer_access = frozenset()
            self._notify(f"copies between the GPUs now go through pinned memory, after: {str(crash).splitlines()[0]}")
            return True
        return False

    def could_learn_from(self, ticket: Ticket) -> bool:
        """Whether a chain built for a guess should be built again, with this query as a sample."""
        if not self.is_guessing:
            return False
        if ticket.query.live or self.encodes:
            return ticket.query.live or ticket.length > 0
        return bool(inputs.infer([ticket.query.input], None)[0])

    def forget_guess(self) -> None:
        self._chain = self._takes = None
        self.is_guessing = False
        self._supervisor.stop_workers()

    def idle(self, timeout: float) -> None:
        """Watch the workers of a chain that waits for its first queries."""
        if self._chain:
            self._chain.crew.receive(timeout)

    def sample_of(self, ticket: Ticket) -> Any:
        if not ticket.query.live:
            return ticket.query.input
        if not ticket.pieces or self.encodes:
            return next(iter(ticket.pieces), [])
        try:
            return inputs.as_sequence(ticket.pieces[0], None)
        except inputs.InputError:
            return []

    def _attempt(self, samples: Sequence[Any] | None) -> ReadyChain | None:
        chain = self._chain = self._chain or self._supervisor.load(self.count)
        self.encodes = bool(chain.encoders)
        candidates = [self._takes] if self._takes else self._candidates(chain, samples)
        if not candidates:
            return None
        try:
            traits = chain.probe(candidates)
        except SetupError as error:
            hint = "No query shows the type of an input step; give it as takes: int64, takes: float32[80] or the like"
            raise SetupError(f"{error}\n{hint}" if self.is_guessing else str(error)) from None
        try:
            ready = chain.build(traits, Demand(self._lengths, self.count), self._extra_seats)
        except SetupError:
            self._chain = None  # Half-built workers cannot be used again.
            raise
        self._takes = traits[0].takes
        for stage, built in zip(ready.stages, ready.built, strict=True):
            for note in built[0].notes:
                self._notify(f"{stage.station.settings.label} {note}")
        return ready

    def _candidates(self, chain: LoadedChain, samples: Sequence[Any] | None) -> list[Layout]:
        loaded = chain.loaded[0][0]
        values, failure = self._encode(chain, samples or ()) if chain.encoders else (samples or (), None)
        inferred, lengths = inputs.infer(values, loaded.dtype)
        # A few queries say little about the lengths of those to come.
        self._lengths = tuple(lengths) if len(samples or ()) >= min(_TELLING_SAMPLES, self.count or math.inf) else ()
        if self._first.takes:
            return [Layout.parse(self._first.takes)]
        guess = [loaded.takes_guess] if loaded.takes_guess else []
        if loaded.takes_is_certain and guess:
            fields = guess[0].fields
            return [Layout(tuple(f._replace(dtype="float64") for f in fields))] if loaded.dtype == "float64" else guess
        if samples is None:
            return []
        if failure and not inferred and not guess:
            raise SetupError(f"{self._first.label}: encode fails on the first queries: {failure}")
        self.is_guessing = not inferred
        return inferred or [*guess, Layout.parse("int64"), Layout.parse("float32")]

    def _encode(self, chain: LoadedChain, samples: Sequence[Any]) -> tuple[list[Any], str | None]:
        values, failure = [], None
        # A sample that killed the encoder is not tried again.
        for sample in samples[self._samples_tried :]:
            self._samples_tried += 1
            (reply,) = chain.crew.replies([chain.crew.ask(chain.encoders[0], "encode", sample)])
            failure = failure or reply.error
            values += [] if reply.error else [reply.value]
            if len(values) >= _ENCODED_SAMPLES and inputs.infer(values, None)[0]:
                break
        self._samples_tried = 0
        return values, failure
