"""Stopping a command on Ctrl-C, SIGTERM or a lost terminal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from stepline.errors import Interrupted


class Signals:
    """The first signal raises `Interrupted` in the main thread. Later ones are ignored, so that saving can end."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._callback: Callable[[], object] | None = None

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Not under nohup.
            numbers.append(signal.SIGHUP)
        self._handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_IGN if self.received else handler)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """For code that must choose where it stops: a signal calls `callback`, and raises only after the block."""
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
