"""What the readers of all input formats share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

from stepline.config import Config

MAX_RECORD_BYTES = 64 * 1024 * 1024
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it"

Entry = tuple[int | None, Callable[[], dict[str, Any]]]
"""A record's line, if the format has lines, and a call that parses it into the values of `Wanted`'s roles.

Parsing waits for the call, so counting and skipping records is cheap. The call is valid until the reader moves on.
Where the id can be read but the input cannot, the input's value is a `BadRecord`.
"""
Reader = Callable[[Path, "Wanted"], Iterator[Entry]]


class BadRecord(Exception):
    """One record cannot be read. Raised by a reader itself, not by an entry, it condemns the file."""


def bad_entry(line: int | None, reason: str) -> Entry:
    return line, partial(_fail, reason)


def _fail(reason: str) -> NoReturn:
    raise BadRecord(reason)


class Wanted:
    """The columns that a job reads. Their roles are `ID`, `INPUT` and the name of each per-query field."""

    # No field of a model can have these names.
    ID = "<id>"
    INPUT = "<input>"

    def __init__(self, config: Config) -> None:
        fields = [name for stage in config.stages for name in stage.context]
        if any(stage.max_steps for stage in config.stages):
            fields.append("max_steps")
        self.names = {self.ID: config.fields.id, self.INPUT: config.fields.input} | {name: name for name in fields}
        self._id_is_required = config.fields.id != "id"
        self.find = lru_cache(maxsize=64)(self._find)

    def _find(self, header: tuple[str, ...]) -> dict[str, int]:
        """Where each role stands in `header`. Letter case and spacing count only to settle a tie."""
        places = {}
        folded = [fold(name) for name in header]
        for role, name in self.names.items():
            alike = [place for place, each in enumerate(folded) if each == fold(name)]
            matches = [place for place in alike if header[place] == name] or alike
            if len(matches) > 1:
                raise BadRecord(f"{len(matches)} columns are called {name!r}; keep one")
            if matches:
                places[role] = matches[0]
        return places

    def require(self, header: Sequence[str]) -> dict[str, int]:
        """`find`, for a table whose one header must serve all its rows."""
        places = self.find(tuple(header))
        if self.INPUT not in places:
            raise BadRecord(self.missing(self.INPUT, header))
        if self._id_is_required and self.ID not in places:
            raise BadRecord(self.missing(self.ID, header))
        return places

    def missing(self, role: str, header: Iterable[str]) -> str:
        found = ", ".join(repr(name[:40]) for name in list(header)[:10]) or "none"
        return (
            f"no field is called {self.names[role]!r} (found {found}); "
            f"name the right one in the config, as `fields: {{{role.strip('<>')}: NAME}}`"
        )


def fold(name: str) -> str:
    """`Max Steps` as `max_steps`."""
    return "_".join(name.replace("-", " ").split()).casefold()
