"""Who reads a job's input and writes its output: for a large job two processes of their own, and else the job."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from stepline.config import Config
from stepline.formats import Source, result_writer
from stepline.job.aside import Line, aside
from stepline.job.folder import JobFolder
from stepline.job.journal import Journal
from stepline.job.reading import Reading, read_missing, receive_missing, send_missing
from stepline.job.writing import wait_for_draft, write_behind
from stepline.runtime import inputs

# With fewer queries to run than this, the processes would cost more to start than they save.
_LARGE = 1024


class Clerks(ExitStack):
    """The processes start on entry, so that they are ready by the time the models are."""

    def __init__(self, config: Config, folder: JobFolder, journal: Journal) -> None:
        super().__init__()
        self._config, self._folder, self._journal = config, folder, journal
        self._reader: Line | None = None
        self._writer: Line | None = None
        self._makes_arrays = False

    def __enter__(self) -> Self:
        if self._journal.remaining >= _LARGE:
            self._reader = self.enter_context(aside(send_missing, self._config))
            self._writer = self.enter_context(aside(write_behind, self._folder.output, self._folder.draft))
        return self

    def learn(self, samples: Sequence[Any], encodes: bool) -> None:
        """`encode` must get each value as it stands in the file. So must a runtime that has yet to see its type."""
        self._makes_arrays = bool(self._reader and not encodes and inputs.infer(samples, None)[0])

    def begin(self) -> Reading:
        """Call once the journal is open for appending, which has cut its torn tail."""
        if not (self._reader and self._writer):
            return read_missing(Source(self._config), self._journal)
        self._reader.tell((self._journal, self._makes_arrays))
        self._writer.tell(self._journal)
        return receive_missing(self._reader)

    def finish_draft(self) -> str:
        """Returns its SHA-256."""
        output = self._folder.output
        digest = wait_for_draft(self._writer) if self._writer else None
        return digest or self._folder.draft_for(output, lambda file: result_writer(output)(file, self._journal))
