"""The server's own endpoints: `/run`, `/stream` as a POST and as a WebSocket, `/health` and `/metrics`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from itertools import chain
from socket import IPPROTO_TCP, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL
from typing import Any

from aiohttp import WSMsgType, web
from prometheus_client import CONTENT_TYPE_LATEST

from stepline.formats.columns import INPUT
from stepline.formats.records import MAX_RECORD_BYTES
from stepline.formats.results import to_json
from stepline.serve import metrics
from stepline.serve.channel import Answer, Piece
from stepline.serve.tracker import IDLE_SECONDS, RequestContext, RequestTracker
from stepline.serve.wire import (
    CARRIED,
    END,
    Records,
    Refusal,
    answer_json,
    bad_request,
    error_json,
    has_input,
    json_response,
    status_of,
)

# The limit on streams bounds the memory of such messages, so they are not counted.
_SMALL_MESSAGE_BYTES = 4096


class Routes:
    """The handlers. `table` lists them for aiohttp."""

    def __init__(self, tracker: RequestTracker, records: Records) -> None:
        self._tracker, self._records = tracker, records

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/run", self._run),
            web.post("/stream", self._stream),
            web.get("/stream", self._live, allow_head=False),
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
        ]

    async def count_response(self, request: web.Request, response: web.StreamResponse) -> None:
        self._tracker.counters.add(response.status)

    async def _health(self, request: web.Request) -> web.Response:
        status = self._tracker.counters.status
        code = HTTPStatus.OK if status == "ready" else HTTPStatus.SERVICE_UNAVAILABLE
        return json_response(to_json({"status": status}), code)

    async def _metrics(self, request: web.Request) -> web.Response:
        body = metrics.render(self._tracker.counters, self._tracker.report)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _run(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit(request) as context:
            context.start(self._records.query(record := self._records.parse(await context.read_body())))
            _, answer = await context.next()
            assert isinstance(answer, Answer)
            return await send_json(request, context, answer_json(answer, record.get(CARRIED, {})), status_of(answer))

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit(request) as context:
            context.start(self._records.query(record := self._records.parse(await context.read_body()), stream=True))
            # The status waits for the first event, so that a bad input gets its 4xx.
            _, first = await context.next()
            if status_of(first) != HTTPStatus.OK:
                return json_response(_line(first, record), status_of(first))
            response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"})
            await response.prepare(request)
            await _relay(context, lambda data: response.write(data + b"\n"), record, first)
            return response

    async def _live(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_RECORD_BYTES, compress=False)
        if not socket.can_prepare(request):
            raise bad_request("POST a record to /stream, or open it as a WebSocket")
        with self._tracker.admit(request, live=True) as context:
            _set_keepalive(request)
            await socket.prepare(request)
            try:
                await self._listen_and_answer(socket, context)
            except Refusal as refusal:
                await context.send(socket.send_frame(error_json(refusal), WSMsgType.TEXT))
        async with asyncio.timeout(IDLE_SECONDS):
            await socket.close()
        return socket

    async def _listen_and_answer(self, socket: web.WebSocketResponse, context: RequestContext) -> None:
        """Do both at once, until either ends."""
        first: dict[str, Any] = {}
        tasks = [
            asyncio.create_task(self._listen(socket, context, first)),
            asyncio.create_task(_relay(context, partial(socket.send_frame, opcode=WSMsgType.TEXT), first)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.gather(*done)

    async def _listen(self, socket: web.WebSocketResponse, context: RequestContext, first: dict[str, Any]) -> None:
        """Feeds the client's messages to one query, and puts its fields in `first`. Returns when the client leaves."""
        number, ended = None, False
        async for message in socket:
            if message.type == WSMsgType.ERROR:
                return
            if ended:
                raise bad_request("the input has ended; open a new WebSocket for each query")
            if is_large := len(message.data) > _SMALL_MESSAGE_BYTES:
                context.count_body(len(message.data))
            record = self._records.parse(message.data)
            ended, is_first = record.get(END) is True, number is None
            if number is None:
                number = context.start(self._records.query(record, stream=True, live=True))
                first |= {role: value for role, value in record.items() if role != INPUT}
            self._records.check_message(record, first)
            # A message without input has misspelt its key, unless it is the first or the last and has no key to spare.
            takes = has_input(record) or not (is_first or ended) or self._records.has_unused_keys(message.data)
            steps = _steps(self._records.take_input(record), context.facts.encodes) if takes else []
            await context.feed(number, steps, len(message.data), ended)
            if is_large:
                context.count_body(0)


async def send_json(
    request: web.Request, context: RequestContext, pieces: Iterator[bytes], status: HTTPStatus = HTTPStatus.OK
) -> web.StreamResponse:
    """Send while the context lasts, so that answers which nobody reads count against the queue."""
    first, second = next(pieces), next(pieces, None)
    if second is None:
        response: web.StreamResponse = json_response(first, status)
    else:
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    for piece in chain([first, second], pieces) if second else ():
        await context.send(response.write(piece))
        await asyncio.sleep(0)  # However quickly this client reads, the others get their turn.
    await context.send(response.write_eof())
    return response


def _set_keepalive(request: web.Request) -> None:
    """Have the kernel probe a silent connection. If the client's machine is gone, it would stay open for hours.

    aiohttp's own heartbeat would keep each closed socket in memory until its next beat.
    """
    if connection := request.get_extra_info("socket"):
        for option, value in ((TCP_KEEPIDLE, IDLE_SECONDS), (TCP_KEEPINTVL, 10), (TCP_KEEPCNT, 3)):
            connection.setsockopt(IPPROTO_TCP, option, value)


def _steps(value: object, encodes: bool) -> list[Any]:
    steps = [value] if encodes else value
    if not isinstance(steps, list):
        raise bad_request("a message's input is a list of steps, even if it is only one")
    return steps


def _line(event: Piece | Answer, record: Mapping[str, Any]) -> bytes:
    if isinstance(event, Answer):
        return b"".join(answer_json(event, record.get(CARRIED, {}), is_stream=True))
    text = b"" if event.text is None else b',"text":%b' % to_json(event.text)
    return b'{"steps":%b%b}' % (to_json(event.steps), text)


async def _relay(
    context: RequestContext,
    send: Callable[[bytes], Awaitable[None]],
    record: Mapping[str, Any],
    event: Piece | Answer | None = None,
) -> None:
    """Send the query's events, from `event` if one was taken already, to its last."""
    is_last = False
    while not is_last:
        try:
            event = event or (await context.next())[1]
            data, is_last, event = _line(event, record), isinstance(event, Answer), None
        except Refusal as refusal:  # It is too late for a status.
            data, is_last = error_json(refusal), True
        await context.send(send(data))
