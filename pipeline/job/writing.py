"""Writing the output's draft behind the journal, in another process, so that little is left to do at the end."""

from collections.abc import Iterator
from pathlib import Path

from stepline.formats import Result, result_writer
from stepline.job.aside import HUNG_UP, Line
from stepline.job.draft import write_draft
from stepline.job.journal import Journal

_LOOK_SECONDS = 0.005


def write_behind(line: Line, output: Path, draft: Path) -> None:
    """Runs aside. It is told the journal once that is open for appending, and answers with the draft's SHA-256."""
    write = result_writer(output)
    results = _Arriving(line.incoming.recv(), line)
    try:
        line.tell(write_draft(draft, lambda file: write(file, results)))
    except OSError:
        draft.unlink(missing_ok=True)  # The disk may be full, and the journal needs the room more.


def wait_for_draft(line: Line) -> str | None:
    """Call when the journal is complete. None if the process failed: the job then tries, and reports what it meets."""
    line.tell("complete")
    try:
        return line.incoming.recv()
    except HUNG_UP:
        return None


class _Arriving:
    """Every row's result, in order, each as soon as the job has journalled it."""

    def __init__(self, journal: Journal, line: Line) -> None:
        self._journal, self._line = journal, line

    def __iter__(self) -> Iterator[Result]:
        return self._journal.read(map(self._wait_for, self._journal.rows))

    def _wait_for(self, row: int) -> int:
        while self._journal.lacks(row):
            is_complete = self._line.incoming.poll(_LOOK_SECONDS)
            self._journal.load()
            if is_complete and self._journal.lacks(row):
                raise OSError("the journal is damaged")
        return row
