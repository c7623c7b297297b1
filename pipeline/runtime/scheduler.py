"""Which waiting requests enter the pipeline, and when."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from stepline.ipc.settings import Pickled
from stepline.runtime.request import Ragged, Request, Status

_SMALLEST_BACKLOG = 256
_BACKLOG_BYTES = 2**28
# Admitting more requests at once would keep the workers' messages waiting.
_AT_ONCE = 256
_LARGEST_REQUEST = 384
# Each further crash keeps the requests that were running at the time in groups this many times smaller.
_NARROWING = 8
_DEATHS_TO_CONVICT = 2


class Scheduler:
    """Holds every unfinished request.

    Requests are admitted in the order they came, until they stop coming. Then the longest go first, so that the job
    does not end in thin batches. Sorting all along would send the short ones through together, faster than the host
    can turn them round. A sorted round is emptied before any later arrival, so no request waits for ever. Replays and
    streams go ahead of the rest.
    """

    def __init__(self) -> None:
        self.waiting: dict[Request, None] = {}
        self.running: dict[Request, None] = {}
        self.live = 0
        """Live requests have indices of their own, and count against no other limit."""
        self._urgent, self._round, self._arrivals = deque[Request](), deque[Request](), deque[Request]()
        self._waiting_steps = self._queries = self._running_queries = 0
        self._suspects: set[Request] = set()
        self.keeps_order = False
        self.resize(0, 8)

    @property
    def room(self) -> int:
        """How many more queries are wanted now."""
        if self._waiting_steps > self._most_waiting_steps:
            return 0
        return max(0, self.capacity - self._queries + self.live)

    def resize(self, most_running: int, step_bytes: int) -> None:
        self.most_running = most_running
        self.capacity = most_running + max(2 * most_running, _SMALLEST_BACKLOG)
        """The most queries that should be unfinished at once: those that run, and a backlog to choose from."""
        self.largest_request = max(1, min(most_running // 8, _LARGEST_REQUEST))
        """The most queries that a request should hold. It ends with its slowest, so more would leave slots idle."""
        self._most_waiting_steps = _BACKLOG_BYTES // step_bytes

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            inputs = request.inputs
            request.length = len(inputs.steps) if type(inputs) is Ragged else sum(map(length_of, inputs))
            self._queries += len(inputs)
            self.live += request.live
            if request.live:
                self._urgent.appendleft(request)
            else:
                (self._urgent if request.stream and not request.in_turn else self._arrivals).append(request)
            self._wait(request)

    def keep_order(self) -> None:
        """From now on, admit requests in the order they came, to the last."""
        self.keeps_order, unsorted = True, {*self._round, *self._arrivals}
        self._round, self._arrivals = deque(), deque(each for each in self.waiting if each in unsorted)

    def schedule(self, free: int, finished_early: int) -> list[Request]:
        """Admit requests of about `free` queries. So many queries of the running ones have `finished_early`."""
        chosen, most = list[Request](), self._running_queries + free
        # A nearly full pipeline waits until it can take several queries in one message.
        is_nearly_full = self._running_queries - self.live - finished_early > self.most_running * 7 // 8
        limit = self.live + (0 if is_nearly_full else self.most_running + finished_early)
        company = min((suspect.company for suspect in self._suspects), default=math.inf)
        is_dwindling = self.room > self.capacity // 6  # A client with more to give keeps the backlog nearly full.
        while self._running_queries < most and len(chosen) < _AT_ONCE and (queue := self._next_queue(is_dwindling)):
            request, running = queue[0], self._running_queries
            fits = request.live or running + min(len(request.inputs), self.largest_request) <= limit
            if running >= company or running >= request.company or not fits:
                break
            del self.waiting[queue.popleft()]
            request.status, self.running[request] = Status.RUNNING, None
            self._waiting_steps -= request.length
            self._running_queries += len(request.inputs)
            chosen.append(request)
            if request.crashes > 1:
                self._suspects.add(request)
                company = min(company, request.company)
        return chosen

    def finish(self, requests: Iterable[Request]) -> None:
        """A waiting request keeps its place in a queue, and is skipped when that comes up."""
        for request in requests:
            if request.status is Status.RUNNING:
                del self.running[request]
                self._running_queries -= len(request.inputs)
            else:
                del self.waiting[request]
                self._waiting_steps -= request.length
            self._suspects.discard(request)
            self._queries -= len(request.inputs)
            self.live -= request.live
            request.status = Status.DONE

    def requeue(self) -> list[Request]:
        """The workers are gone. Put the running requests back to start again, and return them."""
        requests, self.running, self._running_queries = list(self.running), {}, 0
        self._suspects.clear()
        self._urgent.extendleft(reversed(requests))
        for request in requests:
            request.truncated, request.indices, request.input_steps = False, (), 0
            self._wait(request)
        return requests

    def _wait(self, request: Request) -> None:
        request.status, self.waiting[request] = Status.WAITING, None
        self._waiting_steps += request.length

    def _next_queue(self, is_dwindling: bool) -> deque[Request] | None:
        """The queue whose first request is the next to admit."""
        while queue := self._urgent or self._round or self._arrivals:
            if queue[0].status is not Status.WAITING:
                queue.popleft()
            elif is_dwindling and queue is self._arrivals and not self.keeps_order:
                self._round = deque(sorted(queue, key=_longest_first))
                queue.clear()
            else:
                return queue
        return None


def blame(request: Request, running: int) -> bool:
    """Note a crash among `running` queries, and return whether this one is now known to be the cause.

    One crash proves nothing, and changes nothing.
    """
    request.crashes += 1
    request.crashes_alone += running == 1
    if request.crashes > 1:
        request.company = max(1, running // _NARROWING)
    return request.crashes_alone >= _DEATHS_TO_CONVICT


def _longest_first(request: Request) -> float:
    return 0 if request.in_turn else -request.length / len(request.inputs)


def length_of(value: object) -> int:
    """About how many steps an input has."""
    if type(value) is np.ndarray and value.ndim:
        return len(value)
    if isinstance(value, Pickled):
        return sum(map(len, value.buffers), len(value.data)) // 8
    try:
        return len(next(iter(value.values()), None) if isinstance(value, dict) else value)  # type: ignore[arg-type]
    except TypeError:
        return 0
