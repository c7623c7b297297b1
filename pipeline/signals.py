"""Lets a command stop in good order when it gets a signal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from stepline.errors import Interrupted
from stepline.supervisor.children import JOB_SIGNALS


class Signals:
    """Handles `JOB_SIGNALS` within a `with` block. SIGQUIT is not among them, and still ends a command at once.

    The first one raises `Interrupted` in the main thread. Later ones are ignored, so that the job can finish saving.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._callback: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        numbers = set(JOB_SIGNALS)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The command runs under nohup.
            numbers.remove(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_IGN if self.received else handler)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block a signal calls `callback` and raises only afterwards, so the code chooses where to stop."""
        self._raise_if_received()
        self._callback = callback
        try:
            yield
        finally:
            self._callback = None
        self._raise_if_received()

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
            (self._callback or self._raise_if_received)()

    def _raise_if_received(self) -> None:
        if self.received:
            raise Interrupted
