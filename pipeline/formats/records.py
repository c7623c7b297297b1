"""What the readers of all input formats share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

from stepline.config import Config

MAX_RECORD_BYTES = 64 * 1024 * 1024
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it"

LazyRecord = tuple[int | None, Callable[[], dict[str, Any]]]
"""A record that is not yet parsed: its line number, if the format has lines, and a function that parses it.

Parsing is put off so that counting and skipping records is cheap. The function returns the record's values by role
(see `InputColumns`), and is valid until the reader moves on. If the id can be read but the input cannot, the input's
value is a `RecordError`.
"""
Reader = Callable[[Path, "InputColumns"], Iterator[LazyRecord]]


class RecordError(Exception):
    """Something cannot be read. From a `LazyRecord` it fails that record, and from a reader the whole file."""


class Renumbered(partial[dict[str, Any]]):
    """The parsing function of a record that stepline 0.3.0 skipped, or merged with the next.

    Job folders store row numbers, and from such a record on, those of 0.3.0 mean other records.
    """


def failing_record(line: int | None, reason: str) -> LazyRecord:
    return line, partial(_fail, reason)


def _fail(reason: str) -> NoReturn:
    raise RecordError(reason)


class InputColumns:
    """The columns that a job reads, and where to find them in a header.

    Each column has a role: `ID`, `INPUT`, or the name of a per-query field. `names` maps roles to column names.
    """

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
        """Maps each role to its index in `header`. Letter case and spacing matter only where two names match."""
        places = {}
        normalized = [normalize_name(name) for name in header]
        for role, name in self.names.items():
            alike = [place for place, each in enumerate(normalized) if each == normalize_name(name)]
            matches = [place for place in alike if header[place] == name] or alike
            if len(matches) > 1:
                raise RecordError(f"{len(matches)} columns are called {name!r}; keep one")
            if matches:
                places[role] = matches[0]
        return places

    def require(self, header: Sequence[str]) -> dict[str, int]:
        """Like `find`, but raises if a required column is absent, since no row of such a table could be read."""
        places = self.find(tuple(header))
        if self.INPUT not in places:
            raise RecordError(self.missing(self.INPUT, header))
        if self._id_is_required and self.ID not in places:
            raise RecordError(self.missing(self.ID, header))
        return places

    def missing(self, role: str, header: Iterable[str]) -> str:
        """The error message for a column that `header` lacks."""
        found = ", ".join(repr(name[:40]) for name in list(header)[:10]) or "none"
        return (
            f"no field is called {self.names[role]!r} (found {found}); "
            f"name the right one in the config, as `fields: {{{role.strip('<>')}: NAME}}`"
        )


def normalize_name(name: str) -> str:
    """Turns a name such as `Max Steps` into `max_steps`."""
    return "_".join(name.replace("-", " ").split()).casefold()
