"""The server's endpoints: `/run`, `/stream` as a POST and as a WebSocket, `/health` and `/metrics`."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from itertools import chain
from socket import IPPROTO_TCP, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL

from aiohttp import WSMsgType, web
from prometheus_client import CONTENT_TYPE_LATEST

from stepline.formats.records import MAX_RECORD_BYTES
from stepline.formats.results import to_json
from stepline.runtime import Chunk, Request
from stepline.serve.tracker import RequestContext, RequestTracker
from stepline.serve.wire import END, Records, Refusal, event_json, has_input, json_response, status_of

# A client that sends or reads nothing for this long is disconnected.
_IDLE_SECONDS = 60
# A long message of live input is fed in parts, between which the other queries get their turn.
_STEPS_PER_FEED = 128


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
        self._tracker.metrics.responses.labels(int(response.status)).inc()

    async def _health(self, request: web.Request) -> web.Response:
        status = self._tracker.status
        code = HTTPStatus.OK if status == "ready" else HTTPStatus.SERVICE_UNAVAILABLE
        return json_response(to_json({"status": status}), code)

    async def _metrics(self, request: web.Request) -> web.Response:
        tracker = self._tracker
        report = tracker.thread.runtime.report(exact=False) if tracker.thread else None
        body = tracker.metrics.render(tracker.status, len(tracker.contexts), report)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _run(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit() as context:
            context.start(self._records.query(self._records.parse(await _read(request, context))))
            event = await context.next()
            pieces = event_json(event)
            first, second = next(pieces), next(pieces, None)
            # Sent while the context lasts, so that answers which nobody reads count against the queue.
            if second is None:
                response: web.StreamResponse = json_response(first, status_of(event))
            else:
                response = web.StreamResponse(headers={"Content-Type": "application/json"})
            await response.prepare(request)
            for piece in chain([first, second], pieces) if second else ():
                await _send(response.write(piece))
            await _send(response.write_eof())
            return response

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit() as context:
            context.start(self._records.query(self._records.parse(await _read(request, context)), stream=True))
            # The status waits for the first event, so that a bad input gets its 4xx.
            first = await context.next()
            if status_of(first) != HTTPStatus.OK:
                return json_response(b"".join(event_json(first)), status_of(first))
            response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"})
            await response.prepare(request)
            await _relay(context, lambda data: response.write(data + b"\n"), first)
            return response

    async def _live(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=MAX_RECORD_BYTES, compress=False)
        if not socket.can_prepare(request):
            raise Refusal(HTTPStatus.BAD_REQUEST, "POST a record to /stream, or open it as a WebSocket")
        with self._tracker.admit(live=True) as context:
            _set_keepalive(request)
            await socket.prepare(request)
            try:
                await self._listen_and_answer(socket, context)
            except Refusal as refusal:
                await _send(socket.send_frame(to_json({"error": str(refusal)}), WSMsgType.TEXT))
        await _send(socket.close())
        return socket

    async def _listen_and_answer(self, socket: web.WebSocketResponse, context: RequestContext) -> None:
        """Do both at once, until either ends."""
        tasks = [
            asyncio.create_task(self._listen(socket, context)),
            asyncio.create_task(_relay(context, lambda data: socket.send_frame(data, WSMsgType.TEXT))),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.gather(*done)

    async def _listen(self, socket: web.WebSocketResponse, context: RequestContext) -> None:
        """Feeds the client's messages to one query. Returns when the client leaves."""
        started = ended = False
        async for message in socket:
            if message.type == WSMsgType.ERROR:
                return
            if ended:
                raise Refusal(HTTPStatus.BAD_REQUEST, "the input has ended; open a new WebSocket for each query")
            context.count_body(len(message.data))
            record = self._records.parse(message.data)
            ended, is_first, started = record.get(END) is True, not started, True
            if is_first:
                context.start(self._records.query(record, stream=True, live=True))
            # Only the first and the last message have a use without input. In others, its key is misspelt.
            if has_input(record) or not (is_first or ended):
                await _feed(context, self._records.take_input(record))
            if ended:
                await context.feed([], last=True)
            context.count_body(0)


def _set_keepalive(request: web.Request) -> None:
    """Have the kernel probe a silent connection. If the client's machine is gone, it would stay open for hours.

    aiohttp's own heartbeat would keep each closed socket in memory until its next beat.
    """
    if connection := request.get_extra_info("socket"):
        for option, value in ((TCP_KEEPIDLE, _IDLE_SECONDS), (TCP_KEEPINTVL, 10), (TCP_KEEPCNT, 3)):
            connection.setsockopt(IPPROTO_TCP, option, value)


async def _feed(context: RequestContext, value: object) -> None:
    steps = [value] if context.takes_text else value
    if not isinstance(steps, list):
        raise Refusal(HTTPStatus.BAD_REQUEST, "a message's input is a list of steps, even if it is only one")
    for start in range(0, len(steps), _STEPS_PER_FEED):
        await context.feed(steps[start : start + _STEPS_PER_FEED])


async def _read(request: web.Request, context: RequestContext) -> bytearray:
    body = bytearray()
    context.count_body(request.content_length or 0)
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(_IDLE_SECONDS):
                body += await request.content.readany()
            context.count_body(len(body))  # A chunked or compressed body does not announce its size.
    except TimeoutError:
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"the body stalled for {_IDLE_SECONDS} s") from None
    except web.RequestPayloadError:
        raise Refusal(HTTPStatus.BAD_REQUEST, "the body does not match its length or its encoding") from None
    return body


async def _relay(
    context: RequestContext, send: Callable[[bytes], Awaitable[None]], event: Request | Chunk | None = None
) -> None:
    """Send the query's events, from `event` if one was taken already, to its last."""
    is_last = False
    while not is_last:
        try:
            event = event or await context.next()
            data, is_last, event = b"".join(event_json(event)), isinstance(event, Request), None
        except Refusal as refusal:  # It is too late for a status.
            data, is_last = to_json({"error": str(refusal)}), True
        await _send(send(data))


async def _send(sending: Awaitable[object]) -> None:
    """Wait until the client has room for some output. However quickly it reads, other requests get their turn."""
    async with asyncio.timeout(_IDLE_SECONDS):
        await sending
    await asyncio.sleep(0)
