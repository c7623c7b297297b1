"""`Pipeline.run`: from dicts to requests, and from finished requests to the records that a job would write."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stepline.api.in_order import Waiter
from stepline.api.snapshot import copy_steps, copy_value
from stepline.config import Config
from stepline.config.graph import columns_read, reads_query
from stepline.config.names import QUERY, carried_stages, check_columns
from stepline.config.schema import ALL_COLUMNS
from stepline.errors import LateSetupError, SetupError
from stepline.runtime.request import Request, Status
from stepline.runtime.thread import RuntimeThread


class RecordRun(Waiter):
    """The records of one `run`. A record without an id gets its place, counted from 0."""

    def __init__(self, config: Config, thread: RuntimeThread, copy: Callable[[Any], Any]) -> None:
        super().__init__(thread)
        self._config, self._copy = config, copy
        self._needs_input = reads_query(config)
        self._copies = field_copies(config)
        self._stages = carried_stages(config)
        self._columns = [name for name in config.columns if name not in self._stages]
        self._pending: deque[tuple[Request, dict[str, Any]]] = deque()

    def results(self, records: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """An error of `records` itself is raised after the results before it."""
        try:
            try:
                for number, record in enumerate(records):
                    self._submit(number, record)
                    yield from self._take(leave=2 * self._thread.runtime.scheduler.capacity)
            except Exception:
                yield from self._take(leave=0)
                raise
            yield from self._take(leave=0)
        finally:
            for request, _ in self._pending:
                self._thread.cancel(request)

    def _submit(self, number: int, record: Mapping[str, Any]) -> None:
        if not isinstance(record, Mapping):
            raise TypeError(
                f"run takes dicts, and record {number} is a {type(record).__name__}; for bare inputs use map"
            )
        names = self._config.fields
        if not number:
            self._check_columns(list(record))
        request = Request(None, record.get(names.id, number), listener=self)
        try:
            if self._needs_input and record.get(names.input) is None:
                raise ValueError(f"it has no {names.input}")
            request.input = self._copy(record[names.input]) if self._needs_input else None
            request.fields = {name: copy(record[name]) for name, copy in self._copies.items() if name in record}
        except Exception as error:
            request.fail(f"the record cannot be used: {error}").status = Status.DONE
        columns = self._carried(record)
        self._pending.append((request, columns))
        if request.error is None:
            self._thread.submit(request, more=True)

    def _check_columns(self, columns: list[str]) -> None:
        check_columns(self._config, columns, "the first record")
        if self._needs_input and (name := self._config.fields.input) not in columns:
            raise SetupError(
                f"the first record has no {name!r}, but only {', '.join(map(str, columns))}; "
                "name the input's key, as in Pipeline(..., fields={'input': 'text'})"
            )
        if unknown := set(self._columns) - {ALL_COLUMNS, QUERY, "id", *columns}:
            raise SetupError(f"columns names {min(unknown)}, which is no stage and no key of the first record")

    def _carried(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """As in a job, a column whose name a result has already is called `input.NAME`."""
        taken, columns = {"id", "output", "error", "truncated", *self._stages}, {}
        for wanted in self._columns:
            for name in record if wanted == ALL_COLUMNS else [wanted]:
                if not name == self._config.fields.id == "id":
                    value = record.get(self._config.fields.input if wanted == QUERY else name)
                    columns[f"input.{name}" if name in taken else name] = value
        return columns

    def _take(self, leave: int) -> Iterator[dict[str, Any]]:
        """The results that are due, waiting for them while more than `leave` are pending."""
        while self._pending and self._is_done(self._pending[0][0], wait=len(self._pending) > leave):
            request, columns = self._pending.popleft()
            if request.failed_to_start:
                raise LateSetupError(request.error)
            result = {"output": request.output} if request.error is None else {"error": request.error}
            truncated = {"truncated": True} if request.truncated and request.error is None else {}
            yield {"id": request.id, **result, **truncated, **columns, **request.values}


def field_copies(config: Config) -> dict[str, Callable[[Any], Any]]:
    """The fields that a query may have, and how each is copied. A codec gets a column as the caller gave it."""
    numbers = ["max_steps", *(name for stage in config.stages for name in stage.context)]
    return dict.fromkeys(columns_read(config), copy_value) | dict.fromkeys(numbers, copy_steps)
