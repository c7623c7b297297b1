"""What the command line shows. Notes, progress and errors go to stderr, and a command's result to stdout."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import rich.console
import rich.progress
from rich.table import Table
from rich.text import Text

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Console:
    def __init__(self) -> None:
        self._out = rich.console.Console()
        self._err = rich.console.Console(stderr=True)
        if not self._out.is_terminal:
            self._out.width = 1000  # A log file has no edge at which to fold a table.

    def say(self, text: str, style: str = "") -> None:
        _print(self._out, text, style)

    def note(self, text: str) -> None:
        _print(self._err, text, "")

    def error(self, text: str) -> None:
        _print(self._err, f"Error: {text}", "red")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        table = Table(*header, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*(_literal(self._out, str(cell)) for cell in row))
        self._out.print(table)

    @contextmanager
    def progress(self, total: int, done: int) -> Iterator["Progress"]:
        """A bar on a terminal, and a line now and then elsewhere."""
        bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}"),
            rich.progress.TimeRemainingColumn(),
            console=self._err,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        if self._err.is_interactive:
            task = bar.add_task("", total=total, completed=done)
            with bar:
                yield Progress(
                    total,
                    _BAR_SECONDS,
                    lambda done, text: bar.update(task, completed=done, description=text, refresh=True),
                )
        else:
            yield Progress(total, _LINE_SECONDS, lambda _, text: self.note(text))


class Progress:
    def __init__(self, total: int, seconds: float, draw: Callable[[int, str], None]) -> None:
        self._total, self._seconds, self._draw = total, seconds, draw
        self._started = self._drawn = time.monotonic()

    def show(self, succeeded: int, failed: int, steps: int) -> None:
        """Cheap to call after every poll."""
        now = time.monotonic()
        if now - self._drawn >= self._seconds:
            self._drawn = now
            done, failures = succeeded + failed, f", {failed:,} failed" if failed else ""
            self._draw(
                done, f"{done:,}/{self._total:,} queries{failures}, {steps / (now - self._started):,.0f} steps/s"
            )


def _print(console: rich.console.Console, text: str, style: str) -> None:
    console.print(_literal(console, text), style=style, soft_wrap=True)


def _literal(console: rich.console.Console, text: str) -> Text:
    """Messages quote users' data, which must act neither as markup nor as commands to the terminal."""
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
