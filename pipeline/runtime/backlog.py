"""The queries that wait for a seat, and the order in which they get one."""

import math
from collections import deque
from dataclasses import dataclass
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
    size: int
    """The query's own, at hand."""
    pieces: tuple[Any, ...] = ()
    """Live input that has not been sent yet."""
    input_is_open: bool = False
    delivered: bool = False
    crashes: int = 0
    crashes_alone: int = 0
    company: float = math.inf
    """How many queries may run while this one does, itself included."""

    @classmethod
    def of(cls, query: Query) -> "Ticket":
        value: Any = next(iter(query.input.values()), None) if isinstance(query.input, dict) else query.input
        try:
            length = len(value)
        except TypeError:
            length = 0
        return cls(query, length, query.size, input_is_open=query.live)

    def witness_crash(self, running: int) -> bool:
        """Returns whether the query is now known to be the cause. One crash proves nothing, and changes nothing."""
        self.crashes += 1
        self.crashes_alone += running == 1
        if self.crashes > 1:
            self.company = max(1, running // _NARROWING)
        return self.crashes_alone >= _DEATHS_TO_CONVICT


class Backlog:
    """First come, first served, until the queries stop coming. Then the longest go first, so as not to end thinly.

    Sorting all along would send the short ones through together, faster than the host can turn them round. A sorted
    round is emptied before any later arrival, so no query waits for ever. Replays and streams go ahead of the rest.
    """

    def __init__(self) -> None:
        self._urgent: deque[Ticket] = deque()
        self._round: deque[Ticket] = deque()
        self._arrivals: deque[Ticket] = deque()
        self._waiting: dict[Ticket, None] = {}
        self.length = 0
        """The sum of the waiting queries' lengths."""

    def __len__(self) -> int:
        return len(self._waiting)

    def telling(self, count: int) -> list[Ticket]:
        """The oldest queries that can show the input's type, any empty ones last."""
        with_input = [ticket for ticket in self._waiting if ticket.pieces or not ticket.input_is_open]
        return sorted(with_input, key=lambda ticket: not (ticket.length or ticket.pieces))[:count]

    def add(self, ticket: Ticket, replay: bool = False) -> None:
        self._waiting[ticket] = None
        self.length += ticket.length
        if replay or ticket.query.live:
            self._urgent.appendleft(ticket)
        else:
            (self._urgent if ticket.query.stream and not ticket.query.in_turn else self._arrivals).append(ticket)

    def remove(self, ticket: Ticket) -> None:
        """A place further back in the queues is skipped when it comes up."""
        if ticket in self._waiting:
            del self._waiting[ticket]
            self.length -= ticket.length
            if (queue := self._urgent or self._round or self._arrivals)[0] is ticket:
                queue.popleft()

    def peek(self, dwindling: bool) -> Ticket | None:
        """The next to admit. It stays until it is removed."""
        while queue := self._urgent or self._round or self._arrivals:
            if queue[0] not in self._waiting:
                queue.popleft()
            elif dwindling and queue is self._arrivals:
                self._round = deque(sorted(queue, key=_longest_first))
                queue.clear()
            else:
                return queue[0]
        return None


def _longest_first(ticket: Ticket) -> int:
    return 0 if ticket.query.in_turn else -(ticket.length // ticket.size)
