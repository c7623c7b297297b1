"""`Pipeline.run`: from dicts to requests, and from finished requests to the records that a job would write."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from stepline.api.in_order import Waiter
from stepline.api.snapshot import copy_steps, copy_value
from stepline.config import Config
from stepline.config.graph import columns_read, reads_query
from stepline.errors import LateSetupError, SetupError
from stepline.formats.columns import ID, INPUT, InputColumns, RecordError
from stepline.formats.inputs import SAMPLES
from stepline.runtime.request import Request, Status
from stepline.runtime.thread import RuntimeThread


class RecordRun(Waiter):
    """The records of one `run`. A record without an id gets its place, counted from 0."""

    def __init__(self, config: Config, thread: RuntimeThread, copy: Callable[[Any], Any]) -> None:
        super().__init__(thread)
        self._config, self._copy, self._columns = config, copy, InputColumns(config)
        self._needs_input = reads_query(config)
        self._copies = field_copies(config)
        self._pending: deque[tuple[Request, dict[str, Any]]] = deque()

    def results(self, records: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """An error of `records` itself is raised after the results before it."""
        try:
            try:
                for number, record in enumerate(self._checked(map(_as_dict, records))):
                    self._submit(number, record)
                    yield from self._take(leave=2 * self._thread.runtime.scheduler.capacity)
            except Exception:
                yield from self._take(leave=0)
                raise
            yield from self._take(leave=0)
        finally:
            for request, _ in self._pending:
                self._thread.cancel(request)

    def _checked(self, records: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Refuses a name that none of the first records has. It reads ahead only while one has yet to turn up."""
        columns, first = self._columns, list[dict[str, Any]]()
        try:
            has_input = False
            while len(first) < SAMPLES and (columns.unseen() or not has_input):
                first.append(record := next(records))
                columns.pick(record)
                has_input = has_input or columns.has_input(record)
        except StopIteration:
            pass
        except Exception:
            yield from first
            raise
        columns.refuse_bad_names("the first records")
        if first and not has_input:
            raise SetupError(
                f"the first records have no {columns.names[INPUT]!r}, but only {', '.join(first[0])}; "
                "name the input's key, as in Pipeline(..., fields={'input': 'text'})"
            )
        yield from chain(first, records)

    def _submit(self, number: int, record: dict[str, Any]) -> None:
        request, cells = Request(None, number, listener=self), list(record.values())
        try:
            by_role = {role: cells[place] for role, place in self._columns.find(tuple(record)).items()}
            request.id = by_role.pop(ID, number)
            value = by_role.pop(INPUT) if INPUT in by_role else RecordError(self._columns.missing(INPUT, record))
            fields = {name: each for name, each in by_role.items() if each is not None}
            if problem := self._columns.problem(value, fields):
                raise RecordError(problem)
            request.input = self._copy(value) if self._needs_input else None
            request.fields = {name: self._copies[name](each) for name, each in fields.items()}
        except Exception as error:
            request.fail(f"input: record {number}: {error}").status = Status.DONE
        self._pending.append((request, self._columns.pick(record) if self._columns.carries else {}))
        if request.error is None:
            self._thread.submit(request, more=True)

    def _take(self, leave: int) -> Iterator[dict[str, Any]]:
        """The results that are due, waiting for them while more than `leave` are pending."""
        while self._pending and self._is_done(self._pending[0][0], wait=len(self._pending) > leave):
            request, columns = self._pending.popleft()
            if request.failed_to_start:
                raise LateSetupError(request.error)
            result = {"output": request.output} if request.error is None else {"error": request.error}
            truncated = {"truncated": True} if request.truncated and request.error is None else {}
            yield {"id": request.id, **result, **truncated, **columns, **request.values}


def _as_dict(record: Mapping[Any, Any]) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise TypeError(f"run takes dicts, and it got a {type(record).__name__}; for bare inputs use map")
    return {str(key): value for key, value in record.items()}


def field_copies(config: Config) -> dict[str, Callable[[Any], Any]]:
    """The fields that a query may have, and how each is copied. A codec gets a column as the caller gave it."""
    numbers = ["max_steps", *(name for stage in config.stages for name in stage.context)]
    return dict.fromkeys(columns_read(config), copy_value) | dict.fromkeys(numbers, copy_steps)
