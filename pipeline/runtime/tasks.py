"""Coroutines that the runtime's own loop drives, so that a record's way through the graph reads from top to bottom.

An asyncio loop cannot do this: it belongs to one thread, may not run inside another loop, and cancels a turn late.
"""

from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class QueryFailure(Exception):
    """One query cannot go on."""

    def __init__(self, reason: str, refused: bool = False) -> None:
        self.reason, self.refused = reason, refused


class Signal:
    """Awaiting it waits for the next `notify`."""

    waiters: tuple["Task[Any]", ...] = ()

    def __await__(self) -> Generator["Signal", None, Any]:
        yield self

    def notify(self) -> None:
        """The waiters go on in their loop's next `run`, never inside this call."""
        for task in self.waiters:
            task.loop.ready.append(task)
        self.waiters = ()


class Promise(Signal, Generic[T]):
    """A value that comes later. If it is a `QueryFailure`, awaiting it raises that."""

    is_set = False
    value: Any = None

    def __await__(self) -> Generator[Signal, None, T]:
        if not self.is_set:
            yield self
        if isinstance(self.value, QueryFailure):
            raise QueryFailure(self.value.reason, self.value.refused)
        return self.value

    def set(self, value: T | QueryFailure) -> None:
        self.is_set, self.value = True, value
        self.notify()


class Task(Promise[T]):
    """A running coroutine. When it ends, so do the tasks that it has started.

    A `QueryFailure` ends the nearest task around it that has an `on_end`, and becomes that task's value.
    """

    def __init__(
        self,
        loop: "Loop",
        coroutine: Coroutine[Any, Any, T],
        parent: "Task[Any] | None",
        on_end: Callable[[], None] | None,
    ) -> None:
        self.loop, self._parent, self._on_end = loop, parent, on_end
        self._coroutine: Coroutine[Any, Any, T] | None = coroutine
        self._children: dict[Task[Any], None] = {}
        if self._parent:
            self._parent._children[self] = None

    def resume(self) -> None:
        if self._coroutine is None:
            return
        try:
            self._coroutine.send(None).waiters += (self,)
        except StopIteration as stop:
            self._end(stop.value)
        except QueryFailure as failure:
            self._fail(failure.with_traceback(None))
        except RecursionError:
            self._fail(QueryFailure("a value is nested too deeply", refused=True))

    def fail(self, failure: QueryFailure) -> None:
        """End it from outside, in the loop's next `run`. Any task may be running now."""

        async def raising() -> None:
            raise failure

        if self._coroutine:
            self.loop.ready.append(Task(self.loop, raising(), self, None))

    def cancel(self) -> None:
        """Its `finally` blocks run now."""
        if (coroutine := self._coroutine) is None:
            return
        for child in list(self._children):
            child.cancel()
        coroutine.close()
        if self._parent:
            del self._parent._children[self]
        self._coroutine = self._parent = self._on_end = None

    def _fail(self, failure: QueryFailure) -> None:
        if self._on_end or self._parent is None:
            self._end(failure)
        else:
            self._parent._fail(failure)

    def _end(self, value: T | QueryFailure) -> None:
        on_end = self._on_end
        self.cancel()
        self.set(value)
        if on_end:
            on_end()


class Loop:
    def __init__(self) -> None:
        self.ready: deque[Task[Any]] = deque()
        self.current: Task[Any] | None = None

    def spawn(self, coroutine: Coroutine[Any, Any, T], on_end: Callable[[], None] | None = None) -> Task[T]:
        self.ready.append(task := Task(self, coroutine, self.current, on_end))
        return task

    def run(self) -> None:
        """Go on until every task waits."""
        while self.ready:
            self.current = self.ready.popleft()
            self.current.resume()
        self.current = None


class Growing(Signal, Generic[T]):
    """A list that notifies as it grows, and when it is complete."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.is_complete = False

    def add(self, item: T) -> None:
        self.items.append(item)
        self.notify()

    def complete(self) -> None:
        self.is_complete = True
        self.notify()

    async def take(self) -> list[T]:
        """For its only reader: remove what has come, waiting for something. It is empty only at the end."""
        while not (self.items or self.is_complete):
            await self
        items, self.items = self.items, []
        return items
