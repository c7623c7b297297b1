"""Parses clients' records, and writes answers and errors as JSON. Both follow the rules of a job's `.jsonl` files."""

import asyncio
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from stepline.config import Config
from stepline.formats import Result, result_json
from stepline.formats.columns import ID, INPUT, InputColumns, RecordError
from stepline.formats.json_records import carried_of_line, parse_json, parse_json_record
from stepline.formats.results import to_json
from stepline.serve.channel import Answer, Piece, Query

END = "<end>"
"""The role of the field with which a WebSocket message ends the input."""
CARRIED = "<carried>"
"""The role of the columns that a record's answer carries."""
_LONGEST_ID = 1024
_PIECE_BYTES = 2**20
_ERROR_TYPES = {HTTPStatus.UNAUTHORIZED: "authentication_error", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error"}
_ENDPOINTS = (
    "this server has POST /run, POST /stream, GET /health and GET /metrics, and under /v1, GET /models and "
    "POST /completions, /chat/completions, /embeddings and /audio/transcriptions"
)
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class Refusal(Exception):
    """An error response. Its message names the cause and the way out."""

    def __init__(self, status: HTTPStatus, message: str, param: str | None = None) -> None:
        """`param` is the option at fault, in a request to one of OpenAI's endpoints."""
        super().__init__(message)
        self.status, self.param = status, param


def bad_request(message: str, param: str | None = None) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, message, param)


def error_json(refusal: Refusal) -> bytes:
    return to_json({"error": str(refusal)})


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "server_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": None}}


def json_response(body: bytes, status: HTTPStatus) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS.get(status))


@web.middleware
async def explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer every error with a JSON body."""

    def body(refusal: Refusal) -> bytes:
        return to_json(openai_error(refusal)) if request.path.startswith("/v1/") else error_json(refusal)

    try:
        return await handler(request)
    except Refusal as refusal:
        return json_response(body(refusal), refusal.status)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        error.content_type = "application/json"
        error.body = body(Refusal(HTTPStatus(error.status), _ENDPOINTS))
        raise
    except (ConnectionError, TimeoutError):
        # The client has left, or stopped reading. aiohttp logs any other way out as a fault of the server.
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None


class Records:
    """Turns the records that clients send into queries."""

    def __init__(self, config: Config) -> None:
        self._wanted = InputColumns(config)
        self.fields = [role for role in self._wanted.names if role not in (ID, INPUT)]
        """What the stages take from a record, beside its input."""
        self._wanted.names[END] = "end"

    def parse(self, data: bytes | bytearray | str) -> dict[str, Any]:
        """The record's values by role. A null counts as absent, except as an id."""
        try:
            record = parse_json_record(text := _text(data), self._wanted)
        except RecordError as error:
            raise bad_request(str(error)) from None
        if self._wanted.carries:
            record[CARRIED] = carried_of_line(text, self._wanted)
        return {role: value for role, value in record.items() if value is not None or role == ID}

    def take_input(self, record: dict[str, Any]) -> Any:
        value = record.pop(INPUT, None)
        if value is None or isinstance(value, RecordError):
            raise bad_request(str(value or f"{self._wanted.names[INPUT]} is null"))
        return value

    def query(self, record: dict[str, Any], stream: bool = False, live: bool = False) -> Query:
        value, ids = None if live else self.take_input(record), (record[ID],) if ID in record else ()
        if not all(map(_is_short, ids)):
            raise bad_request(f"the id is longer than the limit of {_LONGEST_ID} characters")
        fields = {name: each for name, each in record.items() if name not in (ID, INPUT, END, CARRIED)}
        return Query(value, ids, fields, stream, live)

    def check_message(self, record: dict[str, Any], first: Mapping[str, Any]) -> None:
        """Refuse what a live message would otherwise say in vain. `first` is the stream's first message."""
        if type(record.get(END, False)) is not bool and "end" not in (*record, *record.get(CARRIED, ())):
            raise bad_request('end is true or false; end the input with {"end": true}')
        for name in self.fields:
            if name in record and record[name] != first.get(name) and name not in ("end", self._wanted.names[INPUT]):
                raise bad_request(f"{name} holds for the whole query; send it in the first message")

    def has_unused_keys(self, data: bytes | str) -> bool:
        """Of a record that `parse` has accepted."""
        keys = tuple(parse_json(_text(data).removeprefix("\ufeff").encode()))
        return len({*self._wanted.find(keys).values(), *self._wanted.carried(keys).values()}) < len(keys)


def has_input(record: dict[str, Any]) -> bool:
    return not isinstance(record.get(INPUT), RecordError | None)


def answer_json(answer: Answer, columns: Mapping[str, Any], is_stream: bool = False) -> Iterator[bytes]:
    """In pieces, so that a large output never blocks the event loop for long."""
    if answer.error is not None:
        yield result_json(Result(answer.id, error=answer.error, columns=columns))
        return
    output = {} if is_stream and answer.output is None else {"output": answer.output}
    flags = {name: True for name, is_set in (("truncated", answer.truncated), ("done", is_stream)) if is_set}
    record = {"id": answer.id, **output, **columns, **answer.values, **flags}
    if _bytes_in(record) > _PIECE_BYTES:
        yield from _in_pieces(record)
    else:
        yield b"".join(_in_pieces(record))


def status_of(event: Piece | Answer) -> HTTPStatus:
    if isinstance(event, Piece) or event.error is None:
        return HTTPStatus.OK
    return HTTPStatus.UNPROCESSABLE_ENTITY if event.refused else HTTPStatus.INTERNAL_SERVER_ERROR


def _text(data: bytes | bytearray | str) -> str:
    return data if isinstance(data, str) else data.decode(errors="surrogateescape")


def _bytes_in(output: Any) -> int:
    return sum(map(_bytes_in, output.values())) if isinstance(output, dict) else getattr(output, "nbytes", 0)


def _in_pieces(output: Any) -> Iterator[bytes]:
    if isinstance(output, dict) and output:
        for number, (name, array) in enumerate(output.items()):
            yield b"%b%b:" % (b"," if number else b"{", to_json(str(name)))
            yield from _in_pieces(array)
        yield b"}"
    elif _bytes_in(output) <= _PIECE_BYTES:
        yield to_json(output)
    else:
        steps = max(1, _PIECE_BYTES * len(output) // output.nbytes)
        for start in range(0, len(output), steps):
            yield (b"," if start else b"[") + to_json(output[start : start + steps])[1:-1]
        yield b"]"


def _is_short(query_id: Any) -> bool:
    try:
        return len(str(query_id)) <= _LONGEST_ID
    except RecursionError:
        return False
