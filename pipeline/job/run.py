"""Runs a job: decides whether it can resume, runs the queries that have no result, and publishes the output."""

import gc
import os
import time
from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from stepline.config import Config
from stepline.config.names import carried_stages
from stepline.console import Console
from stepline.errors import PipelineError, SetupError, WrongResultsError
from stepline.formats import InputFiles, Record, Result
from stepline.formats.inputs import RUN_AGAIN, SAMPLES
from stepline.formats.paths import AUDIO, find_inputs
from stepline.job.earlier import EarlierResults
from stepline.job.folder import JobFolder
from stepline.job.io_processes import IOProcesses
from stepline.job.journal import Journal, holds_a_success
from stepline.job.keys import KeyedInput
from stepline.job.loop import ERRORS_SHOWN, Backend, BackendFactory, EarlyStop, Shard, Summary, run_queries
from stepline.job.manifest import InputVersion, Manifest
from stepline.runtime import Request
from stepline.runtime.file_guard import FilesChanged
from stepline.runtime.model_files import describe
from stepline.runtime.save import folded_name
from stepline.signals import Signals
from stepline.workers.file_versions import RecordFile

# A model may read or write a new file for every query. After this many saves of the manifest, the job spaces them out.
_PROMPT_SAVES, _PAUSE_PER_SECOND_SAVING = 50, 50


class _Retry(PipelineError):
    """Something changed that the run could not see at its start. A second attempt decides what to do about it."""

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = changes


class _StaleRows(NamedTuple):
    changed: MutableSequence[int]
    """They name a file which is not the one that was read."""
    unsaved: MutableSequence[int]
    """A file that `save` wrote for them is gone."""


class Job:
    """A batch job: a config, or one shard of it, with its job folder."""

    def __init__(
        self, config: Config, console: Console, signals: Signals, shard: Shard | None = None, limit: int | None = None
    ) -> None:
        """`limit` counts the rows of the whole input, which its shards share."""
        self._config, self._console, self._signals = config, console, signals
        self._source = InputFiles(config, find_inputs(config, console.note))
        self._shard, self._limit = shard or Shard(0, 1), limit
        self._folder = JobFolder.of(config.output, shard)
        self._folder.check_output(("the input", file.path) for file in self._source.files if file.ending not in AUDIO)
        self._saves_values = any(stage.save for stage in config.stages)
        self._note_once = cache(console.note)
        self._saves, self._saved_revision, self._next_save_at = 0, 0, 0.0

    def run(
        self, make_backend: BackendFactory, overwrite: bool = False, retry_failed: bool = False, prune: bool = False
    ) -> Summary:
        """Run every query that has no valid result, and write the output."""
        try:
            return self._attempt(make_backend, overwrite, retry_failed, prune, ())
        except _Retry as retry:
            return self._attempt(make_backend, overwrite, retry_failed, prune, retry.changes)

    def _attempt(
        self, make_backend: BackendFactory, overwrite: bool, retry_failed: bool, prune: bool, changes: Sequence[str]
    ) -> Summary:
        self._summary = Summary(str(self._folder.output))
        self._source.check_names()
        samples = list(islice(self._source.queries(), SAMPLES))
        with self._folder.locked(), ExitStack() as stack, ExitStack() as under_way:
            earlier = self._folder.load(overwrite)
            manifest = self._choose_manifest(earlier, overwrite, changes)
            has_input = manifest is not earlier or manifest.has_input(self._source)
            if has_input and not (retry_failed and manifest.failed) and self._is_up_to_date(manifest):
                self._console.note("Nothing to do: the job has already finished.")
                self._folder.tidy(manifest)
                total, counts = manifest.succeeded + manifest.failed, (manifest.succeeded, manifest.failed)
                return Summary(self._summary.output, "finished", total, *counts, manifest.truncated, resumed=total)

            journal = Journal(self._folder.journal, self._shard.rows(self._source.count(self._limit)))
            if manifest is earlier:
                self._gather_results(manifest, has_input and manifest.damage == self._source.damage, prune or overwrite)
                journal.load()
            manifest.damage = self._source.damage
            early_stop = EarlyStop(journal.succeeded, journal.failed)
            self._choose_rows(manifest, journal, retry_failed)

            io = IOProcesses(self._source, self._folder, journal, stack)
            work = self._working(manifest, journal, is_new=manifest is not earlier)
            if journal.remaining:
                shared = KeyedInput(self._source).shared_names(self._limit) if self._saves_values else set()
                backend = make_backend(manifest.model_files)
                with _closed_meanwhile(backend, stack), self._signals.calling(backend.interrupt):
                    try:
                        backend.start(samples, journal.remaining)
                    except FilesChanged as error:
                        raise _Retry(str(error), error.changes) if manifest is earlier else error from None
                    del samples
                    # Only now: a model that does not load must not cost the results that --overwrite would replace.
                    under_way.enter_context(work)
                    gc.freeze()  # The workers would wait while a full collection walks every library's objects.
                    stack.callback(gc.unfreeze)
                    self._run_queries(backend, manifest, journal, early_stop, io, shared)
            else:
                under_way.enter_context(work)
            self._finish(manifest, journal, io)
        return self._summary

    def _choose_manifest(self, earlier: Manifest | None, overwrite: bool, changes: Sequence[str]) -> Manifest:
        """The earlier one, to resume, or a new one. `changes` are those that are already known."""
        folder = self._folder
        changes = [*changes, *earlier.changes(self._config, self._source)] if earlier else []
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
        outputs = [] if output is None else [output]
        manifest = Manifest.of(self._config, input=self._input_version(), outputs=outputs, overwriting=overwrite)
        folder.check_output((name, manifest.model_files.path(name)) for name in manifest.model_files.files)
        return manifest

    def _input_version(self) -> InputVersion:
        """A trial of the first rows does not wait for a large input to be hashed."""
        return InputVersion.of(self._source, hashed=self._limit is None)

    def _is_up_to_date(self, manifest: Manifest) -> bool:
        """Whether the output is the one that this run would write. The input must be the manifest's."""
        if not (manifest.finished and self._folder.output.exists() and manifest.columns == self._config.columns):
            return False
        total = manifest.succeeded + manifest.failed
        if manifest.limit != self._limit and total != len(self._shard.rows(self._source.count(self._limit))):
            return False
        if manifest.format == 1 and self._source.first_renumbered_row() is not None:
            return False
        if not manifest.records_name_files:
            return True
        return not any(self._stale_rows(range(total), self._folder.row_notes()))

    def _gather_results(self, manifest: Manifest, has_input: bool, prune: bool) -> None:
        earlier = EarlierResults(self._folder, manifest, self._source, self._shard.rows(0), self._note_once)
        earlier.restore(list(carried_stages(self._config)))
        if manifest.format == 1:
            earlier.upgrade()
            has_input = False
        if not has_input:
            earlier.follow_input(self._input_version(), self._limit, prune)

    def _stale_rows(self, rows: Iterable[int], notes: Iterable[tuple[bytes, Sequence[Any]]]) -> _StaleRows:
        """A row whose own file is gone keeps its result: no other version exists, and a new run could only lose it."""
        folder, stale, gone = os.path.realpath(self._config.folder), _StaleRows(array("q"), array("q")), 0
        for row, (_, files) in zip(rows, notes, strict=False):
            states = [RecordFile(*file).compare(folder) for file in files if not isinstance(file, str)]
            if "changed" in states:
                stale.changed.append(row)
            elif "gone" in states:
                gone += 1
            elif any(isinstance(file, str) and not (self._config.folder / file).exists() for file in files):
                stale.unsaved.append(row)
        if gone:
            self._note_once(f"{gone:,} records name files that are not found now. They keep their results.")
        return stale

    def _stale_in(self, manifest: Manifest, journal: Journal) -> _StaleRows:
        saved = array("q", filterfalse(journal.lacks, journal.rows) if manifest.records_name_files else ())
        return self._stale_rows(saved, journal.notes(saved))

    def _choose_rows(self, manifest: Manifest, journal: Journal, retry_failed: bool) -> None:
        """Have the journal forget the results that must be made again, and say how many are left."""
        reasons = "name files that have changed", "have lost a file that save wrote"
        for rows, reason in zip(self._stale_in(manifest, journal), reasons, strict=True):
            if rows:
                self._console.note(f"{len(rows):,} records {reason}, so they run again.")
                journal.forget(rows)
        if retry_failed:
            journal.forget(journal.failed_rows())
        summary = self._summary
        summary.queries, summary.resumed = len(journal.rows), len(journal.rows) - journal.remaining
        if summary.resumed:
            self._console.note(f"Resuming: {summary.resumed:,} of {summary.queries:,} queries are already done.")
        elif not summary.queries:
            self._console.note(f"{self._source} has no records for this job, so the output will be empty.")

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
            self._summary.note_error(error, self._signals)
            with suppress(OSError):  # The disk may be what failed.
                if manifest.model_files.revision != self._saved_revision:
                    self._save(manifest)
                self._report(journal)
            if self._summary.status == "stopped":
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
        self,
        backend: Backend,
        manifest: Manifest,
        journal: Journal,
        early_stop: EarlyStop,
        io: IOProcesses,
        shared: set[str],
    ) -> None:
        def before_saving(results: Sequence[Request]) -> None:
            """The manifest must say what results were made from before they are in the journal."""
            for result in results if self._saves_values else ():
                if result.error is None:
                    result.files = (*result.files, *self._saved_paths(result))
            if not manifest.records_name_files and any(result.files for result in results):
                manifest.records_name_files = True
                self._save(manifest)
            elif manifest.model_files.revision != self._saved_revision and time.monotonic() >= self._next_save_at:
                self._save(manifest)
            show_progress(journal)

        def mark_shared_name(record: Record | None) -> Record | None:
            if record:
                record.shares_id = folded_name(record.id) in shared
            return record

        with self._summary.timing(backend, self._console, len(journal.rows)) as show_progress, journal.appending():
            queries = io.start(backend.input_type)
            if shared:
                queries = map(mark_shared_name, queries)
            run_queries(queries, journal.remaining, backend, journal, early_stop, before_saving)

    def _saved_paths(self, result: Request) -> list[str]:
        *earlier, last = self._config.stages
        return [result.values[stage.label] for stage in earlier if stage.save] + [result.output] * bool(last.save)

    def _save(self, manifest: Manifest) -> None:
        began = time.monotonic()
        self._folder.save(manifest)
        self._saves, self._saved_revision = self._saves + 1, manifest.model_files.revision
        if self._saves > _PROMPT_SAVES:
            self._next_save_at = began + (time.monotonic() - began) * _PAUSE_PER_SECOND_SAVING

    def _finish(self, manifest: Manifest, journal: Journal, io: IOProcesses) -> None:
        started = time.monotonic()
        # Saved files may be moved away as they appear, or lie on other nodes, and the job must still finish.
        if rows := self._stale_in(manifest, journal).changed:
            raise _Retry(
                f"files that {len(rows):,} records name keep changing while the job runs; "
                "once they have stopped, the same command runs those records again"
            )
        self._check_input(manifest)
        digest = io.finish_output()
        if self._source.columns.carries:  # They have only now been read.
            self._check_input(manifest)
        self._folder.publish(manifest, digest)
        self._summary.status, self._summary.write_seconds = "finished", time.monotonic() - started
        self._report(journal)
        if (report := self._summary.pipeline) and report.stages:
            manifest.uses_ids = self._saves_values or any(stage.draws for stage in report.stages)
        manifest.finished, manifest.overwriting = True, False
        manifest.columns, manifest.limit = self._config.columns, self._limit
        manifest.succeeded, manifest.failed, manifest.truncated = journal.succeeded, journal.failed, journal.truncated
        manifest.needs_journal = bool(journal.failed) or journal.has_later_rows
        self._folder.save(manifest)
        self._folder.tidy(manifest)

    def _check_input(self, manifest: Manifest) -> None:
        """An input that has been removed costs the output nothing, unless it carries columns."""
        is_gone = self._source.is_one_file and not os.path.exists(self._source.files[0].path)  # noqa: PTH110
        if not (is_gone and not self._source.columns.carries) and not manifest.input.is_of(self._source):
            manifest.input = InputVersion()  # The results may come from either version, and their keys tell which.
            self._folder.save(manifest)
            raise PipelineError(f"{self._source} changed while the job ran; {RUN_AGAIN}")

    def _report(self, journal: Journal) -> None:
        summary = self._summary
        summary.succeeded, summary.failed, summary.truncated = journal.succeeded, journal.failed, journal.truncated
        if summary.status == "finished":
            failed = journal.saved(islice(journal.failed_rows(), min(journal.failed, ERRORS_SHOWN)))
            summary.first_errors = [Result(each.result.id, error=each.result.error) for each in failed]
        self._folder.write(self._folder.report, summary.to_json())


@contextmanager
def _closed_meanwhile(backend: Backend, until: ExitStack) -> Iterator[None]:
    """Close the backend in a thread after the block, so that the output need not wait for the workers to exit."""
    thread = until.enter_context(ThreadPoolExecutor(1))
    try:
        yield
    finally:
        until.callback(thread.submit(backend.close).result)
