"""How many calls the next batch should wait for.

A thread that calls in a loop comes straight back. Starting without such regulars would split them into small batches
for good. But a crowd takes longer to come back than a second batch costs, so it is split in halves: the GPU runs one
while the other runs its Python.
"""

import math
from collections.abc import Sequence
from time import perf_counter

from stepline.nn.shared.call import Call

LINGER = 2
"""The longest wait, in multiples of the time that the last batch took."""
_LONGEST_LINGER = 0.005
_RETURN_SECONDS = 60e-6  # What it takes a thread to wake, fetch its result and call again, one thread after the other.


class Regulars:
    def __init__(self) -> None:
        self._left: dict[int, float] = {}  # When each thread was served, if that was just now.
        self._regular: set[int] = set()
        self._linger = 0.0
        self._kind = 0
        self._quickest = math.inf  # Of the batches of that kind, which is about what one costs whatever its rows.

    def served(self, batch: Sequence[Call], seconds: float) -> None:
        now, soon = perf_counter(), 2 * self._linger
        prompt = {call.thread for call in batch if call.time - self._left.get(call.thread, -math.inf) < soon}
        threads = dict.fromkeys([call.thread for call in batch], now)
        # A thread's next call may stand in the queue for a batch or two before it is judged here.
        recent = {thread: left for thread, left in self._left.items() if now - left < soon + 3 * seconds}
        self._left, self._regular = recent | threads, (self._regular & recent.keys()) - threads.keys() | prompt
        self._linger = min(LINGER * seconds, _LONGEST_LINGER)
        self._quickest = min(seconds, self._quickest) if id(batch[0].kind) == self._kind else seconds
        self._kind = id(batch[0].kind)

    def wanted(self, queue: Sequence[Call]) -> tuple[int, float]:
        """The number of calls for the next batch, and for how many seconds more they are worth waiting for."""
        since = perf_counter() - self._linger
        absent = self._regular.difference([call.thread for call in queue])
        away = [patience for thread in absent if (patience := self._left[thread] - since) > 0]
        crowd = len(queue) + len(away)
        is_split = away and crowd > 1 and crowd * _RETURN_SECONDS > self._quickest
        return crowd // 2 if is_split else crowd, max(away, default=0)
