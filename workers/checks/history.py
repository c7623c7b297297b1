"""Checking that a model's results do not depend on what it ran before, as they do if it keeps state in Python.

A change to that state need not be a fault. It may be a table that is built on first use, or a value kept for plotting.
So the model is put back as it was before its first call, and must then give the same results.
"""

import dis
import re
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from stepline.workers.checks.compare import Comparer, Results, one_row, skipped_if_it_raises, worst
from stepline.workers.checks.mutation import Attributes, Snapshot, changes_state
from stepline.workers.checks.recording import Marks, Recording
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.errors import KEEP_IN_STATE, ModelError, RowsMixError
from stepline.workers.models.adapters import MEMBERS, has
from stepline.workers.models.kinds import Call
from stepline.workers.models.precision import submodules

# A model that changes something at every call, such as a log, is left to the other occasions for a check.
_MOST_CHANGES = 16
_OTHER_READS = ("LOAD_METHOD", "LOAD_CONST")


class History:
    """Make it before the model's first call."""

    def __init__(self, module: Any) -> None:
        self._module, self._tables = module, _apply_max_norm(module)
        self._roots = [module, *(getattr(module, member) for member in (*MEMBERS, "forward") if has(module, member))]
        self._attributes, self._original = Attributes(module), Snapshot(self._roots)
        self._latest, self._changes = self._original, 0
        self._reference: tuple[Call, Results] | None = None

    def refuse_changes(self, run: Callable[[Call], Results], calls: list[Call]) -> None:
        """Refuse what the calls so far have changed, unless it is never read, or is the same whichever comes first."""
        if not (paths := self._attributes.changes()):
            return
        path, built, is_constant = self._first_change(self._attributes) or paths[0], Attributes(self._module), False

        def results(call: Call) -> Results:
            torch.manual_seed(1)
            found = {name: tensor.clone() for name, tensor in run(call.copy()).items()}
            if self._first_change(built):
                raise changes_state(path)
            return found

        def is_as_if_first(call: Call) -> bool:
            later = results(call)
            with self._original.restored():
                name, distance = worst(later, results(call))
            return distance <= tolerance(coarsest(later[name].dtype))

        with skipped_if_it_raises():
            is_constant = all(map(is_as_if_first, calls))
        if not is_constant:
            raise changes_state(path)

    def remember(self, comparer: Comparer[Call], call: Call) -> None:
        """Keep the results of a call at start-up, for `check`."""
        self._reference = call, _results(comparer, call)
        if self._tables:
            self._refuse_shared_tables(Recording(partial(comparer.results, call.copy()), call.size))

    def has_changed(self) -> bool:
        """Whether some Python state has changed since this was last asked. It takes microseconds."""
        if self._changes >= _MOST_CHANGES or self._latest.holds():
            return False
        self._latest, self._changes = Snapshot(self._roots), self._changes + 1
        return True

    def check(self, comparer: Comparer[Call], call: Call) -> None:
        """The call from start-up must give what it gave then, and this one what it would have given as the first."""
        if self._reference:
            self._compare(comparer, *self._reference)
        if not self._original.holds():
            with self._original.restored():
                expected = _results(comparer, call)
            self._compare(comparer, call, expected)

    def _refuse_shared_tables(self, recording: Recording) -> None:
        tables = Marks({recording.value_of(table).memory: name for name, table in self._tables.items()})
        for each in recording.operations:
            is_harmless = "embedding" in each.name or each.op.is_view or each.reads_only_shapes
            if not is_harmless and (name := tables.of(each.operands)):
                raise ModelError(
                    f"max_norm changes the weight of {name} at each lookup, and {each.name} reads that weight too, so "
                    "a query's result would depend on those before it. Normalize the weight once, and remove max_norm"
                )

    def _compare(self, comparer: Comparer[Call], call: Call, expected: Results) -> None:
        found = _results(comparer, call)
        row = int(row_distances([*found.values()], [*expected.values()]).argmax())
        if what := comparer.differs_beyond_rounding(call.rows([row]), one_row(found, row), one_row(expected, row)):
            changed = self._first_change(self._attributes) or "a global, or another value outside its state,"
            raise RowsMixError(
                f"queries affect each other: the model changes {changed} as it runs, and {what} changes with it. "
                f"{KEEP_IN_STATE}"
            )

    def _first_change(self, since: Attributes) -> str | None:
        """The path of a changed value that the model may read."""
        if not (paths := since.changes()):
            return None
        read, written = _attribute_uses(self._original.code)
        unread = written - read
        return next((path for path in paths if not unread.intersection(re.findall(r"\.(\w+)", path))), None)


def _apply_max_norm(model: Any) -> dict[str, Tensor]:
    """Shorten at once the rows that an embedding's `max_norm` would shorten at their first lookup."""
    tables: dict[str, Tensor] = {}
    for name, table in submodules(model, "self").items():
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.max_norm is not None:
            rows = torch.arange(len(table.weight), device=table.weight.device)
            torch.embedding_renorm_(table.weight.data, rows, table.max_norm, table.norm_type)
            table.max_norm, tables[name] = None, table.weight
    return tables


def _results(comparer: Comparer[Call], call: Call) -> Results:
    return {name: tensor.clone() for name, tensor in comparer.results(call.copy()).items()}


def _attribute_uses(functions: list[CodeType]) -> tuple[set[str], set[str]]:
    """The names of the attributes that some code may read, as `getattr` may any string, and of those that it sets."""
    read, written = set[str](), set[str]()
    for code in functions:
        for instruction in dis.get_instructions(code):
            if isinstance(name := instruction.argval, CodeType):
                inner_read, inner_written = _attribute_uses([name])
                read, written = read | inner_read, written | inner_written
            elif isinstance(name, str) and ("ATTR" in instruction.opname or instruction.opname in _OTHER_READS):
                (written if instruction.opname == "STORE_ATTR" else read).add(name)
    return read, written
