"""Which columns of the input a job reads and carries, and where to find them in a header."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from stepline.config import Config
from stepline.config.graph import columns_read, reads_query
from stepline.config.names import QUERY, carried_stages, check_columns, uses
from stepline.config.schema import ALL_COLUMNS
from stepline.errors import SetupError

ID, INPUT = "<id>", "<input>"
"""The roles of two columns. The role of any other is the name of a per-query field, which cannot look like these."""

RESULT_COLUMNS = ("id", "output", "truncated", "error")
_MOST_NAMES_SEEN = 10_000

LazyRecord = tuple[int | None, Callable[[], dict[str, Any]], Callable[[], Mapping[str, Any]]]
"""A record that is not yet parsed: its line number, if the format has lines, and two functions that parse it.

Parsing is put off so that counting and skipping records is cheap. The first function returns the record's values by
role. If the id can be read but the input cannot, the input is a `RecordError`. The second returns the columns that its
result carries, as far as they can be read. Both are valid until the reader moves on.
"""


class RecordError(Exception):
    """Something cannot be read. From a `LazyRecord` it fails that record, and from a reader the whole file."""


class InputColumns:
    """The columns that a job uses. `names` maps each role to a column's name."""

    def __init__(self, config: Config) -> None:
        self.read = columns_read(config)
        """The columns that stages read, which every record must have."""
        fields = [name for stage in config.stages for name in stage.context]
        if any(stage.max_steps for stage in config.stages):
            fields.append("max_steps")
        self.names = {ID: config.fields.id, INPUT: config.fields.input} | {name: name for name in fields + self.read}
        self._config = config
        if not reads_query(config):  # A record then needs no input of its own, and a column stands in for it.
            self.names[INPUT] = self.read[0]
        self._id_is_required = config.fields.id != "id"

        stages = {stage.label for stage in config.stages}
        self._carried = [name for name in config.columns if name not in stages]
        self._taken = {*RESULT_COLUMNS, *carried_stages(config)}
        self._not_columns = set(config.columns) & (stages | {QUERY} - {config.fields.input})
        self._seen: dict[str, None] = {}
        self.carries = bool(self._carried)
        self.uses_names = bool(config.columns) or any(uses(config))
        self.find, self.carried = lru_cache(maxsize=64)(self._find), lru_cache(maxsize=64)(self._find_carried)
        self._picker = lru_cache(maxsize=64)(self._make_picker)

    def _find(self, header: tuple[str, ...]) -> dict[str, int]:
        """Maps each role to its index in `header`."""
        places = {}
        for role, name in self.names.items():
            if len(matches := _matches(name, header)) > 1:
                raise RecordError(f"{len(matches)} columns are called {name!r}; keep one")
            if matches:
                places[role] = matches[0]
        return places

    def _find_carried(self, header: tuple[str, ...]) -> dict[str, int]:
        """Maps the name of each carried column, as the output has it, to its index in `header`."""
        if len(self._seen) < _MOST_NAMES_SEEN:
            self._seen |= dict.fromkeys(header)
        wanted: list[tuple[str, int]] = []
        for name in self._carried:
            if name == ALL_COLUMNS:
                wanted += [(each or f"column {place + 1}", place) for place, each in enumerate(header)]
            else:
                column = self._config.fields.input if name == QUERY else name
                wanted += [(name, place) for place in _matches(column, header)]
        ids, places = _matches(self.names[ID], header), {}
        for name, place in dict.fromkeys(wanted):
            if place in ids and normalize_name(name) == "id":
                continue
            while name in self._taken or name in places:  # Data sets often have their own column `output`.
                name = f"input.{name}"
            places[name] = place
        return places

    def pick(self, record: dict[str, Any]) -> dict[str, Any]:
        """The carried columns of a record."""
        return self._picker(tuple(record))(record)

    def _make_picker(self, header: tuple[str, ...]) -> Callable[[dict[str, Any]], dict[str, Any]]:
        keys = {name: header[place] for name, place in self.carried(header).items()}
        others = [key for key in header if key not in keys]

        def drop_others(record: dict[str, Any]) -> dict[str, Any]:
            picked = record.copy()
            for key in others:
                del picked[key]
            return picked

        if len(others) < len(keys) and list(keys) == list(keys.values()) == [key for key in header if key in keys]:
            return drop_others  # A copy is several times quicker than a new dict.
        return lambda record: {name: record[key] for name, key in keys.items()}

    def bare(self, line: int | None, value: Any, query_id: str | None = None) -> LazyRecord:
        """A record that has no columns but its input, and perhaps an id."""
        by_role = {INPUT: value} if query_id is None else {ID: query_id, INPUT: value}
        return line, partial(self._with_read, by_role), partial(self.pick_roles, by_role)

    def pick_roles(self, by_role: Mapping[str, Any]) -> dict[str, Any]:
        return self.pick(self._by_name(by_role))

    def _by_name(self, by_role: Mapping[str, Any]) -> dict[str, Any]:
        names = self.names | {INPUT: self._config.fields.input}
        return {names[role]: value for role, value in by_role.items()}

    def _with_read(self, by_role: Mapping[str, Any]) -> dict[str, Any]:
        by_name = self._by_name(by_role)
        return {**by_role, **{name: by_name[name] for name in self.read if name in by_name}}

    def has_input(self, header: Iterable[str]) -> bool:
        return bool(_matches(self.names[INPUT], tuple(header)))

    def require(self, header: Sequence[str]) -> dict[str, int]:
        """Like `find`, but raises if a required column is absent, since no row of such a table could be read."""
        places = self.find(tuple(header))
        if INPUT not in places:
            raise RecordError(self.missing(INPUT, header))
        if self._id_is_required and ID not in places:
            raise RecordError(self.missing(ID, header))
        return places

    def problem(self, value: Any, fields: Mapping[str, Any]) -> str | None:
        """Why a record with this input and these fields cannot run, if it cannot."""
        if value is None or isinstance(value, RecordError):
            return str(value or f"{self.names[INPUT]} is null")
        for name in self.read:
            if name not in fields:
                return f"a stage reads {name}, which is missing or null"
        return None

    def missing(self, role: str, header: Iterable[str]) -> str:
        """The error message for a column that `header` lacks."""
        if role == INPUT and self.names[INPUT] in self.read:
            stage, key = next((i, key) for i, key, name in uses(self._config) if name == self.names[INPUT])
            where = self._config.locate(stage, key)
            return f"{where}{key} names {self.names[INPUT]}, and no field is called that (found {_listed(header)})"
        return (
            f"no field is called {self.names[role]!r} (found {_listed(header)}); "
            f"name the right one in the config, as `fields: {{{role.strip('<>')}: NAME}}`"
        )

    def unseen(self) -> list[str]:
        """The config's names that no record has had whose carried columns were asked for."""
        named = [name for name in self.read + self._carried if name not in (ALL_COLUMNS, QUERY)]
        return [name for name in named if name != "id" or name in self.read if not _matches(name, tuple(self._seen))]

    def refuse_bad_names(self, source: str) -> None:
        if not self._seen:
            return
        check_columns(self._config, self._seen | dict.fromkeys(set(self.read) - {*self.unseen()}), source)
        for name in sorted(self._not_columns & self._seen.keys()):
            if name == QUERY:
                raise SetupError(
                    f"{self._locate(name)}query is a record's own input, and {source} also has a column of that name; "
                    "rename the column, or make it the input with `fields: {input: query}`"
                )
            raise SetupError(
                f"{self._locate(name)}{name} is both a stage and a column of {source}; give the stage another name"
            )
        for name in self.unseen():
            close = difflib.get_close_matches(name, [*self._seen, *(each.label for each in self._config.stages)], n=1)
            advice = f"did you mean {close[0]}?" if close else f"its columns are {_listed(self._seen)}"
            raise SetupError(f"{self._locate(name)}{name} is neither a stage nor a column of {source}; {advice}")

    def _locate(self, name: str) -> str:
        """Where `columns` has the name. `check_columns` has refused any other use of it."""
        return self._config.locate_key("columns", self._config.columns.index(name))


def normalize_name(name: str) -> str:
    """Turns a name such as `Max Steps` into `max_steps`."""
    return "_".join(name.replace("-", " ").split()).casefold()


def _matches(name: str, header: tuple[str, ...]) -> list[int]:
    """Where `header` has the name. Letter case and spacing matter only where two names match."""
    if name in header:
        return [place for place, each in enumerate(header) if each == name]
    normal = normalize_name(name)
    return [place for place, each in enumerate(header) if normalize_name(each) == normal]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:10]) or "none"
