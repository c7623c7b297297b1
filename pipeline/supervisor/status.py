"""Shows what start-up is waiting for: on a terminal as one line that changes, and in a log as a few notes."""

import logging
import os
import sys
import time
from collections.abc import Callable, Sequence

from stepline.ipc.control import Progress

_QUIET_SECONDS, _DRAW_SECONDS = 1.0, 0.2
# A log gets a note for each quarter of a piece of work, and in between only after this long.
_PARTS, _NOTE_SECONDS = 4, 60.0
_ERASE_REST = "\x1b[K"


class Status:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify, self._began = notify, time.monotonic()
        self._on_terminal = (
            sys.stderr is not None
            and sys.stderr.isatty()
            and os.environ.get("TERM") != "dumb"
            and logging.getLogger("stepline").isEnabledFor(logging.WARNING)
        )
        self._drawn_at: float | None = None
        self._noted: dict[str, tuple[int, float]] = {}
        """For each piece of work, the part that it was in at its last note, and the time."""

    def show(self, work: Sequence[Progress]) -> None:
        now, work = time.monotonic(), list({each.what: each for each in work}.values())  # Replicas share their work.
        if not self._on_terminal:
            for each in work:
                self._note(each, now)
        elif now - self._began >= _QUIET_SECONDS and now - (self._drawn_at or 0) >= _DRAW_SECONDS:
            self._drawn_at = now
            _draw(_line(work) or f"Starting the models: {now - self._began:.0f} s")

    def clear(self) -> None:
        if self._drawn_at is not None:
            self._drawn_at = None
            _draw("")

    def _note(self, progress: Progress, now: float) -> None:
        part = _PARTS * progress.done // progress.total
        last_part, noted_at = self._noted.get(progress.what, (-1, now))
        if progress.done and (part > last_part or now - noted_at >= _NOTE_SECONDS):
            self._noted[progress.what] = part, now
            self._notify(_line([progress]))


def _line(work: Sequence[Progress]) -> str:
    return "; ".join(f"{each.what}: {each.done:,} of {each.total:,} {each.unit}" for each in work)


def _draw(line: str) -> None:
    """The cursor goes back to the start, so that whatever a model prints replaces the line, which must not wrap."""
    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
    sys.stderr.write(f"\r{''.join(filter(str.isprintable, line))[: width - 1]}{_ERASE_REST}\r")
    sys.stderr.flush()
