"""Puts the results of earlier runs in the journal, each under the row that its record has now.

A finished job has them only in its output, version 0.3 saved them without keys, and added records move the later ones.
Each step replaces the journal whole and may be repeated, so a kill between any two is harmless.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from stepline.errors import SetupError
from stepline.formats import InputFiles
from stepline.job.folder import JobFolder
from stepline.job.journal import Journal, Saved
from stepline.job.keys import CONTENT_BYTES, KEY_BYTES, KeyedInput
from stepline.job.manifest import InputVersion, Manifest


@dataclass
class EarlierResults:
    folder: JobFolder
    manifest: Manifest
    source: InputFiles
    rows: range
    """The rows of this shard, up to the limit."""
    notify: Callable[[str], None]

    def restore(self, stages: list[str]) -> None:
        """Read a finished job's results back from its output. `stages` are the carried ones."""
        if self.manifest.finished and self.folder.output.exists() and not self.folder.journal.exists():
            notes = self.folder.row_notes() if self.manifest.format > 1 else repeat((b"", ()))
            results = self.folder.format.read(self.folder.output, stages)
            self._replace_journal(
                (self.rows.start + place * self.rows.step, Saved(result, *note))
                for place, (result, note) in enumerate(zip(results, notes, strict=False))
            )

    def upgrade(self) -> None:
        """Give keys to the results of format 1. The input starts with the one that they came from."""
        # Version 0.3 skipped or merged some records, so from the first of those its row numbers mean other ones.
        if (end := self.source.first_renumbered_row()) is not None:
            self.notify(f"stepline 0.3 read this input differently from row {end:,} on, so those rows run again.")
        journal = self._journal()
        rows = np.fromiter(journal.saved_rows(), np.int64)
        keys = self._keys(min(rows.max(initial=0) + 1, np.inf if end is None else end))
        rows = rows[rows < len(keys)]
        saved = zip(map(int, rows), journal.saved(map(int, rows)), strict=True)
        self._replace_journal((row, each._replace(key=keys[row : row + 1].tobytes())) for row, each in saved)
        self.manifest.format = 2
        self._note_input(InputVersion())

    def follow_input(self, version: InputVersion, limit: int | None, prune: bool) -> None:
        """Move each result to its record's row. Unless `prune`, refuses to lose one whose record is gone."""
        journal = self._journal()
        old_rows = np.fromiter(journal.saved_rows(), np.int64)
        old = np.fromiter((key for key, _ in journal.notes(journal.saved_rows())), f"S{KEY_BYTES}")
        new = self._keys(limit if len(old) else 0)
        if limit is not None and not np.isin(old, new).all():
            new = self._keys(None)
        content = f"S{CONTENT_BYTES}"
        is_gone = ~np.isin(old.astype(content), new.astype(content))
        lost = [row for row in map(int, old_rows[is_gone]) if not journal.has_failed(row)]
        if lost and not prune:
            example = next(journal.saved(lost)).result.id
            raise SetupError(
                f"the input has changed: {len(lost):,} records that {self.folder.output} has results for are different "
                f"or gone, such as id {example!r:.80}. Pass --prune to drop their results and keep the others, "
                "--overwrite to start again, or choose another output"
            )

        own, order = new[self.rows.start :: self.rows.step], old.argsort()
        places = np.flatnonzero(np.isin(own, old))
        sources, targets = (
            old_rows[order[old.searchsorted(own[places], sorter=order)]],
            self.rows.start + places * self.rows.step,
        )
        if moved := np.count_nonzero(~is_gone & ~np.isin(old, own)):
            self.notify(f"{moved:,} records have moved to another default id or another shard, so they run again.")
        self._note_input(InputVersion())  # Until the journal is in place, it fits neither version.
        if not np.array_equal(old_rows, targets) or not np.array_equal(old, own[places]):
            self._replace_journal(zip(map(int, targets), journal.saved(map(int, sources)), strict=True))
        self._note_input(version)

    def _keys(self, most: float | None) -> np.ndarray:
        return np.fromiter(KeyedInput(self.source).keys(None if most is None else int(most)), f"S{KEY_BYTES}")

    def _journal(self) -> Journal:
        (journal := Journal(self.folder.journal, self.rows)).load()
        return journal

    def _note_input(self, version: InputVersion) -> None:
        self.manifest.input, self.manifest.finished = version, False
        self.manifest.damage = self.source.damage
        self.folder.save(self.manifest)

    def _replace_journal(self, results: Iterable[tuple[int, Saved]]) -> None:
        journal = Journal(self.folder.temporary(self.folder.journal), self.rows)
        with journal.appending():
            for row, saved in results:
                while not journal.keeps_up():
                    time.sleep(0.01)
                journal.add(row, *saved)
        self.folder.put_in_place(self.folder.journal)
