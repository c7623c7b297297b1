"""Every unfinished query, and when each one may run."""

from stepline.runtime.backlog import Backlog, Ticket
from stepline.runtime.records import Query
from stepline.runtime.traffic import Traffic

_SMALLEST_BACKLOG = 256
_BACKLOG_BYTES = 2**28
_AT_ONCE = 256


class Admission:
    def __init__(self) -> None:
        self.tickets: dict[Query, Ticket] = {}
        self.backlog = Backlog()
        self._sequences = 0
        self.live = 0
        """Live queries have seats of their own, and count against no other limit."""
        self._suspects: set[Ticket] = set()
        self.follow(None)

    @property
    def room(self) -> int:
        if self.backlog.length > self._longest_backlog:
            return 0
        return max(0, self.capacity - self._sequences + self.live)

    def follow(self, traffic: Traffic | None) -> None:
        self.traffic = traffic
        self.seats = traffic.chain.capacity if traffic else 0
        self.capacity = self.seats + max(2 * self.seats, _SMALLEST_BACKLOG)
        self._longest_backlog = _BACKLOG_BYTES // (traffic.chain.source.plan.ring.row_bytes if traffic else 8)

    def enter(self, query: Query) -> Ticket:
        self.live += query.live
        ticket = self.tickets[query] = Ticket.of(query)
        self._sequences += ticket.size
        self.backlog.add(ticket)
        return ticket

    def forget(self, ticket: Ticket) -> None:
        del self.tickets[ticket.query]
        self._sequences -= ticket.size
        self.backlog.remove(ticket)
        self._suspects.discard(ticket)
        self.live -= ticket.query.live

    def carrying(self, ticket: Ticket) -> Traffic | None:
        """The traffic, if the query has been admitted to it."""
        return self.traffic if self.traffic and ticket in self.traffic.seating.riders else None

    def admit(self, traffic: Traffic) -> bool:
        """Returns whether more may be ready. It takes only so many, so as not to keep the chain's messages waiting."""
        seating = traffic.seating
        # A client with more to give keeps the backlog nearly full.
        dwindling = self.room > self.capacity // 6
        # A nearly full chain waits until it can take several queries in one parcel.
        limit = self.seats if seating.running - self.live <= self.seats * 7 // 8 else 0
        chosen, backlog, running = [], self.backlog, seating.running
        enough, full = running + _AT_ONCE, running + len(seating.free)
        while running < enough and running < full and (ticket := backlog.peek(dwindling)):
            wanted = running + ticket.size
            if wanted > full or wanted > ticket.company or (wanted - self.live > limit and not ticket.query.live):
                break
            if self._suspects and wanted > min(suspect.company for suspect in self._suspects):
                break
            running = wanted
            backlog.remove(ticket)
            if ticket.crashes > 1:
                self._suspects.add(ticket)
            chosen.append(ticket)
        if chosen:
            traffic.admit(chosen)
        # A refused query leaves its place to the next, and no message will say so.
        return running >= enough or seating.running < running

    def take_back(self) -> list[Ticket]:
        """Give the chain up. Returns the queries that were in it, the newest first."""
        running = list(self.traffic.seating.riders)[::-1] if self.traffic else []
        self.follow(None)
        self._suspects.clear()
        return running
