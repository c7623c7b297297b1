"""Puts the results of earlier runs in the journal, each under the row that its record has now.

A finished job has them only in its output, version 0.3 saved them without keys, and added records move the later ones.
Each step replaces the journal whole and may be repeated, so a kill between any two is harmless.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from stepline.errors import PipelineError, SetupError
from stepline.formats import InputFiles
from stepline.formats.inputs import RUN_AGAIN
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
            if self.manifest.format == 1 and self.folder.format.ending == ".parquet":
                raise SetupError(
                    f"stepline 0.3 wrote {self.folder.output}, and its results cannot be read back exactly for a job "
                    "with other records or columns. Pass --overwrite to start again, or choose another output"
                )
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
        keys = self._keys(int(rows.max(initial=0)) + 1)[:end]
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
        content = f"S{CONTENT_BYTES}"
        telling = old.dtype if self.manifest.uses_ids else content
        new = self._keys(limit if len(old) else 0)
        if limit is not None and not np.isin(old.astype(telling), new.astype(telling)).all():
            new = self._keys(None)
        is_gone = ~np.isin(old.astype(content), new.astype(content))
        if not prune:
            self._refuse_loss(journal, [row for row in map(int, old_rows[is_gone]) if not journal.has_failed(row)])

        own = new[self.rows.start :: self.rows.step]
        saved, wanted = old.astype(telling), own.astype(telling)
        places = np.flatnonzero(np.isin(wanted, saved))
        if moved := np.count_nonzero(~is_gone & ~np.isin(saved, wanted)):
            self.notify(f"{moved:,} records have moved to another default id or another shard, so they run again.")
        self._note_input(InputVersion())  # Until the journal is in place, it fits neither version.
        targets = self.rows.start + places * self.rows.step
        if not (np.array_equal(old_rows, targets) and np.array_equal(old, own[places])):
            order = saved.argsort()
            sources = old_rows[order[saved.searchsorted(wanted[places], sorter=order)]]
            self._replace_journal(self._moved(map(int, targets), journal.saved(map(int, sources))))
        self._note_input(version)

    def _refuse_loss(self, journal: Journal, rows: list[int]) -> None:
        if rows:
            raise SetupError(
                f"the input has changed: {len(rows):,} records that {self.folder.output} has results for are different "
                f"or gone, such as id {next(journal.saved(rows)).result.id!r:.80}. Pass --prune to drop their results "
                "and keep the others, --overwrite to start again, or choose another output"
            )

    def _moved(self, rows: Iterable[int], results: Iterable[Saved]) -> Iterator[tuple[int, Saved]]:
        """Each result with the id and the key of its new row. The rows ascend."""
        keyed, entries = KeyedInput(self.source), enumerate(self.source.entries())
        for row, (result, key, files) in zip(rows, results, strict=True):
            record = next((keyed.parse(*each) for each in entries if each[0] == row), None)
            if record is None or record.key[:CONTENT_BYTES] != key[:CONTENT_BYTES]:
                raise PipelineError(f"{self.source} changed while the job ran; {RUN_AGAIN}")
            yield row, Saved(result._replace(id=record.id), record.key, files)

    def _keys(self, most: int | None) -> np.ndarray:
        return np.fromiter((record.key for record in KeyedInput(self.source).records(most)), f"S{KEY_BYTES}")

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
