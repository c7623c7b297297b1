"""A call that waits for its batch, and how its thread is woken.

A batch's callers are woken in a relay, each by the one before. Woken all at once they would queue for the GIL, and
every torch call that gives it up would have to wake a thread on another core, which costs more than the call itself.
"""

from collections.abc import Sequence
from queue import SimpleQueue
from threading import get_ident
from time import perf_counter
from typing import Any

_LONGEST_SINGLE_RELAY = 6
"""More callers are woken in two relays, so that the last does not wait long."""


class Call:
    __slots__ = (
        "bell", "error", "follower", "gone", "inputs", "kind", "result", "rows", "stream", "thread", "time", "waited",
    )  # fmt: skip
    result: Any

    def __init__(self, kind: Any, rows: int, inputs: Any, stream: Any = None, waited: bool = False) -> None:
        """The inputs are made on `stream`, and the result is used there. If its thread `waited`, they are ready."""
        self.kind, self.rows, self.inputs, self.stream, self.waited = kind, rows, inputs, stream, waited
        self.thread, self.time = get_ident(), perf_counter()
        self.error: BaseException | None = None
        self.bell: SimpleQueue[None] = SimpleQueue()
        self.follower: Call | None = None
        self.gone = False

    def leave(self) -> None:
        """Wake the next. If this thread leaves early, after Ctrl-C, the relay will pass it by."""
        self.gone = True
        _ring(self.follower)


def wake(calls: Sequence[Call]) -> None:
    """Each must have its result or its error."""
    relays = 1 if len(calls) <= _LONGEST_SINGLE_RELAY else 2
    for call, follower in zip(calls, calls[relays:], strict=False):
        call.follower = follower
    for call in calls[:relays]:
        _ring(call)


def _ring(call: Call | None) -> None:
    while call and call.gone:
        call = call.follower
    if call:
        call.bell.put(None)
