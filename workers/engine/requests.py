"""What a stage knows of each request in it."""

import numpy as np

from stepline.ipc.arrays import any_of
from stepline.ipc.messages import RequestParams

_NO_LIMIT = 2**62


class RequestTable:
    """Arrays indexed by request index, so that scheduling a batch takes no loop over requests."""

    def __init__(self, size: int) -> None:
        self.is_open = np.zeros(size, bool)
        self.key = np.zeros(size, np.int64)
        """The seed of the request's random draws."""
        self.contexts: dict[int, dict[int, dict[str, bytes]]] = {}
        """The `RequestParams.context` of the requests that have one."""
        self.serial = np.zeros(size, np.int64)
        """Changes whenever an index is given up, which voids what is still in flight for it."""

        self.running = np.zeros(size, bool)
        """There is work left to launch."""
        self.ended = np.zeros(size, bool)
        """All input has arrived."""
        self.received = np.zeros(size, np.int64)
        self.position = np.zeros(size, np.int64)
        """The steps that have been launched."""
        self.max_steps = np.zeros(size, np.int64)
        """The most outputs to generate. It is what the request asks for, until a scheduler lowers it."""
        self.truncated = np.zeros(size, bool)
        self.live = np.zeros(size, bool)
        self.streamed = np.zeros(size, bool)
        self.urgent = np.zeros(size, bool)
        """Someone is waiting for its next step: any step of a live request, or the first of a streamed one."""
        self.solo = np.zeros(size, bool)
        """It was in a batch that raised, and runs alone to show whether it was the cause."""

        self._last_run = np.zeros(size, np.int64)
        self._clock = 0
        self._opened_at = np.zeros(size, np.int64)
        self.oldest_first = False
        """Requests run to their end in the order they came, instead of taking turns."""
        self.completed: list[int] = []
        """Requests whose last output has been launched, for the engine to end."""
        self.failed: list[tuple[int, str]] = []

    def open(self, requests: np.ndarray, keys: list[int], params: list[RequestParams]) -> None:
        self.is_open[requests] = self.running[requests] = True
        self.ended[requests] = self.truncated[requests] = self.solo[requests] = False
        self.key[requests] = keys or 0
        self.received[requests] = self.position[requests] = 0
        # A newcomer joins the back of the queue. At the front, a stream of short requests would starve the rest.
        self._last_run[requests] = self._opened_at[requests] = self._clock
        self.max_steps[requests] = _NO_LIMIT
        for request, max_steps, live, context, first_max_steps, streamed in params:
            self.max_steps[request] = min(max_steps or _NO_LIMIT, first_max_steps or _NO_LIMIT)
            if context:
                self.contexts[request] = context
            if live or streamed:
                self.live[request], self.streamed[request], self.urgent[request] = live, streamed, True

    def close(self, requests: np.ndarray) -> None:
        self.is_open[requests] = self.running[requests] = False
        self.live[requests] = self.streamed[requests] = self.urgent[requests] = False
        self.serial[requests] += 1
        for request in requests.tolist() if self.contexts else ():
            self.contexts.pop(request, None)

    def context(self, requests: np.ndarray, stage: int, name: str, usual: bytes) -> bytearray:
        """The requests' packed values of this name, end to end."""
        if not self.contexts:
            return bytearray(usual) * len(requests)
        return bytearray().join(
            self.contexts.get(each, {}).get(stage, {}).get(name, usual) for each in requests.tolist()
        )

    def complete(self, requests: np.ndarray) -> None:
        self.running[requests] = False
        self.completed += requests.tolist()

    def fail(self, request: int, reason: str) -> None:
        self.running[request] = False
        self.failed.append((request, reason))

    def most_steps(self, requests: np.ndarray, limit: int | None) -> np.ndarray:
        """The steps that generating requests may take in all, given the model's `limit`. The last output takes none."""
        return (self.received[requests] + self.max_steps[requests] - 1).clip(max=limit or _NO_LIMIT)

    def in_turn(self, requests: np.ndarray) -> np.ndarray:
        return requests[(self._opened_at if self.oldest_first else self._last_run)[requests].argsort(kind="stable")]

    def choose(self, ready: np.ndarray, limit: int) -> np.ndarray:
        """Up to `limit` of the `ready` requests, those whose turn it is."""
        if len(ready) > 1:
            ready = self.in_turn(ready)[:limit]
            if any_of(solo := self.solo[ready]):
                return ready[solo][:1]
        return ready

    def ran(self, requests: np.ndarray, steps: np.ndarray | int) -> None:
        self._clock += 1
        self._last_run[requests] = self._clock
        self.position[requests] += steps
        self.solo[requests], self.urgent[requests] = False, self.live[requests]
