"""Results in the order they finished, and an index that gives them back in the order of the input."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepline.formats import Result
from stepline.job import frames
from stepline.job.appender import Appender


class Journal:
    """A later frame for a row replaces an earlier one. All that is held in memory is 8 bytes a row."""

    _appender: Appender
    _encoder: frames.Encoder

    def __init__(self, path: Path, rows: range) -> None:
        self._path = path
        self.rows = rows
        self.succeeded = self.failed = 0
        # For each row, 0 without a result; else its frame's offset plus one, negated for a failure.
        self._index = array("q", [0]) * len(rows)
        self._end = 0

    def __getstate__(self) -> dict[str, Any]:
        """Another process's copy can only read."""
        return {name: value for name, value in vars(self).items() if name not in ("_appender", "_encoder")}

    def load(self) -> None:
        """Index what an earlier run or another process has saved, up to a torn tail."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._end)
            for row, failed, size in frames.scan(file):
                if row not in self.rows:
                    break
                self._note(row, failed, size)

    def forget_failures(self) -> None:
        """Only in memory: until a new result is saved, the file still has the old one."""
        for place, mark in enumerate(self._index):
            if mark < 0:
                self._index[place] = 0
        self.failed = 0

    @property
    def remaining(self) -> int:
        return len(self.rows) - self.succeeded - self.failed

    def lacks(self, row: int) -> bool:
        return row in self.rows and not self._index[row // self.rows.step]

    @contextmanager
    def appending(self) -> Iterator[None]:
        """Cuts a torn tail first. On the way out, for whatever reason, all that was added is on the disk."""
        self._appender, self._encoder = Appender(self._path, self._end), frames.Encoder()
        try:
            yield
        finally:
            self._appender.close()

    def keeps_up(self) -> bool:
        return self._appender.keeps_up()

    def add(self, row: int, result: Result) -> None:
        try:
            frame, size = self._encoder.encode(row, result)
        except (TypeError, ValueError) as error:
            query_id = result.id if isinstance(result.id, str | int) else row
            result = Result(query_id, error=f"output: cannot be written: {error}")
            frame, size = self._encoder.encode(row, result)
        self._appender.append(frame, size)
        self._note(row, result.error is not None, size)

    def __iter__(self) -> Iterator[Result]:
        return self.read(row for row, mark in zip(self.rows, self._index, strict=True) if mark)

    def failures(self) -> Iterator[Result]:
        return self.read(row for row, mark in zip(self.rows, self._index, strict=True) if mark < 0)

    def read(self, rows: Iterable[int]) -> Iterator[Result]:
        if self.rows:  # Or else there is no file.
            with self._path.open("rb") as file:
                decoder = frames.Decoder(file)
                for row in rows:
                    yield decoder.decode(abs(self._index[row // self.rows.step]) - 1)

    def _note(self, row: int, failed: bool, size: int) -> None:
        place = row // self.rows.step
        earlier = self._index[place]
        self.failed += failed - (earlier < 0)
        self.succeeded += (not failed) - (earlier > 0)
        self._index[place] = -(self._end + 1) if failed else self._end + 1
        self._end += size


def holds_a_success(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return any(not failed for _, failed, _ in frames.scan(file))
    return False
