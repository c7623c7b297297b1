"""Turning a request down."""

import asyncio
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from stepline.formats.results import to_json

_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class Refusal(Exception):
    """The message names the cause and the way out."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def json_response(body: bytes, status: HTTPStatus) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS.get(status))


@web.middleware
async def explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return json_response(to_json({"error": str(refusal)}), refusal.status)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        error.content_type = "application/json"
        error.body = to_json({"error": "this server has POST /run, POST /stream, GET /health and GET /metrics"})
        raise
    except (ConnectionError, TimeoutError):
        # The client has left, or stopped reading. aiohttp logs any other way out as a fault of the server.
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None
