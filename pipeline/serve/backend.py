"""The supervisor's part of a server: one thread passes queries between the HTTP processes and the runtime."""

import itertools
import select
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stepline.config.graph import Node
from stepline.errors import PipelineError
from stepline.ipc.control import Traits
from stepline.runtime import Chunk, Report, Request, Runtime
from stepline.runtime.inputs import InputType
from stepline.serve.channel import Answer, Channel, Piece, Query
from stepline.serve.metrics import Counters

READ_AHEAD = 2**22, 2**18
"""A stream pauses while this many bytes of its output wait for the client: without and with live input."""
_REPORT_SECONDS = 0.1


class Facts(NamedTuple):
    """What the HTTP processes know of the pipeline."""

    capacity: int
    encodes: bool
    input_type: InputType | None
    stages: Sequence[tuple[Node, Traits]]


class Remote(Request):
    """The request of a client's query."""

    is_remote = True
    channel: Channel
    number: int


class Backend:
    """`submit`, `feed`, `mark_read` and `cancel` are the messages that it takes."""

    def __init__(self, channels: Sequence[Channel], counters: Counters) -> None:
        self._channels, self._counters = {each.socket.fileno(): each for each in channels}, counters
        self.poller = select.epoll()
        """The runtime must wake when this has something to report."""
        for descriptor in self._channels:
            self.poller.register(descriptor, select.EPOLLIN)
        self._is_full: set[int] = set()
        self._requests: dict[tuple[Channel, int], Remote] = {}
        self._new: list[Remote] = []
        self._awaiting_room: set[Remote] = set()
        self._ids = itertools.count()
        self._facts: Facts | None = None
        self._report: Report | None = None
        self._report_at = 0.0
        self.is_draining = False

    def run(self, runtime: Runtime, on_ready: Callable[[], None]) -> None:
        """Returns once it is draining, and no request is open."""
        self._runtime, self._stages = runtime, runtime.stages
        try:
            self._publish()
            on_ready()
            while not self.is_draining or self._counters.total("requests"):
                runtime.wait(1)
                self._receive()
                self._deliver(runtime.poll(0))
                self._publish()
        except EOFError:
            raise PipelineError("one of the server's HTTP processes has died") from None

    def drain(self) -> None:
        """Admit no more requests. Safe in a signal handler."""
        self.is_draining, self._counters.status = True, "draining"

    def stop(self, reason: str, seconds: float) -> None:
        """Have the HTTP processes fail their requests and end. What they have yet to get has this long to go."""
        self.drain()
        deadline = time.monotonic() + seconds
        for channel in self._channels.values():
            channel.put("stop", reason)
            with suppress(EOFError):
                while channel.has_unsent and select.select([], [channel.socket], [], seconds)[1]:
                    channel.flush()
                    seconds = max(0, deadline - time.monotonic())

    def submit(self, channel: Channel, number: int, query: Query) -> None:
        request = Remote(query.input, query.ids[0] if query.ids else next(self._ids), query.fields)
        request.stream, request.live, request.in_turn = query.stream, query.live, not query.live
        request.channel, request.number, request.read_ahead = channel, number, READ_AHEAD[query.live]
        request.wants_text, request.overrides = query.stream, query.overrides
        self._requests[channel, number] = request
        self._new.append(request)

    def feed(self, channel: Channel, number: int, pieces: list[Any], last: bool, awaits_room: bool) -> None:
        if request := self._find(channel, number):
            self._runtime.feed(request, *pieces, last=last)
            if awaits_room:
                self._awaiting_room.add(request)

    def mark_read(self, channel: Channel, number: int, size: int) -> None:
        if request := self._find(channel, number):
            request.read_bytes += size

    def cancel(self, channel: Channel, number: int) -> None:
        if request := self._find(channel, number):
            self._runtime.cancel(request)
            self._forget(request)

    def _find(self, channel: Channel, number: int) -> Remote | None:
        """None if it has ended meanwhile."""
        self._submit_new()
        return self._requests.get((channel, number))

    def _forget(self, request: Remote) -> None:
        del self._requests[request.channel, request.number]
        self._awaiting_room.discard(request)

    def _submit_new(self) -> None:
        if self._new:
            self._runtime.submit(self._new)
            self._new = []

    def _receive(self) -> None:
        for descriptor, _ in self.poller.poll(0):
            channel = self._channels[descriptor]
            for name, *arguments in channel.receive():
                getattr(self, name)(channel, *arguments)
        self._submit_new()

    def _deliver(self, events: list[Any]) -> None:
        outgoing = defaultdict[Channel, list[tuple[int, Piece | Answer]]](list)
        for event in events:
            request: Any = event.request if type(event) is Chunk else event
            if (request.channel, request.number) not in self._requests:
                continue
            if request is event:
                self._forget(request)
                found: Piece | Answer = Answer(*(getattr(request, name) for name in Answer._fields))
            else:
                found = Piece(event.steps, event.size, event.text, request.input_steps)
            outgoing[request.channel].append((request.number, found))
        for channel, its_events in outgoing.items():
            channel.put("deliver", its_events)
        for request in [each for each in self._awaiting_room if not self._runtime.is_backed_up(each)]:
            self._awaiting_room.remove(request)
            request.channel.put("give_room", request.number)

    def _publish(self) -> None:
        """Tell what has changed, and send. It comes before the next poll, which may take seconds to replace workers."""
        runtime = self._runtime
        status = "recovering" if runtime.is_recovering else "ready"
        is_news = status != self._counters.status and not self.is_draining
        if is_news or time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + _REPORT_SECONDS
            facts = Facts(runtime.scheduler.capacity, runtime.encodes, runtime.input_type, self._stages)
            report = runtime.report(exact=False)
            for channel in self._channels.values() if (facts, report) != (self._facts, self._report) else ():
                channel.put("learn", facts, report)
            self._facts, self._report = facts, report
        for descriptor, channel in self._channels.items():
            if channel.has_unsent:
                channel.flush()
            if channel.has_unsent != (descriptor in self._is_full):
                self._is_full ^= {descriptor}
                self.poller.modify(descriptor, select.EPOLLIN | select.EPOLLOUT * channel.has_unsent)
        if is_news:
            self._counters.status = status
            if self.is_draining:  # The signal came just now.
                self.drain()
