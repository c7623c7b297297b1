"""One stage's work on one record: `split`, `encode`, its rows, `decode` and `join`."""

from contextlib import suppress
from typing import Any

import numpy as np

from stepline.config.graph import Node
from stepline.ipc.control import Apply, Blank, CodecCommand, Decode, Encode, Join, ModelSpec, Split
from stepline.ipc.layout import Steps
from stepline.ipc.settings import Pickled, StageSettings
from stepline.runtime.inputs import InputError, part_key
from stepline.runtime.parts import Draft, Gate, Listener, Outcome, SplitRun, concatenate, join_values, run_parts
from stepline.runtime.request import Request
from stepline.runtime.scheduler import length_of
from stepline.runtime.segment import Row, last_step
from stepline.runtime.services import Services
from stepline.runtime.tasks import Growing, QueryFailure
from stepline.supervisor.placement import CPU
from stepline.workers.parts import Part, Parts, mark_tensors

# With more records than this at once, the stages have enough to do, and drafts would only cost time.
_MOST_RECORDS_FOR_DRAFTS = 64
# Each batch slows a producer on the same GPU, and a batch of a few parts takes no longer than a batch of one.
_PARTS_TOGETHER = 16


class StageRun:
    """Its methods are the stage's steps, which a `Record` puts together."""

    names: dict[str, Any] | None = None
    """The record's values that the stage's settings name."""
    keeps = True
    """Whether its steps are gathered. Those of a stream may only be passed on."""
    streamed_row: Row | None = None
    """The row that a slow reader may pause. Parts are never paused, since together they could hold all the slots."""
    in_hand = 0
    """Pieces of live input that are with `encode`."""

    def __init__(self, services: Services, node: Node, request: Request) -> None:
        self._services, self._node, self._request = services, node, request
        self._stage, self._label = node.index, node.settings.label
        if not node.is_function:
            self._router = services.routers[node.index]

    async def split(self, text: Draft, key: int, listener: Listener | None, draft: Draft | None) -> Outcome:
        def run_part(number: int, part: str, gate: Listener | None) -> Any:
            return self.whole(part, part_key(key, number), gate, None)

        is_urgent = self._request.stream
        together = _PARTS_TOGETHER if not is_urgent and self._shares_gpu_with_producer() else 1
        run = SplitRun(self._services.loop, self._label, run_part, listener, is_urgent, together)
        outcomes, found = await run.run(text, lambda value: self._call(Split(value)), draft)
        if not (self._node.is_function or self._node.decodes):
            return self._joined(outcomes)
        if outcomes:
            value = join_values([each.value for each in outcomes], found.separators)
        else:
            node = self._node
            steps = None if node.is_function else made_up_steps(self._router.plans[node.index].spec, node.settings)
            value = await self._call(Blank(found.separators[0], steps))
        return self._joined(outcomes)._replace(value=value)

    async def whole(self, value: Any, key: int, listener: Listener | None, draft: Draft | None) -> Outcome:
        """The outcome for a whole value, of a stage that no ring leads to or from."""
        if self._node.is_function:
            return Outcome(await self._call(Apply(value, key=key)))
        encoded = await self.encode(value)
        if not isinstance(encoded, Parts):
            return await self._run_row(encoded, key, listener, draft)
        parts, joins = encoded, self._node.decodes and self.keeps

        def run_part(number: int, part: Part, gate: Listener | None) -> Any:
            return self._run_row(part, part_key(key, number), gate, None)

        async def join(outcomes: list[Outcome]) -> Any:
            return await self._call(Join([each.value for each in outcomes], parts.note))

        async def on_progress(outcomes: list[Outcome]) -> None:
            if draft and joins and draft.is_due(len(outcomes)):
                with suppress(QueryFailure):
                    draft.publish(await join(outcomes))

        outcomes = await run_parts(self._services.loop, parts.parts, run_part, listener, on_progress)
        return self._joined(outcomes)._replace(value=await join(outcomes)) if joins else self._joined(outcomes)

    async def encode(self, value: Any) -> Part | Parts:
        if not self._node.encodes:
            return Part(value)
        takes_input = any(edge.producer is None for edge in (*self._node.reads, *self._node.names))
        is_remote = self._request.is_remote and any(edge.producer is None for edge in self._node.reads)
        encoded = await self._call(Encode(value, self.names, is_remote))
        encoded = encoded if isinstance(encoded, Part | Parts) else Part(encoded)
        self._request.input_steps += takes_input and _length(encoded)
        return encoded

    def send(self, row: Row, part: Part | Parts) -> None:
        """Give a row its whole input."""
        if isinstance(part, Parts):
            raise QueryFailure(
                f"{self._label}: encode gave parts, whose steps cannot stream to another stage; use via: value"
            )
        self._router.open(row, self._stage, part.context, part.max_steps, self._convert(part.steps))

    async def send_pieces(self, row: Row, pieces: Growing[Any], are_live: bool) -> None:
        """Give a row its input as that comes: a live query, or the steps of an earlier stage's parts."""
        self._router.open(row, self._stage, {}, None, None)
        as_sequence = self._router.sources[self._stage].input_type.as_sequence
        while taken := await pieces.take():
            if self._node.encodes:
                self.in_hand = len(taken)
                tasks = [self._services.loop.spawn(self._call(Encode(piece))) for piece in taken]
                for task in tasks:
                    self._router.feed(row, self._stage, self._convert(await task))
                    self.in_hand -= 1
            else:
                for piece in taken:
                    steps = as_sequence(unpickled(piece)) if are_live else piece
                    self._router.feed(row, self._stage, self._convert(steps))
        self._router.feed(row, self._stage, None)

    def listen(self, row: Row, listener: Listener | None, draft: Draft | None, note: Any = None) -> None:
        """Call it before the row has input."""
        if not (listener or draft):
            return
        services, listeners = self._services, [listener] if listener else []
        if draft and (self._request.stream or len(services.records) <= _MOST_RECORDS_FOR_DRAFTS):
            listeners.append((pieces := Growing[Steps]()).add)
            services.loop.spawn(self._write_drafts(pieces, draft, note))

        if listener and not isinstance(listener, Gate):
            self.streamed_row = row

        def tell(steps: Steps) -> None:
            for each in listeners:
                each(steps)

        if listeners:
            self._router.listen(row, self._stage, tell if listeners[1:] else listeners[0], self.keeps)

    async def collect(self, row: Row, note: Any = None) -> Outcome:
        steps, truncated = await row.outputs[self._stage]
        if self._services.recorded is not None:
            self._services.recorded[self._stage, row.key] = steps
        if not (self.keeps and self._node.decodes):
            return Outcome(self.as_value(steps), steps, truncated)
        return Outcome(await self._call(Decode(steps, note)), steps, truncated)

    def as_value(self, steps: Steps) -> Any:
        """Steps as a function or a client gets them."""
        return mark_tensors(last_step(steps) if self._router.plans[self._stage].gives_one else steps)

    async def _run_row(self, part: Part, key: int, listener: Listener | None, draft: Draft | None) -> Outcome:
        row = self._router.new_row(key, self._request)
        try:
            self.listen(row, listener, draft, part.note)
            self.send(row, part)
            return await self.collect(row, part.note)
        finally:
            self._router.drop(row)

    async def _write_drafts(self, pieces: Growing[Steps], draft: Draft, note: Any) -> None:
        so_far, size = list[Steps](), 0
        while taken := await pieces.take():
            so_far += taken
            size += sum(map(length_of, taken))
            if draft.is_due(size):
                so_far = [concatenate(so_far)]
                try:
                    value = await self._call(Decode(so_far[0], note, draft.is_streamed))
                except QueryFailure:  # An unfinished output need not make sense.
                    draft.skip()
                else:
                    if not draft.is_final:
                        draft.publish(value)

    def _joined(self, outcomes: list[Outcome]) -> Outcome:
        """The parts' steps end to end. Where each gives one value, the stage's value is the list of those."""
        if self._node.is_function:
            return Outcome(None)
        plan = self._router.plans[self._stage]
        steps = concatenate([each.steps for each in outcomes] or [plan.spec.gives.unpack(np.zeros(0, np.uint8))])
        value = [each.value for each in outcomes] if plan.gives_one else self.as_value(steps)
        return Outcome(value, steps, any(each.truncated for each in outcomes))

    def _shares_gpu_with_producer(self) -> bool:
        routers, stages = self._services.routers, (self._stage, self._node.reads[0].producer)
        devices = [{each.device for each in routers[i].plans[i].placement.replicas} for i in stages if i in routers]
        return len(devices) == 2 and bool(devices[0] & devices[1] - {CPU})

    def _convert(self, value: Any) -> np.ndarray:
        try:
            return self._router.sources[self._stage].input_type.convert_checked(unpickled(value))
        except InputError as error:
            raise QueryFailure(f"{self._label}: {error}", refused=True) from None

    def _call(self, command: CodecCommand) -> Any:
        return self._services.call(self._stage, command, self._request)


def _length(encoded: Part | Parts) -> int:
    if isinstance(encoded, Part):
        return length_of(encoded.steps)
    return encoded.length or sum(map(_length, encoded.parts))


def made_up_steps(spec: ModelSpec, settings: StageSettings) -> Steps:
    """Steps that a stage could give, on which `decode` shows the type of its value."""
    dtype, shape = spec.gives.element
    count = 1 if spec.gives_one or settings.keep == "last" else 4
    return spec.gives.unpack(spec.gives.pack(np.ones((count, *shape), dtype)))


def unpickled(value: Any) -> Any:
    """The Python API pickles what a codec may get, and a stage without one may read the same."""
    if isinstance(value, Pickled):
        return value.load()
    return {name: unpickled(each) for name, each in value.items()} if type(value) is dict else value
