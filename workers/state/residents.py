"""Who holds a scarce kind of state."""

import time

import numpy as np

# A request that has had nothing to do for this long gives way to those that wait. It may be a live stream, one that
# nobody reads, or one that waits for a request that waits for it.
_IDLE_SECONDS = 0.5


class Residents:
    """The requests whose state is on the device, and when each was last able to run."""

    def __init__(self, max_requests: int) -> None:
        self.holds = np.zeros(max_requests, bool)
        self._ready_at = np.zeros(max_requests)

    def note_ready(self, requests: np.ndarray) -> None:
        self._ready_at[requests] = time.monotonic()

    def idle(self) -> np.ndarray:
        """Whether each request holds state that it may be asked to give up."""
        return self.holds & (self._ready_at < time.monotonic() - _IDLE_SECONDS)
