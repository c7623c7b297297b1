"""A running pipeline, for Python code."""

import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from os import PathLike
from typing import Any, Self

from stepline.api.in_order import InOrder
from stepline.api.records import RecordRun, field_copies
from stepline.api.results import Result, Stream, split_tensor
from stepline.api.snapshot import copy_steps, copy_value
from stepline.api.stage import Stage, validated
from stepline.config import Config, load_config
from stepline.config.names import check_names
from stepline.errors import PipelineError, SetupError
from stepline.runtime import Report, Request, Runtime
from stepline.runtime.thread import RuntimeThread

_log = logging.getLogger("stepline")


class Pipeline:
    """Runs each model in its own process. The workers start on `with`, or on first use. Any thread may call it.

    `settings` are those of a config: `seed`, `placement`, `mps`, `peer_copies` and `tf32`, and for `run`
    `columns` and `fields`.
    `max_streams` is how many streams with live input may be open at once.
    """

    def __init__(self, stages: Sequence[Any] | Config, *, max_streams: int = 256, **settings: Any) -> None:
        if isinstance(stages, Config):
            self._config = validated(Config, "Pipeline", **dict(stages) | settings)
        else:
            described = [(stage if isinstance(stage, Stage) else Stage(stage)).settings for stage in stages]
            self._config = validated(Config, "Pipeline", stages=described, **settings)
        if unused := settings.keys() & {"input", "output"}:
            raise SetupError(f"Pipeline: {min(unused)} is for a job's files, and a Pipeline has none; remove it")
        if type(max_streams) is not int or max_streams < 0:
            raise SetupError(f"Pipeline: max_streams should be a whole number, not {max_streams!r}")
        self._max_streams = max_streams
        check_names(self._config)
        self._field_copies = field_copies(self._config)
        self._ignores_max_steps = not any(stage.max_steps for stage in self._config.stages)
        self._ids = itertools.count()
        self._starting = threading.Lock()
        self._thread: RuntimeThread | None = None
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
        """Start one query; waits only while the backlog is full. `fields` are its columns and `max_steps`."""
        thread = self._started()
        request = self._request(sequence, self._id(id), self._known(fields))
        result = Result(thread, request)
        if request.error is None:
            thread.submit(request)
        else:
            result.deliver([request])
        return result

    def map(self, sequences: Iterable[Any], **fields: Any) -> Iterator[Any]:
        """The outputs, in order, reading only a bounded way ahead. Ids count from 0.

        A failed query raises `QueryError` at its turn, and the iterator can go on after it. So does an error of
        `sequences` itself, after all the outputs before it.
        """
        return itertools.chain.from_iterable(self._outcomes(sequences, fields))

    def run(self, records: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """The records that a job would write for these, in order, reading only a bounded way ahead.

        A record that fails has an `error` in place of its `output`.
        """
        thread = self._started()
        return RecordRun(self._config, thread, self._copy).results(records)

    def stream(self, sequence: Any, id: Any = None, **fields: Any) -> Stream:
        """Outputs as they appear. If `sequence` is an iterator, each step that it yields runs at once."""
        thread, fields, is_live = self._started(), self._known(fields), isinstance(sequence, Iterator)
        request = self._request(None if is_live else sequence, self._id(id), fields)
        request.stream, request.live = True, is_live
        return Stream(thread, request, map(self._copy, sequence) if is_live else None)

    def report(self) -> Report:
        """Devices, MPS, graphs, fusion and the steps run so far."""
        thread = self._thread or self._started()
        thread.check_process()
        return thread.report()

    def close(self) -> None:
        """Stop the workers. Unfinished queries raise `PipelineError`."""
        with self._starting:
            self._closed = True
        if self._thread:
            self._thread.close()

    def _started(self) -> RuntimeThread:
        if self._thread:
            self._thread.check_process()
        with self._starting:
            if self._closed:
                raise PipelineError("the pipeline is closed")
            if self._thread is None:
                runtime = Runtime(self._config, _log.warning, self._max_streams, split=split_tensor)
                try:
                    runtime.start(None)
                except BaseException:
                    runtime.close()
                    raise
                self._copy = copy_value if runtime.encodes else copy_steps
                self._thread = RuntimeThread(runtime)
            return self._thread

    def _id(self, given: Any) -> Any:
        number = next(self._ids)
        return number if given is None else given

    def _known(self, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("max_steps") is not None and self._ignores_max_steps:
            self._ignores_max_steps = False  # Once is enough.
            _log.warning("max_steps limits only stages that generate, and this pipeline has none")
        if unknown := fields.keys() - self._field_copies.keys():
            known = sorted(self._field_copies)
            raise TypeError(f"no stage reads {min(unknown)!r}, or has it in its context; the fields are {known}")
        return {name: self._field_copies[name](value) for name, value in fields.items()}

    def _request(self, sequence: Any, id: Any, fields: dict[str, Any]) -> Request:
        """A request with a copy of the input, or a failed one if that cannot be copied."""
        try:
            return Request(self._copy(sequence), id, fields)
        except Exception as error:
            return Request(None, id).fail(self._refusal(error))

    def _refusal(self, error: Exception) -> str:
        return f"{self._config.stages[0].label}: the input cannot be copied: {error}"

    def _outcomes(self, sequences: Iterable[Any], fields: dict[str, Any]) -> Iterator[Iterable[Any]]:
        ordered = InOrder(self._started(), self._copy, self._refusal, self._known(fields))
        # Default ids count every sequence, so a later `submit` draws other numbers.
        counted = map(itemgetter(0), zip(sequences, self._ids, strict=False))
        yield from ordered.outcomes(counted, is_stored=type(sequences) in (list, tuple))
