"""Runs a job: decides whether it can resume, runs the queries that have no result, and publishes the output."""

import os
import re
import stat
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from stepline.config import Config
from stepline.console import Console
from stepline.errors import Interrupted, PipelineError, SetupError, WrongResultsError
from stepline.formats import InputFile, read_queries, result_writer
from stepline.job.folder import JobFolder
from stepline.job.io_processes import IOProcesses
from stepline.job.journal import Journal, cut_from_row, holds_a_success
from stepline.job.loop import Backend, EarlyStop, Summary, run_queries
from stepline.job.manifest import INPUT, Manifest
from stepline.runtime import Request
from stepline.runtime.model_files import FilesChanged, FileVersion, ModelFiles, describe
from stepline.signals import Signals
from stepline.workers.file_versions import RecordFile

_ERRORS_SHOWN = 5
# A model may read or write a new file for every query. After this many saves of the manifest, the job spaces them out.
_PROMPT_SAVES, _PAUSE_PER_SECOND_SAVING = 50, 50

BackendFactory = Callable[[ModelFiles], Backend]


class Shard(NamedTuple):
    """The rows `first`, `first + stride` and so on. Interleaving balances shards even if rows are sorted by length."""

    first: int
    stride: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise SetupError(f"--shard {text}: expected I/N with I from 0 to N-1, such as 0/4")
        return cls(int(match[1]), int(match[2]))


class _Retry(PipelineError):
    """Something changed that the run could not see at its start. A second attempt decides what to do about it."""

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = changes


class Job:
    """A batch job: a config, or one shard of it, with its job folder."""

    def __init__(self, config: Config, console: Console, signals: Signals, shard: Shard | None = None) -> None:
        self._config, self._console, self._signals = config, console, signals
        self._source = InputFile(config)
        if (output := config.output) is None:
            raise SetupError("there is no output file; name one with `output:` in the config, or with -o")
        result_writer(output)  # Refuses an unknown ending.
        self._shard = shard or Shard(0, 1)
        self._folder = JobFolder(
            output.with_suffix(f".{shard.first}-of-{shard.stride}{output.suffix}") if shard else output
        )
        _check_output(self._folder, {INPUT: self._source.path})
        self._note_once = cache(console.note)
        self._saves, self._saved_revision, self._next_save_at = 0, 0, 0.0

    def run(self, make_backend: BackendFactory, overwrite: bool = False, retry_failed: bool = False) -> Summary:
        """Run every query that has no valid result, and write the output."""
        try:
            return self._attempt(make_backend, overwrite, retry_failed, ())
        except _Retry as retry:
            return self._attempt(make_backend, overwrite, retry_failed, retry.changes)

    def _attempt(
        self, make_backend: BackendFactory, overwrite: bool, retry_failed: bool, changes: Sequence[str]
    ) -> Summary:
        self._summary = Summary(str(self._folder.output))
        samples = [query.input for query in read_queries(self._config)]
        with self._folder.locked(), ExitStack() as stack, ExitStack() as under_way:
            earlier = self._folder.load(overwrite)
            manifest = self._choose_manifest(earlier, overwrite, changes)
            if manifest.rows_are_of_0_3:
                self._discard_renumbered_rows(manifest)
            is_published = manifest.finished and self._folder.output.exists()
            if is_published and not (retry_failed and manifest.failed) and self._is_up_to_date(manifest):
                self._console.note("Nothing to do: the job has already finished.")
                self._folder.tidy(manifest)
                total = manifest.succeeded + manifest.failed
                return Summary(self._summary.output, "finished", total, manifest.succeeded, manifest.failed, total)

            journal = Journal(self._folder.journal, range(self._shard.first, self._source.count(), self._shard.stride))
            if manifest is earlier:
                journal.load()
            if is_published and manifest.records_name_files:
                self._restore_from_output(journal)
            early_stop = EarlyStop(journal)
            self._choose_rows(manifest, journal, retry_failed)

            io = IOProcesses(self._config, self._folder, journal, stack)
            work = self._working(manifest, journal, is_new=manifest is not earlier)
            if journal.remaining:
                backend = make_backend(manifest.model_files)
                with _closed_meanwhile(backend, stack), self._signals.calling(backend.interrupt):
                    try:
                        backend.start(samples, journal.remaining)
                    except FilesChanged as error:
                        raise _Retry(str(error), error.changes) if manifest is earlier else error from None
                    del samples
                    # Only now: a model that does not load must not cost the results that --overwrite would replace.
                    under_way.enter_context(work)
                    self._run_queries(backend, manifest, journal, early_stop, io)
            else:
                under_way.enter_context(work)
            self._finish(manifest, journal, io)
        return self._summary

    def _choose_manifest(self, earlier: Manifest | None, overwrite: bool, changes: Sequence[str]) -> Manifest:
        """The earlier one, to resume, or a new one. `changes` are those that are already known."""
        folder = self._folder
        changes = [*changes, *earlier.changes(self._config)] if earlier else []
        output = folder.output_digest()
        is_foreign = output is not None and not (earlier and output in earlier.outputs)
        if earlier and not changes and not is_foreign:
            # A scheduler repeats a pre-empted command as it was, and must not lose its work each time.
            if not overwrite or earlier.overwriting:
                if not earlier.model_files.first_load:  # An older version of stepline named fewer files.
                    earlier.model_files.add_named(self._config)
                return earlier
        elif not overwrite:
            if changes and (output or holds_a_success(folder.journal)):
                raise SetupError(
                    f"this is not the job that {folder.path} holds: {describe(changes)}. "
                    "Pass --overwrite to discard its results and start again, or choose another output"
                )
            if is_foreign:
                raise SetupError(
                    f"the output {folder.output} exists, and is not a file that this job wrote. "
                    "Pass --overwrite to replace it, or choose another output"
                )
        manifest = Manifest.of(self._config, outputs=[] if output is None else [output], overwriting=overwrite)
        _check_output(folder, {name: Path(manifest.model_files.path(name)) for name in manifest.model_files.files})
        return manifest

    def _discard_renumbered_rows(self, manifest: Manifest) -> None:
        """Version 0.3 skipped or merged some records, so from the first of those its row numbers mean other ones."""
        manifest.rows_are_of_0_3 = False
        if (row := self._source.first_renumbered_row()) is not None:
            self._note_once(f"stepline 0.3 read this input differently from row {row:,} on, so those rows run again.")
            cut_from_row(self._folder.journal, row)
            manifest.finished = False

    def _is_up_to_date(self, finished: Manifest) -> bool:
        rows = range(finished.succeeded + finished.failed)
        return not (finished.records_name_files and self._changed_rows(self._folder.record_files(), rows))

    def _changed_rows(self, files_by_row: Iterable[Sequence[RecordFile]], rows: range) -> Sequence[int]:
        """The rows that name a file which is not the one that was read.

        A row whose file is gone keeps its result: no other version exists, and running it again could only lose it.
        """
        folder, changed, gone = os.path.realpath(self._config.folder), array("q"), 0
        for row, files in zip(rows, files_by_row, strict=True):
            states = [file.compare(folder) for file in files]
            if "changed" in states:
                changed.append(row)
            else:
                gone += "gone" in states
        if gone:
            self._note_once(f"{gone:,} records name files that are not found now. They keep their results.")
        return changed

    def _restore_from_output(self, journal: Journal) -> None:
        """Put a finished job's results back in its journal, so that only some of them need to be replaced."""
        if not journal.remaining or not self._folder.can_read_output:
            return
        saved = zip(journal.rows, self._folder.read_output(), self._folder.record_files(), strict=True)
        with journal.appending():
            for row, result, files in saved:
                while not journal.keeps_up():
                    time.sleep(0.01)
                if journal.lacks(row):
                    journal.add(row, result, files)

    def _choose_rows(self, manifest: Manifest, journal: Journal, retry_failed: bool) -> None:
        """Have the journal forget the results that must be made again, and say how many are left."""
        if manifest.records_name_files and (rows := self._changed_rows(journal.record_files(), journal.rows)):
            self._console.note(f"{len(rows):,} records name files that have changed, so they run again.")
            journal.forget(rows)
        if retry_failed:
            journal.forget(journal.failed_rows())
        summary = self._summary
        summary.queries, summary.resumed = len(journal.rows), len(journal.rows) - journal.remaining
        if summary.resumed:
            self._console.note(f"Resuming: {summary.resumed:,} of {summary.queries:,} queries are already done.")
        elif not summary.queries:
            self._console.note(f"{self._source.path} has no records for this job, so the output will be empty.")

    @contextmanager
    def _working(self, manifest: Manifest, journal: Journal, is_new: bool) -> Iterator[None]:
        """Mark the job as under way, and write the report however the run ends."""
        if is_new:
            self._folder.discard_results()
        manifest.finished = False
        self._save(manifest)
        try:
            yield
        except Exception as error:
            stopped = isinstance(error, Interrupted) or self._signals.received
            self._summary.status, self._summary.reason = ("stopped", None) if stopped else ("failed", str(error))
            with suppress(OSError):  # The disk may be what failed.
                if manifest.model_files.revision != self._saved_revision:
                    self._save(manifest)
                self._report(journal)
            if stopped:
                self._console.note(f"The results so far are saved in {self._folder.path}; the same command resumes.")
            elif isinstance(error, WrongResultsError):
                self._folder.journal.unlink(missing_ok=True)
                raise WrongResultsError(f"{error}\nIts results so far may be wrong, and have been discarded.") from None
            elif isinstance(error, FilesChanged):
                raise PipelineError(
                    f"{describe(error.changes)} since the job began, and its output must not hold results of two "
                    "versions. Undo that and the same command resumes, or pass --overwrite to start again"
                ) from None
            elif isinstance(error, OSError):
                raise PipelineError(f"{error}. Free some space or mend the cause; the same command resumes") from None
            raise

    def _run_queries(
        self, backend: Backend, manifest: Manifest, journal: Journal, early_stop: EarlyStop, io: IOProcesses
    ) -> None:
        summary, started = self._summary, time.monotonic()

        def before_saving(results: Sequence[Request]) -> None:
            """The manifest must say what results were made from before they are in the journal."""
            if not manifest.records_name_files and any(result.files for result in results):
                manifest.records_name_files = True
                self._save(manifest)
            elif manifest.model_files.revision != self._saved_revision and time.monotonic() >= self._next_save_at:
                self._save(manifest)
            show_progress(journal.succeeded, journal.failed, backend.steps)

        try:
            with journal.appending(), self._console.progress(summary.queries, summary.resumed) as show_progress:
                run_queries(io.start(backend.input_type), backend, journal, early_stop, before_saving)
        finally:
            summary.seconds = time.monotonic() - started
            summary.pipeline = backend.report()
            summary.steps = backend.steps  # The report has brought it up to date.
            summary.steps_per_second = summary.steps / summary.seconds

    def _save(self, manifest: Manifest) -> None:
        began = time.monotonic()
        self._folder.save(manifest)
        self._saves, self._saved_revision = self._saves + 1, manifest.model_files.revision
        if self._saves > _PROMPT_SAVES:
            self._next_save_at = began + (time.monotonic() - began) * _PAUSE_PER_SECOND_SAVING

    def _finish(self, manifest: Manifest, journal: Journal, io: IOProcesses) -> None:
        started, path = time.monotonic(), self._source.path
        if path.exists() and not manifest.fingerprint.files[INPUT].is_at(str(path)):
            # The results may come from either version, so neither may resume them.
            manifest.fingerprint.files[INPUT] = FileVersion()
            self._folder.save(manifest)
            raise PipelineError(f"{path} changed while the job ran; pass --overwrite to start again")
        if manifest.records_name_files:
            if rows := self._changed_rows(journal.record_files(), journal.rows):
                raise _Retry(
                    f"files that {len(rows):,} records name keep changing while the job runs; "
                    "once they have stopped, the same command runs those records again"
                )
            self._folder.save_record_files(journal.record_files())
        self._folder.publish(manifest, io.finish_output())
        self._summary.status, self._summary.write_seconds = "finished", time.monotonic() - started
        self._report(journal)
        manifest.finished, manifest.overwriting = True, False
        manifest.succeeded, manifest.failed = journal.succeeded, journal.failed
        self._folder.save(manifest)
        self._folder.tidy(manifest)

    def _report(self, journal: Journal) -> None:
        summary = self._summary
        summary.succeeded, summary.failed = journal.succeeded, journal.failed
        if summary.status == "finished":
            failed_rows = islice(journal.failed_rows(), min(journal.failed, _ERRORS_SHOWN))
            summary.first_errors = list(journal.read(failed_rows))
        self._folder.write(self._folder.report, summary.to_json())


@contextmanager
def _closed_meanwhile(backend: Backend, until: ExitStack) -> Iterator[None]:
    """Close the backend in a thread after the block, so that the output need not wait for the workers to exit."""
    thread = until.enter_context(ThreadPoolExecutor(1))
    try:
        yield
    finally:
        until.callback(thread.submit(backend.close).result)


def _check_output(folder: JobFolder, sources: dict[str, Path]) -> None:
    """Refuse an output that cannot be written, or that would replace one of `sources`."""
    output = folder.output
    try:
        is_special = not stat.S_ISREG(output.stat().st_mode)
    except FileNotFoundError:
        is_special = False
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}; choose another output") from None
    if is_special:
        raise SetupError(f"the output {output} is not a regular file; choose another output")
    for name, path in sources.items():
        if (output.exists() and output.samefile(path)) or path.resolve().is_relative_to(os.path.realpath(folder.path)):
            raise SetupError(f"writing {output} would destroy {name} ({path}); choose another output")
