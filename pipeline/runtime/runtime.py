"""What clients call: it moves their queries through a chain, and replaces the chain when it breaks."""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from stepline.config import Config
from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.runtime.admission import Admission
from stepline.runtime.backlog import Ticket
from stepline.runtime.bundling import BundleLimits, bundle_limits
from stepline.runtime.copiers import Copiers
from stepline.runtime.file_guard import FileGuard
from stepline.runtime.launcher import Launcher
from stepline.runtime.model_files import ModelFiles
from stepline.runtime.records import Finished, Progress, Query, Report
from stepline.runtime.tally import Tally
from stepline.runtime.traffic import Traffic
from stepline.supervisor.chain import ReadyChain
from stepline.supervisor.keeper import Crash
from stepline.supervisor.supervisor import Supervisor

_FRUITLESS_RESTARTS = 20
_SAMPLES = 64


class Runtime:
    """Runs queries through a config's chain. One thread at a time may call it; `poll` does the work."""

    def __init__(
        self, config: Config, notify: Callable[[str], None], max_streams: int = 0, job_files: ModelFiles | None = None
    ) -> None:
        """`notify` gets one-line notes for the user. `max_streams` seats are set aside for live queries.

        A job passes `job_files`, the files that its saved results came from. The runtime adds what the models read.
        """
        self._config, self._notify, self._max_streams = config, notify, max_streams
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Other threads may call `wake` at any time, so it stays open for as long as they can.
        weakref.finalize(self, os.close, self._wake).atexit = False
        self._interrupted = self._closed = False
        said: set[str] = set()

        def notify_once(note: str) -> None:
            if note not in said:
                said.add(note)
                notify(note)

        self._supervisor = Supervisor(config, notify_once, self._wake, self._check_interrupt)
        self._launcher = Launcher(config, self._supervisor, notify_once, max_streams)
        self._files = FileGuard(config, job_files, self._check_interrupt)
        self._admission = Admission()
        self._copiers = Copiers(partial(os.eventfd_write, self._wake, 1))
        self._events: list[Finished | Progress] = []
        self._tally = Tally(config.placement)
        self.bundle_limits = BundleLimits()
        """Any thread may read it. No bundle fits while the workers are not running."""
        self._fruitless_restarts = 0
        self._has_better_sample = self._waited_for_samples = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, samples: Sequence[Any] | None = (), count: int | None = None) -> None:
        """Load and check the models, or raise `SetupError`.

        `samples` are some queries' inputs, which show their type and length. With None, a chain whose input type is
        not declared finishes starting when its first queries arrive. `count` is the most queries that will come.
        """
        began, self._launcher.count = time.monotonic(), count
        self._files.start()
        self._bring_up(samples)
        self._tally.startup_seconds = time.monotonic() - began

    @property
    def chain(self) -> ReadyChain | None:
        """The workers that are running now."""
        return traffic.chain if (traffic := self._admission.traffic) else None

    @property
    def encodes(self) -> bool:
        return self._launcher.encodes

    @property
    def is_running(self) -> bool:
        """False while the workers are being replaced, and while they wait for a query to show the input's type."""
        return self._admission.traffic is not None

    @property
    def is_recovering(self) -> bool:
        return self._launcher.has_run and not self.is_running

    @property
    def seats(self) -> int:
        """How many queries run at once."""
        return self._admission.seats

    @property
    def capacity(self) -> int:
        """The most queries that should be unfinished at once: those that run, and a backlog to choose from."""
        return self._admission.capacity

    @property
    def room(self) -> int:
        """How many more queries are wanted now."""
        return self._admission.room

    @property
    def steps(self) -> int:
        return self._tally.last_stage_steps()

    def submit(self, query: Query) -> None:
        """Never blocks. A bad input comes back from `poll`, as that query's error."""
        if query.stream or not self._admission.backlog:  # Otherwise it waits for a seat, which only a message can free.
            self.wake()
        if query.live and self._admission.live >= self._max_streams:
            error = f"{self._max_streams} live streams are open already; close one, or raise max_streams"
            self._events.append(Finished(query, error=error))
        elif query.lengths and query.size > self.bundle_limits.sequences:
            self._events.append(Finished(query, error="the bundle was made for workers that have been replaced"))
            self.wake()
        else:
            self._has_better_sample |= self._launcher.could_learn_from(self._admission.enter(query))

    def feed(self, query: Query, *pieces: Any, last: bool = False) -> None:
        """Add to a live query's input, and send it on at once."""
        if ticket := self._admission.tickets.get(query):
            ticket.pieces += pieces
            ticket.input_is_open = not last
            if traffic := self._admission.carrying(ticket):
                traffic.feed(ticket)
                traffic.send()
            if self._events or not self.is_running:
                self.wake()

    def is_backed_up(self, query: Query) -> bool:
        """Whether a live query has enough input waiting."""
        if (ticket := self._admission.tickets.get(query)) is None:
            return False
        traffic = self._admission.carrying(ticket)
        return traffic.is_backed_up(ticket) if traffic else bool(ticket.pieces)

    def cancel(self, query: Query) -> None:
        if ticket := self._admission.tickets.get(query):
            self._admission.forget(ticket)
            if traffic := self._admission.carrying(ticket):
                traffic.abort(ticket)

    def poll(self, timeout: float) -> list[Any]:
        """Do what can be done, waiting up to `timeout` seconds for it, and return `Finished` and `Progress` events.

        After a crash the next call replaces the workers, which takes seconds. Raises `PipelineError` if it cannot.
        """
        try:
            if self._has_better_sample:
                self._has_better_sample = False
                for ticket in self._admission.take_back():
                    self._admission.backlog.add(ticket, replay=True)
                self._launcher.forget_guess()
            if not self.is_running:
                self._restart()
            if traffic := self._admission.traffic:
                if timeout > 0:
                    self._dispatch(traffic)
                    self.wait(timeout)
                messages = traffic.chain.crew.receive(0)
                self._files.check(traffic.chain.crew)
                for message in messages:
                    traffic.receive(message)
                traffic.end_outputs()
                self._dispatch(traffic)
            else:
                self._launcher.idle(timeout)
        except Crash as crash:
            self._recover(crash)
        events, self._events = self._events, []
        return events

    def wait(self, timeout: float) -> None:
        """Wait until `poll` may have work, or for `wake`. Meanwhile other threads may submit, feed and cancel."""
        crew = self._launcher.crew
        if crew and not self._events:
            crew.wait(timeout)
        with suppress(BlockingIOError):
            os.eventfd_read(self._wake)

    def wake(self) -> None:
        """Safe in any thread, and in a signal handler."""
        os.eventfd_write(self._wake, 1)

    def interrupt(self) -> None:
        """Make the current or next `start` or `poll` raise `Interrupted`. Safe wherever `wake` is."""
        self._interrupted = True
        self.wake()

    def report(self, exact: bool = True) -> Report:
        """Unless `exact`, the counts are those of the last heartbeats, and any thread may ask."""
        if exact and self.is_running and not self._closed:
            with suppress(Crash, Interrupted):
                self._tally.refresh()
        return self._tally.report(self._supervisor.mps)

    def close(self) -> None:
        self._closed = True
        self._files.close()
        self._copiers.close()
        self._supervisor.close()

    def _check_interrupt(self) -> None:
        if self._interrupted:
            raise Interrupted

    def _bring_up(self, samples: Sequence[Any] | None) -> None:
        chain = self._launcher.launch(samples)
        if (crew := self._launcher.crew) and not self._files.check_load(crew, chain.encoders if chain else []):
            self._launcher.forget_guess()
            self._bring_up(samples)
        elif chain:
            self._admission.follow(Traffic(chain, self._config.seed, self._copiers, self._record))
            self.bundle_limits = BundleLimits() if self._launcher.is_guessing else bundle_limits(chain)
            self._tally.follow(chain, self._supervisor.site.gpus if self._supervisor.site else [])

    def _restart(self) -> None:
        """Bring up a chain that crashed, or one that was waiting for its first queries."""
        if self._launcher.has_run:
            try:
                self._bring_up(None)
            except SetupError as error:
                raise PipelineError(f"the workers could not be replaced: {error}") from None
            return
        waiting = self._admission.backlog.telling(_SAMPLES)
        if 0 < len(waiting) < _SAMPLES and not self._waited_for_samples:
            self._waited_for_samples = True  # More may be right behind them, and the next poll is a moment away.
            return
        try:
            self._bring_up([self._launcher.sample_of(ticket) for ticket in waiting] or None)
        except SetupError as error:
            if not waiting:
                raise PipelineError(str(error)) from None
            # The fault may lie with the query, so the next one gets its own try.
            self._record(waiting[0], Finished(waiting[0].query, error=str(error), refused=True))

    def _dispatch(self, traffic: Traffic) -> None:
        if self._admission.admit(traffic):
            self.wake()
        traffic.send()

    def _record(self, ticket: Ticket, event: Finished | Progress) -> None:
        self._events.append(event)
        if isinstance(event, Finished):
            self._admission.forget(ticket)
            if event.error is None:
                self._fruitless_restarts = 0

    def _recover(self, crash: Crash) -> None:
        """Put the running queries back, to start again from their first step."""
        running, self.bundle_limits = self._admission.take_back(), BundleLimits()
        self._launcher.abandon(crash)
        self._tally.restarts += 1
        self._fruitless_restarts += bool(running)
        if self._fruitless_restarts > _FRUITLESS_RESTARTS:
            raise PipelineError(
                f"the workers failed {_FRUITLESS_RESTARTS} times with no query finishing. Last: {crash}"
            )
        reason = str(crash).partition("\n")[0]
        self._notify(f"{reason}; replacing the workers")
        count = sum(ticket.size for ticket in running)
        for ticket in running:
            if ticket.query.live or ticket.delivered:
                self._record(ticket, Finished(ticket.query, error=f"{reason}, and a stream cannot be replayed"))
            elif not crash.out_of_memory and ticket.witness_crash(count):
                self._record(ticket, Finished(ticket.query, error=f"{reason}, twice, while this query ran alone"))
            else:
                self._admission.backlog.add(ticket, replay=True)
        # Blame needs queries that can run alone, and the next chain may have fewer seats than a bundle.
        for ticket in [ticket for ticket in self._admission.tickets.values() if ticket.query.lengths]:
            self._record(ticket, Finished(ticket.query, error=reason))
