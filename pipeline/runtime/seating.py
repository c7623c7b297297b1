"""Which query has which seats in a running chain."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from stepline.runtime.backlog import Ticket


@dataclass(eq=False, slots=True)
class Rider:
    ticket: Ticket
    seat: int
    seats: list[int]
    """Only a bundle has others than `seat`. Each is given up as its sequence ends."""
    unfinished: int
    joined_output: np.ndarray = field(init=False)
    """A bundle gets it once its input has passed."""
    encoding: int = 0
    """Pieces that are with the encoder."""
    truncated: bool = False
    aborted: bool = False
    """A cancel marker is on its way, and the seat is free only when that arrives."""


class Seating:
    def __init__(self, seats: int) -> None:
        self.free = deque(range(seats))
        self.seated: dict[int, Rider] = {}
        self.riders: dict[Ticket, Rider] = {}
        """Every query from its admission to its last word."""
        self.running = 0
        """The riders' unfinished sequences."""

    def next_seats(self, ticket: Ticket) -> list[int]:
        return list(islice(self.free, ticket.size))

    def board(self, ticket: Ticket) -> Rider:
        seats = self.next_seats(ticket)
        rider = self.riders[ticket] = Rider(ticket, seats[0], seats, ticket.size)
        for _ in seats:
            self.seated[self.free.popleft()] = rider
        self.running += ticket.size
        return rider

    def vacate(self, seat: int) -> None:
        del self.seated[seat]
        self.free.append(seat)

    def end_members(self, seats: list[int]) -> list[Rider]:
        """Vacate the seats of sequences in bundles. Returns the bundles that have no other left."""
        complete = []
        for rider in map(self.seated.pop, seats):
            rider.unfinished -= 1
            if not rider.unfinished:
                complete.append(rider)
        self.free += seats
        self.running -= len(seats)
        return complete

    def dismiss(self, ticket: Ticket) -> Rider:
        rider = self.riders.pop(ticket)
        self.running -= rider.unfinished
        return rider
