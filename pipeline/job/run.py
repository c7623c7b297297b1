"""One run of a job: decide whether to resume, run what is missing, write the output."""

import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from stepline.config import Config
from stepline.console import Console
from stepline.errors import Interrupted, PipelineError, SetupError
from stepline.formats import Source, read_queries, result_writer
from stepline.formats.results import to_json
from stepline.job.dependencies import model_files
from stepline.job.folder import JobFolder
from stepline.job.io_processes import IOProcesses
from stepline.job.journal import Journal, holds_a_success
from stepline.job.loop import Backend, EarlyStop, Loop
from stepline.job.manifest import INPUT, FileMark, Fingerprint, Manifest
from stepline.job.shard import Shard
from stepline.job.summary import Summary
from stepline.signals import Signals

_ERRORS_SHOWN = 5


class Job:
    def __init__(self, config: Config, console: Console, signals: Signals, shard: Shard | None = None) -> None:
        self._config, self._console, self._signals = config, console, signals
        self._source = Source(config)
        if config.output is None:
            raise SetupError("there is no output file; name one with `output:` in the config, or with -o")
        result_writer(config.output)  # Refuses an unknown ending.
        self._shard = shard or Shard(0, 1)
        self._folder = JobFolder(shard.output(config.output) if shard else config.output)
        self._files = {INPUT: self._source.path, **model_files(config)}
        _check_output(self._folder, self._files)
        self._summary = Summary(str(self._folder.output))

    def run(self, make_backend: Callable[[], Backend], overwrite: bool = False, retry_failed: bool = False) -> Summary:
        samples = [query.input for query in read_queries(self._config)]
        with self._folder.locked(), ExitStack() as stack, ExitStack() as under_way:
            earlier = self._folder.load(overwrite)
            manifest = self._choose_manifest(earlier, overwrite)
            if manifest.finished and self._folder.output.exists() and not (retry_failed and manifest.failed):
                self._console.note("Nothing to do: the job has already finished.")
                self._folder.tidy(manifest)
                total = manifest.succeeded + manifest.failed
                return Summary(self._summary.output, "finished", total, manifest.succeeded, manifest.failed, total)

            journal = Journal(self._folder.journal, self._shard.rows(self._source.count()))
            if manifest is earlier:
                journal.load()
            early_stop = EarlyStop(journal)
            if retry_failed:
                journal.forget_failures()
            self._announce(journal)

            io = stack.enter_context(IOProcesses(self._config, self._folder, journal))
            work = self._working(manifest, journal, is_new=manifest is not earlier)
            if journal.remaining:
                with _closed_meanwhile(make_backend(), stack) as backend, self._signals.calling(backend.interrupt):
                    backend.start(samples, journal.remaining)
                    io.choose_input_form(samples, backend.encodes)
                    del samples
                    # Only now: a model that does not load must not cost the results that --overwrite would replace.
                    under_way.enter_context(work)
                    self._run_queries(backend, journal, early_stop, io)
            else:
                under_way.enter_context(work)
            self._finish(manifest, journal, io)
        return self._summary

    def _choose_manifest(self, earlier: Manifest | None, overwrite: bool) -> Manifest:
        """The earlier one, to resume, or a new one."""
        folder = self._folder
        fingerprint = Fingerprint.of(self._config, self._files, earlier.fingerprint if earlier else None)
        changes = fingerprint.changes_since(earlier.fingerprint) if earlier else []
        output = folder.output_digest()
        is_foreign = output is not None and not (earlier and output in earlier.outputs)
        if earlier and not changes and not is_foreign:
            # A scheduler repeats a pre-empted command as it was, and must not lose its work each time.
            if not overwrite or earlier.overwriting:
                return earlier
        elif not overwrite:
            if changes and (output or holds_a_success(folder.journal)):
                raise SetupError(
                    f"this is not the job that {folder.path} holds: {'; '.join(changes)}. "
                    "Pass --overwrite to discard its results and start again, or choose another output"
                )
            if is_foreign:
                raise SetupError(
                    f"the output {folder.output} exists, and is not a file that this job wrote. "
                    "Pass --overwrite to replace it, or choose another output"
                )
        return Manifest(fingerprint=fingerprint, outputs=[output] if output else [], overwriting=overwrite)

    def _announce(self, journal: Journal) -> None:
        summary = self._summary
        summary.queries, summary.resumed = len(journal.rows), len(journal.rows) - journal.remaining
        if summary.resumed:
            self._console.note(f"Resuming: {summary.resumed:,} of {summary.queries:,} queries are already done.")
        elif not summary.queries:
            self._console.note(f"{self._source.path} has no records for this job, so the output will be empty.")

    @contextmanager
    def _working(self, manifest: Manifest, journal: Journal, is_new: bool) -> Iterator[None]:
        """Marks the job as under way, and writes the report however the run ends."""
        if is_new:
            self._folder.discard_results()
        manifest.finished = False
        self._folder.save(manifest)
        try:
            yield
        except Exception as error:
            stopped = isinstance(error, Interrupted) or self._signals.received
            self._summary.status, self._summary.reason = ("stopped", None) if stopped else ("failed", str(error))
            with suppress(OSError):  # The disk may be what failed.
                self._report(journal)
            if stopped:
                self._console.note(f"The results so far are saved in {self._folder.path}; the same command resumes.")
            elif isinstance(error, OSError):
                raise PipelineError(f"{error}. Free some space or mend the cause; the same command resumes") from None
            raise

    def _run_queries(self, backend: Backend, journal: Journal, early_stop: EarlyStop, io: IOProcesses) -> None:
        summary, started = self._summary, time.monotonic()
        try:
            with journal.appending(), self._console.progress(summary.queries, summary.resumed) as progress:
                Loop(io.start(), backend, journal, early_stop).run(
                    lambda: progress.show(journal.succeeded, journal.failed, backend.steps)
                )
        finally:
            summary.seconds = time.monotonic() - started
            summary.pipeline = backend.report()
            summary.steps = backend.steps  # The report has brought it up to date.
            summary.steps_per_second = summary.steps / summary.seconds

    def _finish(self, manifest: Manifest, journal: Journal, io: IOProcesses) -> None:
        started = time.monotonic()
        mark = manifest.fingerprint.files[INPUT]
        if self._source.path.exists() and FileMark.of(self._source.path, mark).sha256 != mark.sha256:
            # The results may come from either version, so neither may resume them.
            manifest.fingerprint.files[INPUT] = FileMark(sha256="")
            self._folder.save(manifest)
            raise PipelineError(f"{self._source.path} changed while the job ran; pass --overwrite to start again")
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
            failures = islice(journal.failures(), min(journal.failed, _ERRORS_SHOWN))
            summary.first_errors = [{"id": failure.id, "error": failure.error} for failure in failures]
        self._folder.write(self._folder.report, json.dumps(json.loads(to_json(asdict(summary))), indent=2).encode())


@contextmanager
def _closed_meanwhile(backend: Backend, until: ExitStack) -> Iterator[Backend]:
    """After the block its workers exit in the background, so that the output need not wait for them."""
    thread = until.enter_context(ThreadPoolExecutor(1))
    try:
        yield backend
    finally:
        until.callback(thread.submit(backend.close).result)


def _check_output(folder: JobFolder, sources: dict[str, Path]) -> None:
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
