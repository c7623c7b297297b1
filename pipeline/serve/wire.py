"""Records as they come from a client, and events as they go back. Both follow the rules of a job's files."""

import itertools
from http import HTTPStatus
from typing import Any

from stepline.config import Config
from stepline.formats import Result, result_json
from stepline.formats.json_records import parse_line
from stepline.formats.records import BadRecord, Wanted
from stepline.formats.results import to_json
from stepline.runtime import Finished, Progress, Query
from stepline.serve.refusal import Refusal

END = "<end>"
_LONGEST_ID = 1024


class Records:
    def __init__(self, config: Config) -> None:
        self._wanted = Wanted(config)
        self._wanted.names[END] = "end"
        self._numbers = itertools.count()

    def parse(self, data: bytes | bytearray | str) -> dict[str, Any]:
        """By `Wanted`'s roles, and `END`. A null counts as absent, except as an id."""
        try:
            record = parse_line(data if isinstance(data, str) else data.decode(errors="surrogateescape"), self._wanted)
        except BadRecord as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None
        return {role: value for role, value in record.items() if value is not None or role == Wanted.ID}

    def take_input(self, record: dict[str, Any]) -> Any:
        value = record.pop(Wanted.INPUT, None)
        if value is None or isinstance(value, BadRecord):
            raise Refusal(HTTPStatus.BAD_REQUEST, str(value or f"{self._wanted.names[Wanted.INPUT]} is null"))
        return value

    def query(self, record: dict[str, Any], stream: bool = False, live: bool = False) -> Query:
        value = None if live else self.take_input(record)
        query_id = record.get(Wanted.ID, next(self._numbers))
        if not _is_short(query_id):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"the id is longer than the limit of {_LONGEST_ID} characters")
        fields = {name: each for name, each in record.items() if name not in (Wanted.ID, Wanted.INPUT, END)}
        return Query(value, query_id, fields, stream, live, in_turn=not live)


def has_input(record: dict[str, Any]) -> bool:
    return not isinstance(record.get(Wanted.INPUT), BadRecord | None)


def event_json(event: Finished | Progress) -> bytes:
    if isinstance(event, Progress):
        return b'{"steps":%b}' % to_json(event.output)
    if event.error is not None or not event.query.stream:
        return result_json(Result(event.query.id, event.output, event.truncated, event.error))
    decoded = {} if event.output is None else {"output": event.output}
    return to_json({"id": event.query.id, **decoded, **({"truncated": True} if event.truncated else {}), "done": True})


def status_of(event: Finished | Progress) -> HTTPStatus:
    if isinstance(event, Progress) or event.error is None:
        return HTTPStatus.OK
    return HTTPStatus.UNPROCESSABLE_ENTITY if event.refused else HTTPStatus.INTERNAL_SERVER_ERROR


def _is_short(query_id: Any) -> bool:
    try:
        return len(str(query_id)) <= _LONGEST_ID
    except RecursionError:
        return False
