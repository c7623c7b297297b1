"""A running chain, for Python code."""

import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
from torch import Tensor

from stepline.api.bundles import Bundler
from stepline.api.mapping import InOrder, returned_or_raised
from stepline.api.results import Result, Stream
from stepline.api.stage import Stage, validated
from stepline.config import Config, load_config
from stepline.errors import PipelineError
from stepline.runtime import Query, Report, Runtime
from stepline.runtime.driver import Driver
from stepline.workers.values import to_arrays

_log = logging.getLogger("stepline")


class Pipeline:
    """Runs each model in its own process. The workers start on `with`, or on first use. Any thread may call it.

    `settings` are those of a config: `seed`, `placement`, `mps` and `tf32`.
    `max_streams` is how many streams with live input may be open at once.
    """

    def __init__(self, stages: Sequence[Any] | Config, *, max_streams: int = 64, **settings: Any) -> None:
        if isinstance(stages, Config):
            self._config = validated(Config, "Pipeline", **dict(stages) | settings)
        else:
            described = [(stage if isinstance(stage, Stage) else Stage(stage)).settings for stage in stages]
            self._config = validated(Config, "Pipeline", stages=described, **settings)
        self._max_streams = max_streams
        self._field_names = {"max_steps", *(name for stage in self._config.stages for name in stage.context)}
        self._ids = itertools.count()
        self._starting = threading.Lock()
        self._driver: Driver | None = None
        self._closed = False

    @classmethod
    def from_config(cls, path: str | PathLike[str], overrides: Sequence[str] = (), **settings: Any) -> Self:
        """`overrides` are as for `--set`: `["stages.0.slots=64"]`."""
        return cls(load_config(str(path), overrides), **settings)

    def __enter__(self) -> Self:
        self._started()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, sequence: Any, id: Any = None, **fields: Any) -> Result:
        """Start one query; waits only while the backlog is full. `fields` are `context` values and `max_steps`."""
        driver = self._started()
        query = self._query(self._snapshot(sequence, driver), id, fields)
        result = Result(driver, query)
        driver.submit(query)
        return result

    def map(self, sequences: Iterable[Any], **fields: Any) -> Iterator[Any]:
        """The outputs, in order, reading only a bounded way ahead. Ids count from 0.

        A failed query raises `QueryError` at its turn, and the iterator can go on after it.
        """
        return map(returned_or_raised, self._submit_ahead(sequences, fields))

    def stream(self, sequence: Any, id: Any = None, **fields: Any) -> Stream:
        """Outputs as they appear. If `sequence` is an iterator, each step that it yields runs at once."""
        driver = self._started()
        if isinstance(sequence, Iterator):
            return Stream(
                driver,
                self._query(None, id, fields, stream=True, live=True),
                (self._snapshot(x, driver) for x in sequence),
            )
        return Stream(driver, self._query(self._snapshot(sequence, driver), id, fields, stream=True), None)

    def report(self) -> Report:
        """Devices, MPS, graphs, fusion and the steps run so far."""
        return (self._driver or self._started()).report()

    def close(self) -> None:
        """Stop the workers. Unfinished queries raise `PipelineError`."""
        with self._starting:
            self._closed = True
        if self._driver:
            self._driver.close()

    def _started(self) -> Driver:
        with self._starting:
            if self._closed:
                raise PipelineError("the pipeline is closed")
            if self._driver is None:
                runtime = Runtime(self._config, _log.warning, self._max_streams)
                try:
                    runtime.start(None)
                except BaseException:
                    runtime.close()
                    raise
                self._driver = Driver(runtime)
            return self._driver

    def _query(self, value: Any, id: Any, fields: dict[str, Any], **options: Any) -> Query:
        number = next(self._ids)
        return Query(value, number if id is None else id, self._known(fields), **options)

    def _known(self, fields: dict[str, Any]) -> dict[str, Any]:
        if unknown := fields.keys() - self._field_names:
            raise TypeError(f"no stage has {min(unknown)!r} in its context; the fields are {sorted(self._field_names)}")
        return _copy(fields)

    @staticmethod
    def _snapshot(value: Any, driver: Driver) -> Any:
        """The caller may reuse its buffer at once. Tensors stay tensors for `encode`."""
        if not isinstance(value, Tensor):
            return _copy(value)
        return value.detach().to("cpu", copy=True) if driver.runtime.encodes else to_arrays(value)

    def _submit_ahead(self, sequences: Iterable[Any], fields: dict[str, Any]) -> Iterator[Any]:
        driver, fields = self._started(), self._known(fields)
        bundler = Bundler(driver.runtime, partial(self._snapshot, driver=driver), fields)
        with closing(InOrder(driver, bundler, self._config.stages[-1].keep == "last")) as pending:
            for query in bundler.queries(sequences):
                for _ in range(query.size):
                    next(self._ids)  # Default ids count every sequence, so a later `submit` draws other numbers.
                pending.submit(query)
                # Finished outputs wait here for the slowest before them, while later queries keep the batch full.
                yield from pending.take(leave=2 * driver.runtime.capacity)
            yield from pending.take(leave=0)


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copy(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_copy(step) for step in value] if value and not isinstance(value[0], int | float) else value.copy()
    return value.copy() if isinstance(value, np.ndarray) else to_arrays(value)
