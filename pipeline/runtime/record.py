"""One request's way through the graph. Each stage is a coroutine, which waits for what that stage reads."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from stepline.config.graph import Edge, Node
from stepline.config.names import QUERY
from stepline.ipc.control import MAX_QUERY_BYTES
from stepline.ipc.layout import Steps
from stepline.runtime import inputs
from stepline.runtime.parts import Draft, Listener, Outcome
from stepline.runtime.request import Chunk, Request
from stepline.runtime.scheduler import length_of
from stepline.runtime.segment import Row, SegmentRouter
from stepline.runtime.services import Services
from stepline.runtime.stage_run import StageRun, unpickled
from stepline.runtime.tasks import Growing, Promise, QueryFailure
from stepline.runtime.text_stream import TextStream
from stepline.workers.parts import Parts, map_arrays

_LIVE_STEPS_AHEAD = 256
# What a chunk costs beside its values, so that a stream of tiny ones pauses too.
_CHUNK_BYTES = 4096


class Record:
    """It runs from its making until `on_end`, or until `cancel`."""

    _gathered: Growing[Any] | None = None
    """A live query's pieces, if some stage needs all of them. They make `_query`."""
    _text: TextStream | None = None

    def __init__(self, services: Services, request: Request, on_end: Callable[[Request], None]) -> None:
        self._services, self._request, self._nodes, self._on_end = services, request, services.graph.nodes, on_end
        self._key = inputs.query_key(services.seed, request.id)
        self._runs = [StageRun(services, node, request) for node in self._nodes]
        self._outcomes: list[Promise[Outcome]] = [Promise() for _ in self._nodes]
        self._drafts = {producer: Draft() for producer in services.graph.split_later}
        """By the stage that writes each. None stands for a live query."""
        self._pieces: dict[int, Growing[Any]] = {i: Growing() for i in services.graph.piece_readers[request.live]}
        """By the stage that reads them."""
        self._rows: dict[SegmentRouter, Row] = {}
        services.records[request] = self
        self._task = services.loop.spawn(self._run(), self._end)
        if request.live:
            self._live = [each for i, each in self._pieces.items() if self._nodes[i].takes_query]
            if any(node.index not in self._pieces for node in services.graph.query_readers):
                self._gathered = Growing[Any]()
                self._live.append(self._gathered)
            pieces, request.pieces = request.pieces, ()
            self.feed(pieces)

    def feed(self, pieces: tuple[Any, ...]) -> None:
        for reader in self._live:
            for piece in pieces:
                reader.add(piece)
            if self._request.input_has_ended:
                reader.complete()

    def is_backed_up(self) -> bool:
        for stage, pieces in self._pieces.items():
            router = self._services.routers[stage]
            unsent = router.backlog(self._rows[router], stage) if router in self._rows else 0
            if len(pieces.items) + self._runs[stage].in_hand + unsent >= _LIVE_STEPS_AHEAD:
                return True
        return False

    def cancel(self) -> None:
        self._task.cancel()
        del self._services.records[self._request]
        self._services.paused.pop(self._request, None)
        self._request.is_paused = False

    def _end(self) -> None:
        self.cancel()
        if isinstance(failure := self._task.value, QueryFailure):
            self._request.fail(failure.reason, failure.refused)
        self._on_end(self._request)

    async def _run(self) -> None:
        services, request, last = self._services, self._request, self._nodes[-1]
        try:
            # All records take these indices in one order, so none can hold what another needs while it waits for that.
            for segment in services.graph.segments:
                if len(segment) > 1 or segment[0].index in self._pieces:
                    router = services.routers[segment[0].index]
                    self._rows[router] = router.new_row(self._key, request)
            if self._gathered:
                self._query = services.loop.spawn(self._gather(self._gathered))
            # Text needs all the steps so far. Those of a live query have a limit only in an hf: stage.
            has_text = request.wants_text and last.decodes and bool(services.last_kind or not request.live)
            if has_text:
                self._text = self._drafts[last.index] = TextStream(last, services.last_kind, self._stream_out)
            if request.stream and not (
                last.is_function or last.settings.save or last.index in services.graph.carried.values()
            ):
                self._runs[-1].keeps = last.decodes and (has_text or not request.live)
            tasks = [services.loop.spawn(self._run_stage(node)) for node in self._nodes[:-1]]
            output = await self._run_stage(last)
            values = [*[await task for task in tasks], output]
        finally:
            for router, row in self._rows.items():
                router.drop(row)
        if services.savers:  # Only now, so that a record which fails leaves no file.
            saved = {i: map_arrays(np.asarray, values[i]) for i in services.savers}
            for i, path in (await services.save(saved, request)).items():
                values[i] = path
        request.truncated = any(outcome.is_set and outcome.value.truncated for outcome in self._outcomes)
        request.output = services.for_client(values[-1]) if self._runs[-1].keeps else None
        if services.graph.carried:
            request.values = {name: services.for_client(values[i]) for name, i in services.graph.carried.items()}

    async def _run_stage(self, node: Node) -> Any:
        """Returns the stage's value, if anything needs it."""
        i, run, draft = node.index, self._runs[node.index], self._drafts.get(node.index)
        readers = [each for reader, each in self._pieces.items() if self._nodes[reader].fed[0].producer == i]
        row = None if node.is_function else self._rows.get(self._services.routers[i])
        listener = self._listener(node, readers)
        if row and node.is_collected:
            run.listen(row, listener, draft)
        if node.names:
            run.names = {edge.name: await self._get(edge, node) for edge in node.names}

        if row:
            note = await self._send(node, row)
            if not node.is_collected:
                return None
            outcome = await run.collect(row, note)
        elif node.settings.split:
            outcome = await run.split(await self._draft_of(node), self._key, listener, draft)
        else:
            outcome = await run.whole(await self._input(node), self._key, listener, draft)

        self._outcomes[i].set(outcome)
        if outcome.steps is not None:
            self._request.output_steps = length_of(outcome.steps)
        if draft:
            draft.publish(outcome.value, is_final=True)
        for reader in readers:
            reader.complete()
        return outcome.value

    async def _send(self, node: Node, row: Row) -> Any:
        """Give a stage what it does not get through rings. Returns the note for its `decode`."""
        run = self._runs[node.index]
        if node.index in self._pieces:
            sending = self._services.loop.spawn(run.send_pieces(row, self._pieces[node.index], node.takes_query))
            if not node.is_collected:  # Otherwise its output is awaited meanwhile, and may be a failure.
                await sending
        elif node.is_fed:
            run.send(row, part := await run.encode(await self._input(node)))
            return None if isinstance(part, Parts) else part.note
        return None

    async def _input(self, node: Node) -> Any:
        values = {edge.name: await self._get(edge, node) for edge in node.fed}
        if not node.takes_mapping:
            return next(iter(values.values()), "")
        return values if node.encodes else inputs.flatten(unpickled(values))

    async def _get(self, edge: Edge, node: Node) -> Any:
        if edge.producer is not None:
            outcome = await self._outcomes[edge.producer]
            if edge.via == "value":
                return outcome.value
            return self._runs[edge.producer].as_value(outcome.steps) if node.is_function else outcome.steps  # type: ignore[arg-type]
        if edge.name == QUERY and self._request.live:
            pieces = await self._query
            return _end_to_end(pieces) if node.settings.hf_name and isinstance(pieces, list) else pieces
        if edge.name == QUERY:
            return self._request.input
        if (value := (self._request.fields or {}).get(edge.name)) is None and edge in node.reads:
            raise QueryFailure(f"{node.settings.label}: it reads {edge.name}, and the record has none", refused=True)
        return value

    async def _draft_of(self, node: Node) -> Draft:
        (edge,) = node.reads
        if edge.producer is not None or (edge.name == QUERY and self._request.live):
            return self._drafts[edge.producer]
        (whole := Draft()).publish(await self._get(edge, node), is_final=True)
        return whole

    async def _gather(self, live: Growing[Any]) -> Any:
        """Put a live query together, for the stages that need all of it. Text is joined, and all else is listed."""
        pieces, size, is_text, draft = list[Any](), 0, True, self._drafts.get(None, Draft())
        draft.only_grows = True
        while taken := list(map(unpickled, await live.take())):
            pieces += taken
            is_text &= all(isinstance(piece, str) for piece in taken)
            size += sum(getattr(piece, "nbytes", 8 * (1 + length_of(piece))) for piece in taken)
            if size > MAX_QUERY_BYTES:
                reason = f"a stage needs the whole live input, and it is over the limit of {MAX_QUERY_BYTES >> 20} MiB"
                raise QueryFailure(reason, refused=True)
            if is_text:
                pieces = ["".join(pieces)]
                draft.publish(pieces[0])
        draft.publish(whole := "".join(pieces) if is_text else pieces, is_final=True)
        return whole

    def _listener(self, node: Node, readers: list[Growing[Any]]) -> Listener | None:
        """What takes the stage's steps as they come."""
        if self._request.stream and node is self._nodes[-1]:
            return self._text.add if self._text else self._stream_out
        return partial(_add_to_all, readers) if readers else None

    def _stream_out(self, steps: Steps, text: str | None = None) -> None:
        request, last = self._request, self._nodes[-1]
        size = _CHUNK_BYTES + (sum(each.nbytes for each in steps.values()) if isinstance(steps, dict) else steps.nbytes)
        self._services.chunks.append(Chunk(request, steps, size, text))
        request.sent_bytes += size
        unread = request.sent_bytes - request.read_bytes
        if unread > MAX_QUERY_BYTES:
            self._task.fail(
                QueryFailure(f"{last.settings.label}: over {MAX_QUERY_BYTES >> 20} MiB of its stream are unread")
            )
        elif unread > request.read_ahead and not request.is_paused and (row := self._runs[-1].streamed_row):
            router = self._services.routers[last.index]
            router.pause(row, last.index, True)
            request.is_paused, self._services.paused[request] = True, partial(router.pause, row, last.index, False)


def _add_to_all(readers: list[Growing[Any]], steps: Steps) -> None:
    for reader in readers:
        reader.add(steps)


def _end_to_end(pieces: list[Any]) -> Any:
    """Token ids and samples of audio come several to a piece. Anything else is left for `encode` to judge."""
    with suppress(ValueError, TypeError):
        if (joined := np.concatenate(pieces)).dtype.kind in "iuf":
            return joined
    return pieces
