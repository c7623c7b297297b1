"""Reports downloads from the Hub as a worker's progress.

The Hub's own bars stay off: several workers would draw them over each other, and a log would get none. They are
still told of every block of bytes, which is what is counted here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils import tqdm

from stepline.ipc.control import Progress
from stepline.workers import progress

_MB = 10**6
# Configurations and tokenizers arrive too quickly to be worth a line.
_SMALLEST_SHOWN = 10 * _MB


@contextmanager
def reporting_downloads(model: str) -> Iterator[None]:
    received: dict[int, tuple[Any, int]] = {}
    """Each bar and its count, by the bar's id, since bars compare by their place on the screen."""

    def update(bar: Any, count: int | None = 1) -> None:
        received[id(bar)] = bar, received.get(id(bar), (bar, bar.n))[1] + (count or 0)

    def furthest() -> Progress | None:
        # The same bytes may have two bars, for the network and for the disk. The one that is ahead counts.
        ahead = dict(sorted((bar.total or 0, done) for bar, done in list(received.values())))
        done, total = max(((d, t) for t, d in ahead.items() if d < t and t >= _SMALLEST_SHOWN), default=(0, 0))
        return Progress(f"Downloading {model}", done // _MB, total // _MB, "MB") if total else None

    original, tqdm.update = tqdm.update, update
    try:
        with progress.reporting(furthest):
            yield
    finally:
        tqdm.update = original
