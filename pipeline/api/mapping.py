"""The queries of one `map`, whose outputs go to the caller in order."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from stepline.api.bundles import Bundler, split
from stepline.api.results import Channel, as_tensors
from stepline.errors import QueryError
from stepline.runtime import Finished, Query
from stepline.runtime.driver import Driver


class InOrder:
    """A future for each query would cost more than all its other work, in garbage collection."""

    def __init__(self, driver: Driver, bundler: Bundler, keeps_last: bool) -> None:
        self._driver, self._bundler, self._keeps_last = driver, bundler, keeps_last
        self._channel = Channel()
        self._pending: deque[Query] = deque()
        self._pending_sequences = 0
        self._outcomes: dict[Query, Any] = {}
        self._error: BaseException | None = None

    def submit(self, query: Query) -> None:
        self._pending.append(query)
        self._pending_sequences += query.size
        self._send(query)

    def take(self, leave: int) -> Iterator[Any]:
        """The outputs and errors that are due, waiting for them while more than `leave` sequences are pending."""
        items, pending, outcomes = self._channel.items, self._pending, self._outcomes
        while pending:
            if pending[0] in outcomes or self._error:
                query = pending.popleft()
                self._pending_sequences -= query.size
                outcome = outcomes.pop(query, self._error)
                if not query.lengths:
                    yield outcome
                elif outcome is self._error:
                    yield from [outcome] * query.size
                else:
                    yield from split(outcome, None if self._keeps_last else query.lengths)
            elif not items.empty():
                self._collect(items.get())
            elif self._pending_sequences > leave:
                if not pending[-1].lengths:
                    self._driver.pause()
                self._collect(items.get())
            else:
                return

    def close(self) -> None:
        for query in self._pending:
            self._driver.cancel(query)

    def _send(self, query: Query) -> None:
        query.tag = self._channel
        if not query.lengths:
            self._driver.submit(query, more=True)
        elif self._driver.runtime.room > 0:
            self._driver.post(query)  # Waiting for the driver's lock would keep the two threads from overlapping.
        else:
            self._driver.submit(query)
            self._driver.pause()

    def _collect(self, item: object) -> None:
        items = self._channel.items
        if isinstance(item, Finished) and item.query.lengths:
            self._note(item)
            return
        with self._driver.lock:  # torch lets go of the GIL in every call, and each time it could change hands.
            for each in [item, *(items.get() for _ in range(items.qsize()))]:
                self._note(each)

    def _note(self, item: object) -> None:
        if isinstance(item, Finished):
            query = item.query
            if item.error is None:
                self._outcomes[query] = as_tensors(item.output)
            elif query.lengths:
                self._replace(query, self._bundler.undo(query, query.lengths))
            else:
                self._outcomes[query] = QueryError(item.error)
            query.input = None
        elif isinstance(item, BaseException):
            self._error = item

    def _replace(self, bundle: Query, members: list[Query]) -> None:
        place = self._pending.index(bundle)
        self._pending.rotate(-place)
        self._pending.popleft()
        self._pending.extendleft(reversed(members))
        self._pending.rotate(place)
        for member in members:
            self._send(member)


def returned_or_raised(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
