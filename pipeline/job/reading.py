"""The queries that a job still has to run, read in its own process or ahead of it in another."""

import pickle
import time
from collections.abc import Iterator
from typing import Any

from stepline.config import Config
from stepline.errors import PipelineError, SetupError
from stepline.formats import Source
from stepline.job.aside import HUNG_UP, Line
from stepline.job.journal import Journal
from stepline.runtime import Finished, Query
from stepline.runtime.inputs import as_arrays

# The workers wait for a poll to get their next queries, so reading takes no longer than this at a time.
READ_SECONDS = 0.001

Reading = Iterator[Query | Finished | None]
"""A query or a malformed record's failure for each missing row, and None wherever the next may take a while.

Past the end of the file, it raises.
"""


def read_missing(source: Source, journal: Journal) -> Reading:
    for row, entry in enumerate(source.entries()):
        yield source.parse(row, entry) if journal.lacks(row) else None
    raise PipelineError(f"{source.path} was cut short while the job ran; restore it and run again")


def receive_missing(line: Line) -> Reading:
    """From `send_missing`."""
    while True:
        if not line.incoming.poll(READ_SECONDS):
            yield None
            continue
        try:
            batch = line.incoming.recv()
        except HUNG_UP:
            raise PipelineError("the process that reads the input died; the same command resumes") from None
        if isinstance(batch, Exception):
            raise batch
        for value, query_id, fields, row, error in batch:
            query = Query(value, query_id, fields, tag=row)
            yield query if error is None else Finished(query, error=error)


def send_missing(line: Line, config: Config) -> None:
    """Runs aside. It is told the journal, and whether inputs may become arrays, once the models have loaded."""
    source = Source(config)
    journal, makes_arrays = line.incoming.recv()
    batch, due = [], 0.0
    try:
        for parsed in filter(None, read_missing(source, journal)):
            query, error = (parsed, None) if isinstance(parsed, Query) else (parsed.query, parsed.error)
            value = as_arrays(query.input) if makes_arrays else query.input
            batch.append((value, query.id, query.fields, query.tag, error))
            if time.monotonic() > due:
                _send(line, batch)
                batch, due = [], time.monotonic() + READ_SECONDS
    except (SetupError, PipelineError) as ending:  # The job hears of it only if it asks for more.
        _send(line, batch)
        line.tell(ending)


def _send(line: Line, batch: list[Any]) -> None:
    try:
        line.outgoing.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    except RecursionError:
        for record in batch if len(batch) > 1 else [_too_deep(*batch[0])]:
            _send(line, [record])


def _too_deep(value: object, query_id: object, fields: object, row: object, error: object) -> tuple[object, ...]:
    return None, row if isinstance(query_id, list | dict) else query_id, {}, row, "input: it is nested too deeply"
