"""Which waiting requests enter the pipeline, and when."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from stepline.ipc.settings import Pickled
from stepline.runtime.request import Request, Status

_SMALLEST_BACKLOG = 256
_BACKLOG_BYTES = 2**28
# Admitting more at once would keep the workers' messages waiting.
_AT_ONCE = 256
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
        self._waiting_steps = 0
        self._suspects: set[Request] = set()
        self.resize(0, 8)

    @property
    def room(self) -> int:
        """How many more requests are wanted now."""
        if self._waiting_steps > self._most_waiting_steps:
            return 0
        return max(0, self.capacity - len(self.waiting) - len(self.running) + self.live)

    def resize(self, most_running: int, step_bytes: int) -> None:
        self.most_running = most_running
        self.capacity = most_running + max(2 * most_running, _SMALLEST_BACKLOG)
        """The most requests that should be unfinished at once: those that run, and a backlog to choose from."""
        self._most_waiting_steps = _BACKLOG_BYTES // step_bytes

    def add(self, requests: Sequence[Request], is_replay: bool = False) -> None:
        for request in requests:
            request.status = Status.WAITING
            request.length = request.length or _length(request.input)
            self._waiting_steps += request.length
            if is_replay or request.live:
                self._urgent.appendleft(request)
                self.live += not is_replay
            else:
                (self._urgent if request.stream and not request.in_turn else self._arrivals).append(request)
        self.waiting.update(dict.fromkeys(requests))

    def schedule(self, free: int) -> list[Request]:
        """Admit up to `free` requests."""
        running, chosen = self.running, list[Request]()
        # A nearly full pipeline waits until it can take several requests in one message.
        limit = self.live + (self.most_running if len(running) - self.live <= self.most_running * 7 // 8 else 0)
        company = min((suspect.company for suspect in self._suspects), default=math.inf)
        is_dwindling = self.room > self.capacity // 6  # A client with more to give keeps the backlog nearly full.
        for _ in range(min(free, _AT_ONCE)):
            if not (queue := self._next_queue(is_dwindling)):
                break
            request, count = queue[0], len(running) + 1
            if count > company or count > request.company or (count > limit and not request.live):
                break
            del self.waiting[queue.popleft()]
            request.status, running[request] = Status.RUNNING, None
            self._waiting_steps -= request.length
            chosen.append(request)
            if request.crashes > 1:
                self._suspects.add(request)
                company = min(company, request.company)
        return chosen

    def finish(self, requests: Iterable[Request]) -> None:
        """A waiting request keeps its place in a queue, and is skipped when that comes up."""
        for request in requests:
            if self.running.pop(request, True):
                del self.waiting[request]
                self._waiting_steps -= request.length
            self._suspects.discard(request)
            self.live -= request.live
            request.status = Status.DONE

    def requeue(self) -> list[Request]:
        """The workers are gone. Put the running requests back to start again, and return them."""
        requests, self.running = list(self.running), {}
        self._suspects.clear()
        for request in requests:
            request.output, request.truncated, request.segment, request.index, request.encoding = None, False, 0, -1, 0
        self.add(requests[::-1], is_replay=True)
        return requests

    def _next_queue(self, is_dwindling: bool) -> deque[Request] | None:
        """The queue whose first request is the next to admit."""
        while queue := self._urgent or self._round or self._arrivals:
            if queue[0].status is not Status.WAITING:
                queue.popleft()
            elif is_dwindling and queue is self._arrivals:
                self._round = deque(sorted(queue, key=lambda request: 0 if request.in_turn else -request.length))
                queue.clear()
            else:
                return queue
        return None


def blame(request: Request, running: int) -> bool:
    """Note a crash among `running` requests, and return whether this one is now known to be the cause.

    One crash proves nothing, and changes nothing.
    """
    request.crashes += 1
    request.crashes_alone += running == 1
    if request.crashes > 1:
        request.company = max(1, running // _NARROWING)
    return request.crashes_alone >= _DEATHS_TO_CONVICT


def _length(value: object) -> int:
    if isinstance(value, Pickled):
        return len(value.data) // 8
    try:
        return len(next(iter(value.values()), None) if isinstance(value, dict) else value)  # type: ignore[arg-type]
    except TypeError:
        return 0
