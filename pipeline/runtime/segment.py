"""The supervisor's work on one segment of a running pipeline: sending steps in, and taking steps out."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stepline.ipc.control import MAX_QUERY_BYTES
from stepline.ipc.layout import Steps
from stepline.ipc.messages import DataMessage, Outcome, RequestParams
from stepline.runtime import inputs
from stepline.runtime.inputs import InputError, InputType
from stepline.runtime.request import Request, Status
from stepline.runtime.sink import CopyThreads, Sink, Split, split_array
from stepline.runtime.source import Source
from stepline.runtime.tasks import Promise, QueryFailure
from stepline.supervisor.startup import LinkedSegment

TOO_LARGE = f"its output is over the limit of {MAX_QUERY_BYTES >> 20} MiB for one query; split it, or set keep: last"


class Output(NamedTuple):
    steps: Steps
    truncated: bool


class Row:
    """One query's pass through a segment, for a `Record`. Stages are given by their number.

    It may go in at several stages, at different times and in pieces, and come out at several.
    """

    index: int | None = None
    is_over = False

    def __init__(self, key: int, params: RequestParams | None, exits: Sequence[int]) -> None:
        self.key, self.params = key, params
        self.outputs: dict[int, Promise[Output]] = {stage: Promise() for stage in exits}
        self.listeners: dict[int, Callable[[Steps], None]] = {}
        """What gets a stage's steps as they come."""
        self.early: list[Callable[[], None]] = []
        """What is to be done once it has an index."""


class SegmentRouter:
    """Gives each query an index, and takes it through the segment's stages.

    The owner of an index is a `Row`, or in a plain pipeline a whole `Request`. Those are handled as lists of indices,
    since for short queries the supervisor's time for each is what limits the pipeline.
    """

    def __init__(
        self, links: LinkedSegment, types: Mapping[int, InputType], seed: int, threads: CopyThreads, split: Split
    ) -> None:
        self._seed, self._split = seed, split
        self.plans = {stage.placement.index: stage for stage in links.stages}
        self.sources = {i: Source(sender, types[i]) for i, sender in links.sources.items()}
        self.sinks = {
            i: Sink(receiver, self.plans[i].spec.gives, threads, partial(self._stream_out, i))
            for i, receiver in links.sinks.items()
        }
        self._first, self._last = links.stages[0], links.stages[-1]
        self._source, self._sink = self.sources[min(self.plans)], self.sinks[max(self.plans)]
        size = self._source.sender.config.max_requests
        self.free = deque(range(size))
        self._by_index: list[Any] = [None] * size
        """None also for a cancelled query, whose index is free only once its marker has come round to every sink."""
        self._markers_due = [0] * size
        self._place = [0] * size
        """Where in its request each index's query stands."""
        self._waiting: deque[Request | Row] = deque()
        self._rows = 0
        self.ended: list[Request] = []
        """Requests that have left the segment, with an output or an error. The runtime takes the list."""

        self._settings = {i: stage.settings for i, stage in self.plans.items()}
        self._generates = any(stage.settings.max_steps for stage in links.stages)
        self._with_context = {i: settings for i, settings in self._settings.items() if settings.context}
        self._reads_fields = self._generates or bool(self._with_context)
        self.sends_keys = any(stage.spec.uses_rng for stage in links.stages)
        self._output_bytes_per_step = self._last.spec.gives.row_bytes * all(each.keeps_length for each in links.stages)
        self._joined: set[Request] = set()
        """The requests whose outputs go straight to their place in one array."""
        self.finished_early = 0
        """The queries that have left the stages, and wait for others of their request."""

    def ports(self) -> dict[str, Callable[[Any], None]]:
        """What takes the messages of each link, by the name of this end."""
        credits = {each.sender.config.producers[0].name: each.sender.credit for each in self.sources.values()}
        rows = {sink.receiver.config.consumers[0].name: partial(self._receive, i) for i, sink in self.sinks.items()}
        return {**credits, **rows}

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.indices, request.unfinished = (), len(request.inputs)
            request.outputs = [None] * request.unfinished
        self._waiting += requests

    def new_row(self, key: int, request: Request) -> Row:
        """Rows get their indices in the order of these calls, but for live ones, which have indices to spare."""
        row = Row(key, self._params(request) if self._reads_fields or request.live else None, list(self.sinks))
        (self._waiting.appendleft if request.live else self._waiting.append)(row)
        return row

    def open(
        self, row: Row, stage: int, context: Mapping[str, Any], max_steps: int | None, whole: np.ndarray | None
    ) -> None:
        """Begin the row's input to a stage, with what its `encode` has asked for. Unless `whole`, `feed` follows."""
        if self._is_ready(row, self.open, stage, context, max_steps, whole):
            assert row.index is not None
            params = row.params
            if context or max_steps:
                params = params or RequestParams(0, None, False, {})
                packed = params.context.get(stage, {}) | {
                    name: np.asarray(each).tobytes() for name, each in context.items()
                }
                params = params._replace(first_max_steps=max_steps, context={**params.context, stage: packed})
            keys = [row.key] * self.sends_keys
            self.sources[stage].sender.open([row.index], keys, [params._replace(request=row.index)] if params else [])
            if whole is not None:
                self.sources[stage].add_piece(row.index, whole)
                self.sources[stage].end(row.index)

    def feed(self, row: Row, stage: int, steps: np.ndarray | None) -> None:
        """Add converted steps to the row's input, or with None end it."""
        if self._is_ready(row, self.feed, stage, steps):
            assert row.index is not None
            if steps is None:
                self.sources[stage].end(row.index)
            else:
                self.sources[stage].add_piece(row.index, steps)

    def listen(self, row: Row, stage: int, listener: Callable[[Steps], None], keep: bool) -> None:
        """Call it before any of the row's steps are sent. Unless `keep`, the row's output there will be empty."""
        if self._is_ready(row, self.listen, stage, listener, keep):
            assert row.index is not None
            row.listeners[stage] = listener
            self.sinks[stage].listen(row.index, keep)

    def pause(self, row: Row, stage: int, paused: bool) -> None:
        if row.index is not None and not (row.is_over or row.outputs[stage].is_set):
            self.sinks[stage].pause(row.index, paused)

    def backlog(self, row: Row, stage: int) -> int:
        """The steps that the row has yet to send to a stage, or before it has an index, the pieces."""
        if row.is_over or row.index is None:
            return len(row.early)
        return self.sources[stage].backlog(row.index)

    def drop(self, row: Row) -> None:
        """Give the row up, wherever it is."""
        if not row.is_over and row.index is not None:
            self._rows -= 1
            self._cancel(row.index)
        row.is_over, row.early, row.listeners = True, [], {}

    def abort(self, request: Request) -> None:
        """Give the request up, wherever it is."""
        self._joined.discard(request)
        self.finished_early -= request.unfinished and len(request.inputs) - request.unfinished
        request.unfinished = 0
        for index in request.indices:
            if self._by_index[index] is request:
                self._cancel(index)

    def send(self, in_a_hurry: bool) -> None:
        """Start the queries that have an index to go to, and give the stages all that they have room for.

        `in_a_hurry` says that a live stream's output is waiting for this call to return.
        """
        if self._waiting and self.free:
            self._start()
        for source in self.sources.values():
            source.send()
        for sink in self.sinks.values():
            sink.receiver.flush(in_a_hurry)

    def collect(self) -> None:
        """End the queries whose rows have all arrived."""
        for stage, sink in self.sinks.items():
            for message in sink.arrived():
                if message.done:
                    self._complete(stage, message.done, set(message.truncated))
                for index, outcome, reason, refused in message.endings:
                    if outcome == Outcome.FAILED:
                        self._fail(self._by_index[index], reason, refused)
                    else:
                        sink.release([index])
                        self._markers_due[index] -= 1
                        self.free += [] if self._markers_due[index] else [index]

    def _receive(self, stage: int, message: DataMessage) -> None:
        for index in self.sinks[stage].receive(message):
            self._fail(self._by_index[index], f"{self._settings[stage].label}: {TOO_LARGE}", refused=True)

    def _is_ready(self, row: Row, method: Callable[..., None], *arguments: Any) -> bool:
        """If the row is still waiting for an index, the call is made again once it has one."""
        if row.index is None and not row.is_over:
            row.early.append(partial(method, row, *arguments))
        return row.index is not None and not row.is_over

    def _start(self) -> None:
        """A request whose queries outnumber the free indices starts in parts."""
        indices, values, keys, params, alone = list[int](), list[Any](), list[int](), list[RequestParams](), list[int]()
        batches, waiting, free = [], self._waiting, self.free
        while waiting and free:
            if isinstance(request := waiting[0], Row):
                waiting.popleft()
                self._start_row(request)
                continue
            if request.status is not Status.RUNNING or request.error is not None:
                waiting.popleft()
                continue
            try:
                asked = self._params(request, free[0]) if self._reads_fields else None
            except QueryFailure as failure:
                self._fail(request, failure.reason, failure.refused)
                continue
            if len(request.inputs) == 1:
                waiting.popleft()
                request.indices = own = [index := free.popleft()]
                self._by_index[index], self._place[index], first, end = request, 0, 0, 1
                alone.append(index)
                values += request.inputs
            else:
                first = len(request.indices)
                if (end := min(len(request.inputs), first + len(free))) == len(request.inputs):
                    waiting.popleft()
                own = [free.popleft() for _ in range(first, end)]
                for place, index in enumerate(own, first):
                    self._by_index[index], self._place[index] = request, place
                request.indices = [*request.indices, *own]
                batches.append((request, np.array(own), request.inputs[first:end]))
            indices += own
            if self.sends_keys:
                keys += [inputs.query_key(self._seed, id) for id in request.ids[first:end]]
            if asked:
                params += [RequestParams(index, *asked[1:]) for index in own] if own[1:] else [asked]
        if not indices:
            return
        self._source.sender.open(indices, keys, params)
        if alone:
            self._enqueue(alone, values)
        for batch in batches:
            self._enqueue_batch(*batch)

    def _start_row(self, row: Row) -> None:
        if not row.is_over:
            self._rows += 1
            row.index = self.free.popleft()
            self._by_index[row.index] = row
            calls, row.early = row.early, []
            for call in calls:
                call()

    def _params(self, request: Request, index: int = 0) -> RequestParams | None:
        """What the request asks for, if that is more than a plain run."""
        fields, streamed = request.fields or {}, request.stream and self._generates
        try:
            context = inputs.pack_context(fields, self._with_context) if self._with_context else {}
            max_steps = inputs.max_steps(fields) if self._generates else None
        except InputError as error:
            raise QueryFailure(f"{error.stage or self._first.settings.label}: {error}", refused=True) from None
        for stage, own in request.overrides.items():
            if stage in self.plans:
                context[stage], max_steps = {**context.get(stage, {}), **own.context}, own.max_steps or max_steps
        if max_steps or context or streamed or request.live:
            return RequestParams(index, max_steps, request.live, context, None, streamed)
        return None

    def _enqueue(self, indices: list[int], values: list[Any]) -> None:
        pieces, errors = self._source.input_type.convert_all(values)
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces)) * self._output_bytes_per_step
        for number, error in errors.items():
            self._fail(self._by_index[indices[number]], f"{self._first.settings.label}: {error}", refused=True)
        for number in (sizes > MAX_QUERY_BYTES).nonzero()[0].tolist():
            self._fail(self._by_index[indices[number]], f"{self._last.settings.label}: {TOO_LARGE}", refused=True)
        held = [self._by_index[index] is not None for index in indices]
        indices = list(compress(indices, held))
        self._source.add(indices, list(compress(pieces, held)))
        self._sink.expect(indices, sizes[held])

    def _enqueue_batch(self, request: Request, indices: np.ndarray, values: Sequence[Any]) -> None:
        try:
            batch = self._source.input_type.convert_batch(values)
            if (sizes := batch.lengths * self._output_bytes_per_step).sum() > MAX_QUERY_BYTES:
                raise InputError(TOO_LARGE)
        except InputError as error:
            self._fail(request, f"{self._first.settings.label}: {error}", refused=True)
            return
        self._source.add_batch(indices, batch)
        self._sink.expect(indices, sizes)
        if self._output_bytes_per_step and len(indices) == len(request.inputs):
            request.outputs = self._sink.join(indices, self._split)
            self._joined.add(request)

    def _stream_out(self, stage: int, index: int, rows: np.ndarray) -> None:
        self._by_index[index].listeners[stage](self.plans[stage].spec.gives.unpack(rows))

    def _complete(self, stage: int, indices: list[int], truncated: set[int]) -> None:
        by_index, sink = self._by_index, self.sinks[stage]
        indices = [index for index in indices if by_index[index] is not None]
        if self._rows and (rows := [index for index in indices if type(by_index[index]) is Row]):
            indices = [index for index in indices if type(by_index[index]) is not Row]
            self._complete_rows(stage, rows, truncated)
        if not indices:
            return
        for index in truncated.intersection(indices) if truncated else ():
            by_index[index].truncated = True
        others, unwraps = indices, self._last.gives_one
        if self._joined:
            others = [index for index in indices if by_index[index] not in self._joined]
            for request, count in Counter(map(by_index.__getitem__, indices)).items():
                if request in self._joined:
                    self._count_finished(request, count)
        for index, output in sink.take(others, self._split):
            by_index[index].outputs[self._place[index]] = last_step(output) if unwraps else output
            self._count_finished(by_index[index], 1)
        for index in indices:
            by_index[index] = None
        sink.release(indices)
        self.free += indices

    def _complete_rows(self, stage: int, indices: list[int], truncated: set[int]) -> None:
        for index, steps in self.sinks[stage].take(indices, split_array):
            row = self._by_index[index]
            row.outputs[stage].set(Output(steps, index in truncated))
            if all(output.is_set for output in row.outputs.values()):
                row.is_over, row.listeners, self._by_index[index] = True, {}, None
                self._rows -= 1
                self.free.append(index)
        self.sinks[stage].release(indices)

    def _count_finished(self, request: Request, count: int) -> None:
        request.unfinished -= count
        self.finished_early += count
        if not request.unfinished:
            self.finished_early -= len(request.inputs)
            self._joined.discard(request)
            self.ended.append(request)

    def _cancel(self, index: int) -> None:
        self._by_index[index], self._markers_due[index] = None, len(self.sinks)
        for sink in self.sinks.values():
            sink.mute(index)
        for source in self.sources.values():
            source.cancel(index)

    def _fail(self, owner: Request | Row | None, error: str, refused: bool = False) -> None:
        if isinstance(owner, Row):
            self.drop(owner)
            for output in owner.outputs.values():
                if not output.is_set:
                    output.set(QueryFailure(error, refused))
        elif owner is not None and owner.error is None:
            self.abort(owner)
            self.ended.append(owner.fail(error, refused))


def last_step(steps: Any) -> Any:
    """Under `keep: last`, a result is the one step itself. An empty query has none, and stays an empty sequence."""
    if isinstance(steps, dict):
        return {name: last_step(part) for name, part in steps.items()}
    return steps[0, ...] if len(steps) else steps
