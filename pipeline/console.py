"""Prints for the command line. Notes, progress and errors go to stderr, and a command's result to stdout."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import rich.console
from rich.progress import BarColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from stepline.runtime import Report

_BAR_SECONDS = 0.25
_LINE_SECONDS = 10.0
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Console:
    """Prints text as it is. Messages quote users' data, which must act neither as markup nor as terminal commands."""

    def __init__(self) -> None:
        self._out = rich.console.Console()
        self._err = rich.console.Console(stderr=True)
        if not self._out.is_terminal:
            self._out.width = 1000  # A log file has no edge at which to fold a table.

    def say(self, text: str, style: str = "") -> None:
        self._out.print(_literal(self._out, text), style=style, soft_wrap=True)

    def note(self, text: str, style: str = "") -> None:
        self._err.print(_literal(self._err, text), style=style, soft_wrap=True)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        table = Table(*header, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*(_literal(self._out, str(cell)) for cell in row))
        self._out.print(table)

    def stages(self, report: "Report", *columns: str) -> None:
        """Print a table with these fields of each stage, less those that cannot apply, and a line on the pipeline."""
        has_steps = any(stage.takes != "a value" for stage in report.stages)
        has_gpu = any("cuda" in device for stage in report.stages for device in stage.devices)
        is_used = dict.fromkeys(("slots", "chunk", "compiled", "by layer", "occupancy"), has_steps) | {
            "graphs": has_gpu,
            "fused": has_gpu or any(stage.fused for stage in report.stages),
            "dtype": any(stage.dtype for stage in report.stages),
        }
        rows, columns = [], tuple(column for column in columns if is_used.get(column, True))
        for stage in report.stages:
            cells = vars(stage) | {
                "device": ", ".join(stage.devices),
                "dtype": stage.dtype or "-",
                "graphs": "yes" if stage.graphs else "no",
                "compiled": stage.compiled,
                "by layer": f"{stage.layer_by_layer:.0%}",
                "fused": ", ".join(stage.fused) or "no",
                "memory": f"{stage.memory_bytes / 2**20:,.0f} MiB",
                "occupancy": f"{stage.occupancy:.0%}",
            }
            rows.append([stage.name, *(cells[column] for column in columns)])
        self.table(["stage", *columns], rows)
        restarts = f", restarts: {report.restarts}" if report.restarts else ""
        mps = f", MPS: {report.mps}" if has_gpu else ""
        self.say(f"Placement: {report.placement}{mps}, start-up: {report.startup_seconds:.1f} s{restarts}")

    @contextmanager
    def progress(self, total: int | None, done: int) -> Iterator[Callable[[int, int, int], None]]:
        """Yield `show(succeeded, failed, steps)`, which draws a bar on a terminal, or else a line now and then."""
        columns, has_bar = (BarColumn(), "{task.description}", TimeRemainingColumn()), self._err.is_interactive
        bar = Progress(*columns, console=self._err, auto_refresh=False, transient=True, redirect_stdout=False)
        task = bar.add_task("", total=total, completed=done)
        started = shown = time.monotonic()

        def show(succeeded: int, failed: int, steps: int) -> None:
            nonlocal shown
            if (now := time.monotonic()) - shown < (_BAR_SECONDS if has_bar else _LINE_SECONDS):
                return
            shown, failures = now, f", {failed:,} failed" if failed else ""
            of_all = "" if total is None else f"/{total:,}"
            text = f"{succeeded + failed:,}{of_all} queries{failures}, {steps / (now - started):,.0f} steps/s"
            if has_bar:
                bar.update(task, completed=succeeded + failed, description=text, refresh=True)
            else:
                self.note(text)

        with bar if has_bar else nullcontext():
            yield show


def _literal(console: rich.console.Console, text: str) -> Text:
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
