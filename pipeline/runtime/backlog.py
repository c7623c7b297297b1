"""The queries that wait for a seat, and the order in which they get one."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stepline.runtime.records import Query

# Each further crash keeps the queries that were running at the time in groups this many times smaller.
_NARROWING = 8
_DEATHS_TO_CONVICT = 2


@dataclass(eq=False, slots=True)
class Ticket:
    """A query, from its submission to its last word."""

    query: Query
    length: int
    pieces: deque[Any] = field(default_factory=deque)
    """Live input that has not been sent yet."""
    input_is_open: bool = False
    delivered: bool = False
    crashes: int = 0
    crashes_alone: int = 0
    company: float = math.inf
    """How many queries may run while this one does, itself included."""

    @classmethod
    def of(cls, query: Query) -> "Ticket":
        value: Any = next(iter(query.input.values()), None) if isinstance(query.input, Mapping) else query.input
        try:
            length = len(value)
        except TypeError:
            length = 0
        return cls(query, length, input_is_open=query.live)

    def witness_crash(self, running: int) -> bool:
        """Returns whether the query is now known to be the cause. One crash proves nothing, and changes nothing."""
        self.crashes += 1
        self.crashes_alone += running == 1
        if self.crashes > 1:
            self.company = max(1, running // _NARROWING)
        return self.crashes_alone >= _DEATHS_TO_CONVICT


class Backlog:
    """Long queries go first, so that a job does not end on a thin batch of them.

    Waiting queries are sorted a round at a time, and a round is emptied before the next, so a short one is
    overtaken only by those that were waiting with it. Replays and streams go ahead of any round.
    """

    def __init__(self) -> None:
        self._urgent: deque[Ticket] = deque()
        self._round: list[Ticket] = []
        self._arrivals: list[Ticket] = []
        self._waiting: dict[Ticket, None] = {}
        self.length = 0
        """The sum of the waiting queries' lengths."""

    def __len__(self) -> int:
        return len(self._waiting)

    def oldest(self) -> list[Ticket]:
        return list(self._waiting)

    def add(self, ticket: Ticket, replay: bool = False) -> None:
        self._waiting[ticket] = None
        self.length += ticket.length
        if replay:
            self._urgent.appendleft(ticket)
        else:
            (self._urgent if ticket.query.stream else self._arrivals).append(ticket)

    def remove(self, ticket: Ticket) -> None:
        """Its place in the queues is skipped when it comes up."""
        if ticket in self._waiting:
            del self._waiting[ticket]
            self.length -= ticket.length

    def peek(self) -> Ticket | None:
        while self._urgent or self._round or self._arrivals:
            if not self._urgent and not self._round:
                self._round, self._arrivals = sorted(self._arrivals[::-1], key=lambda ticket: ticket.length), []
            ticket = self._urgent[0] if self._urgent else self._round[-1]
            if ticket in self._waiting:
                return ticket
            _ = self._urgent.popleft() if self._urgent else self._round.pop()
        return None

    def pop(self) -> Ticket:
        """Take the ticket that `peek` gave."""
        ticket = self._urgent.popleft() if self._urgent else self._round.pop()
        self.remove(ticket)
        return ticket
