"""The long work that a worker is waiting for, such as a download. Its heartbeat takes that to the supervisor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepline.ipc.control import Progress

_sources: list[Callable[[], Progress | None]] = []


@contextmanager
def reporting(source: Callable[[], Progress | None]) -> Iterator[None]:
    """Meanwhile, the heartbeat's thread asks `source` how far the work is."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


def current() -> list[Progress]:
    return [progress for source in _sources.copy() if (progress := source())]
