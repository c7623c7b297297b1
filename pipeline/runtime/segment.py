"""The supervisor's work on one segment of a running pipeline: sending inputs in, and taking outputs out."""

import pickle
from collections import Counter, deque
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from stepline.ipc.control import MAX_QUERY_BYTES, Command, Decode, Encode, Reply
from stepline.ipc.link import Address
from stepline.ipc.messages import CreditMessage, DataMessage, EndMarker, Outcome, RequestParams
from stepline.ipc.send_queue import SendQueue
from stepline.runtime import inputs
from stepline.runtime.inputs import InputError, InputType
from stepline.runtime.request import Chunk, Request, Status
from stepline.runtime.sink import CopyThreads, Sink, Split, split_array
from stepline.supervisor.startup import LinkedSegment
from stepline.supervisor.workers import WorkerGroup

_LIVE_STEPS_AHEAD = 256
# What a chunk costs beside its values, so that a stream of tiny ones pauses too.
_CHUNK_BYTES = 4096
_TOO_LARGE = f"its output is over the limit of {MAX_QUERY_BYTES >> 20} MiB for one query; split it, or set keep: last"


class SegmentRouter:
    """Gives each query an index, and takes it through `encode`, the segment's stages and `decode`.

    It works on lists of indices, since for short queries the supervisor's time for each is what limits the pipeline.
    """

    def __init__(
        self,
        number: int,
        is_last: bool,
        links: LinkedSegment,
        input_type: InputType,
        workers: WorkerGroup,
        seed: int,
        copy_threads: CopyThreads,
        split: Split,
    ) -> None:
        self._number, self._is_last, self._links, self._workers, self._seed = number, is_last, links, workers, seed
        self.input_type = input_type
        self._first, self._last = links.stages[0], links.stages[-1]
        size = links.source.config.max_requests
        self.free = deque(range(size))
        self._by_index: list[Request | None] = [None] * size
        """None also for a cancelled request, whose index is free only once its marker has come round."""
        self._place = [0] * size
        """Where in its request each index's query stands."""
        self._waiting: deque[Request] = deque()
        self._queue = SendQueue(links.source.config)
        self._ending = np.zeros(size, bool)
        """The input is complete, and its end marker follows its last row."""
        self._sink = Sink(links.sink, self._last.spec.gives, copy_threads, self._stream_out)
        self._split = split if is_last and not links.decoders else split_array
        self._with_codec: dict[int, tuple[Request, int, bool]] = {}
        """By the number of the command: the request, the query's place in it, and whether it is being encoded."""
        self._paused: set[Request] = set()
        self.chunks: list[Chunk] = []
        self.ended: list[Request] = []
        """Requests that have left the segment, with an output or an error. The runtime takes both lists."""

        self._settings = {stage.placement.index: stage.settings for stage in links.stages}
        self._generates = any(stage.settings.max_steps for stage in links.stages)
        self._reads_fields = self._generates or any(stage.settings.context for stage in links.stages)
        self.sends_keys = any(stage.spec.uses_rng for stage in links.stages)
        self.recorded: dict[Request, Any] | None = None
        """For `verify`, the steps that each request gave to `decode`."""
        self._output_bytes_per_step = self._last.spec.gives.row_bytes * all(each.keeps_length for each in links.stages)
        self._knows_sizes = bool(is_last and self._output_bytes_per_step and not (links.encoders or links.decoders))
        self._joined: set[Request] = set()
        """The requests whose outputs go straight to their place in one array."""
        self.finished_early = 0
        """The queries that have left the stages, and wait for others of their request."""

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.segment, request.indices, request.unfinished = self._number, (), len(request.inputs)
            if not self._number:
                request.outputs = [None] * request.unfinished
        self._waiting += requests

    def feed(self, request: Request) -> None:
        """Take a live request's new input, and note whether that was the last."""
        if request.segment == self._number and request.indices:
            pieces, request.pieces = request.pieces, ()
            for piece in pieces:
                self._take_inputs(
                    request.indices, [piece if self._links.encoders else self.input_type.as_sequence(piece)]
                )
            self._note_end(request, request.indices[0])

    def is_backed_up(self, request: Request) -> bool:
        if request.segment != self._number or not request.indices:
            return bool(request.pieces)
        return bool(self._queue.waiting[request.indices[0]] + request.encoding >= _LIVE_STEPS_AHEAD)

    def abort(self, request: Request) -> None:
        """Drop the request wherever it is."""
        self._resume(request)
        self._joined.discard(request)
        self.finished_early -= request.unfinished and len(request.inputs) - request.unfinished
        request.unfinished = 0
        for index in request.indices:
            if self._by_index[index] is request:
                self._by_index[index] = None
                self._sink.mute(index)
                self._queue.drop([index])
                self._ending[index] = False
                self._links.source.end(EndMarker(index, Outcome.CANCELLED))

    def send(self) -> None:
        """Start the queries that have an index to go to, and give the first stage all that it has room for."""
        if self._waiting and self.free:
            self._start()
        source = self._links.source
        while source.has_entry and self._queue.waiting.any():
            indices, counts = self._queue.choose(source.room)
            if not len(indices):
                break
            source.spend(indices, counts)
            source.load(self.input_type.join(self._queue.take(indices, counts)), indices)
            self._end_inputs()
            source.announce(indices, counts, None)
        self._end_inputs()
        source.flush()
        for request in [each for each in self._paused if each.sent_bytes - each.read_bytes <= each.read_ahead / 2]:
            self._resume(request)
        self._links.sink.flush()

    def receive(self, message: DataMessage | CreditMessage | Reply) -> None:
        """A message for another segment is ignored."""
        if isinstance(message, Reply):
            if message.number in self._with_codec:
                self._receive_reply(message, *self._with_codec.pop(message.number))
        elif message.to == self._links.source.config.producers[0].name:
            assert isinstance(message, CreditMessage)
            self._links.source.credit(message)
        elif message.to == self._links.sink.config.consumers[0].name:
            assert isinstance(message, DataMessage)
            for index in self._sink.receive(message):
                self._fail(self._by_index[index], f"{self._last.settings.label}: {_TOO_LARGE}", refused=True)

    def collect(self) -> None:
        """End the requests whose rows have all arrived."""
        for message in self._sink.arrived():
            self._complete(message.done)
            for index, outcome, reason, refused in message.endings:
                if outcome == Outcome.FAILED:
                    self._fail(self._by_index[index], reason, refused)
                elif outcome == Outcome.CANCELLED:
                    self._sink.release([index])
                    self.free.append(index)
                elif request := self._by_index[index]:
                    request.truncated = True
                    self._complete([index])

    def _start(self) -> None:
        """A request whose queries outnumber the free indices starts in parts."""
        indices, values, keys, params, streams = list[int](), list[Any](), list[int](), list[RequestParams](), []
        batches = []
        while self._waiting and self.free:
            request = self._waiting[0]
            first, end = len(request.indices), min(len(request.inputs), len(request.indices) + len(self.free))
            is_wanted = request.status is Status.RUNNING and request.error is None
            if end == len(request.inputs) or not is_wanted:
                self._waiting.popleft()
            if not is_wanted:
                continue
            own = [self.free.popleft() for _ in range(first, end)]
            for place, index in enumerate(own, first):
                self._by_index[index], self._place[index] = request, place
            request.indices = [*request.indices, *own]
            indices += own
            values += (request.outputs if self._number else request.inputs)[first:end]
            if self.sends_keys:
                keys += [inputs.query_key(self._seed, id) for id in request.ids[first:end]]
            if request.stream:
                streams.append(request)
            elif len(own) == len(request.inputs) > 1:
                batches.append(request)
            if self._reads_fields or request.live:
                params += self._params(request, own)
        self._links.source.open(indices, keys, params)

        for request in streams:
            if self._is_last and request.error is None:
                self._sink.listen(request.indices[0], keep=bool(self._links.decoders) and not request.live)
            if self._is_fed(request):
                self.feed(request)
        if streams or self._reads_fields:
            is_whole = [(each := self._by_index[index]) and not self._is_fed(each) for index in indices]
            indices, values = list(compress(indices, is_whole)), list(compress(values, is_whole))
        self._take_inputs(indices, values, is_whole=True)
        for request in batches if self._knows_sizes else ():
            if request.error is None:
                request.outputs = self._sink.join(request.indices, self._split)
                self._joined.add(request)

    def _params(self, request: Request, indices: list[int]) -> list[RequestParams]:
        """Empty if the request is refused for its fields."""
        try:
            context = inputs.pack_context(request.fields or {}, self._settings)
            max_steps = inputs.max_steps(request.fields or {}) if self._generates else None
        except InputError as error:
            self._fail(request, f"{error.stage or self._first.settings.label}: {error}", refused=True)
            return []
        return [RequestParams(index, max_steps, self._is_fed(request), context) for index in indices]

    def _is_fed(self, request: Request) -> bool:
        """Whether its input comes in pieces. A later segment gets the whole of it, as a value."""
        return request.live and self._number == 0

    def _take_inputs(self, indices: Sequence[int], values: list[Any], is_whole: bool = False) -> None:
        if not self._links.encoders:
            self._enqueue(indices, values, is_whole)
            return
        for index, value in zip(indices, values, strict=True):
            if request := self._by_index[index]:
                try:
                    self._call_codec(self._links.encoders, Encode(value), request, index)
                    request.encoding += 1
                except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
                    self._refuse(request, f"the input cannot be sent to encode: {error}")

    def _enqueue(self, indices: Sequence[int], values: list[Any], is_whole: bool = False) -> None:
        pieces, errors = self.input_type.convert_all(values)
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces)) * self._output_bytes_per_step
        for number, error in errors.items():
            self._refuse(self._by_index[indices[number]], str(error))
        for number in (sizes > MAX_QUERY_BYTES).nonzero()[0].tolist():
            if (request := self._by_index[indices[number]]) and not request.stream:
                self._fail(request, f"{self._last.settings.label}: {_TOO_LARGE}", refused=True)
        held = [self._by_index[index] is not None for index in indices]
        indices = list(compress(indices, held))
        self._queue.add(indices, list(compress(pieces, held)))
        self._sink.expect(indices, sizes[held])
        self._ending[indices] = is_whole

    def _note_end(self, request: Request, index: int) -> None:
        is_open = self._is_fed(request) and (request.encoding or not request.input_has_ended)
        if self._by_index[index] is request and not is_open:
            self._ending[index] = True

    def _end_inputs(self) -> None:
        if self._ending.any():
            sent = (self._ending & (self._queue.waiting == 0)).nonzero()[0]
            self._ending[sent] = False
            self._links.source.complete(sent.tolist())

    def _stream_out(self, index: int, rows: np.ndarray) -> None:
        if (request := self._by_index[index]) is None:
            return
        self.chunks.append(chunk := Chunk(request, self._last.spec.gives.unpack(rows), rows.nbytes + _CHUNK_BYTES))
        request.sent_bytes += chunk.size
        unread = request.sent_bytes - request.read_bytes
        if unread > MAX_QUERY_BYTES:
            self._fail(
                request, f"{self._last.settings.label}: over {MAX_QUERY_BYTES >> 20} MiB of its stream are unread"
            )
        elif unread > request.read_ahead and not request.is_paused:
            request.is_paused = True
            self._paused.add(request)
            self._links.sink.pause(index, True)

    def _resume(self, request: Request) -> None:
        if request.is_paused:
            request.is_paused = False
            self._paused.remove(request)
            self._links.sink.pause(request.indices[0], False)

    def _complete(self, indices: list[int]) -> None:
        by_index, decoders = self._by_index, self._links.decoders
        if not (indices := [index for index in indices if by_index[index] is not None]):
            return
        unwraps = self._last.gives_one and not decoders
        others = indices
        if self._joined:
            others = [index for index in indices if by_index[index] not in self._joined]
            for request, count in Counter(map(by_index.__getitem__, indices)).items():
                if request in self._joined:
                    self._count_finished(request, count)
        for index, output in self._sink.take(others, self._split):
            request = by_index[index]
            assert request is not None
            if request.stream and self._is_last and (request.live or not decoders):
                output = None
            elif decoders:
                self._resume(request)
                self._call_codec(decoders, Decode(output), request, index)
                if self.recorded is not None:
                    self.recorded[request] = output
                continue
            elif unwraps:
                output = _last_step(output)
            self._give(request, self._place[index], output)
        for index in indices:
            by_index[index] = None
        self._sink.release(indices)
        self.free += indices

    def _give(self, request: Request, place: int, output: Any) -> None:
        request.outputs[place] = output
        self._count_finished(request, 1)

    def _count_finished(self, request: Request, count: int) -> None:
        request.unfinished -= count
        self.finished_early += count
        if not request.unfinished:
            self.finished_early -= len(request.inputs)
            self._joined.discard(request)
            self._resume(request)
            self.ended.append(request)

    def _call_codec(self, codecs: list[Address], command: Command[Any], request: Request, index: int) -> None:
        number = self._workers.send(codecs[index % len(codecs)], command)
        self._with_codec[number] = request, self._place[index], isinstance(command, Encode)

    def _receive_reply(self, reply: Reply, request: Request, place: int, is_encoded: bool) -> None:
        if request.status is not Status.RUNNING or request.error is not None:
            return
        if is_encoded:
            request.encoding -= 1
            request.files += reply.files
            if reply.failure:
                self._refuse(request, f"encode: {reply.failure.text}")
            else:
                self._enqueue([request.indices[place]], [reply.value])
                self._note_end(request, request.indices[place])
        elif reply.failure:
            self._fail(request, f"{self._last.settings.label}: decode: {reply.failure.text}")
        else:
            self._give(request, place, reply.value)

    def _refuse(self, request: Request | None, reason: str) -> None:
        self._fail(request, f"{self._first.settings.label}: {reason}", refused=True)

    def _fail(self, request: Request | None, error: str, refused: bool = False) -> None:
        if request is not None and request.error is None:
            self.abort(request)
            self.ended.append(request.fail(error, refused))


def _last_step(steps: Any) -> Any:
    """Under `keep: last`, a result is the one step itself. An empty query has none, and stays an empty sequence."""
    if isinstance(steps, dict):
        return {name: _last_step(part) for name, part in steps.items()}
    return steps[0, ...] if len(steps) else steps
