"""Checking that the rows of a batch do not affect each other, on which every result's being right depends.

A row is run in its batch, in a batch of copies of itself, and alone. The first two run the same kernels on the same
shapes, so any difference is proof, however unstable the model. Alone, or in another place, a row meets other kernels,
whose rounding may flip a near tie. Such a difference counts only if added noise cannot reproduce it.
"""

import random
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from stepline.workers.checks.compare import (
    EXACT,
    UNEXPLAINED_TO_REFUSE,
    CheckTimer,
    Comparer,
    one_row,
    skipped_if_it_raises,
    unpadded,
    worst,
)
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import OperationLog, ScalarWatch
from stepline.workers.checks.trial import Trial, all_results, concatenate, sample_context
from stepline.workers.errors import ModelError, RowsMixError
from stepline.workers.models.kinds import Call, StepModel, StepResult
from stepline.workers.values import State, tensors

_ADVICE = (
    "Every operation must treat rows separately. Look for a reduction, softmax or reshape over dimension 0, a position "
    "that is read once for the batch, as in t[0] or t.max(), or an RNN that reads the batch as time. "
    "A transformer can take a parameter kv, which has a position and a cache for each row. "
    "A model of whole sequences needs per: query"
)
_MOST_PLACES = 32
_MOST_BYTES = 2**28
# Large enough to set off a limiter, and still finite in float16.
_EXTREMES = (3e4, -3e4, 0.0, 1e-4)


class RowCheck(Comparer):
    """The check of one model. Its methods raise `RowsMixError`."""

    _model: StepModel

    def __init__(self, model: StepModel, draws_globally: bool) -> None:
        super().__init__(model, draws_globally, partial(all_results, model))

    def at_start(self, trial: Trial, bounds: dict[int, tuple[int, int]], extremes: bool) -> None:
        """Compare rows of different ages, in each place in the batch, and beside neighbours with `extremes`."""
        mixed, everyone = trial.of_mixed_ages(), range(trial.n)
        with self._scope():
            self._check_initial_state(trial.n)
            self._check_repeats(mixed)
            if trial.calls[0].lengths:
                self._check(trial.calls[0], everyone, everyone)
            self._check(mixed, everyone, everyone)
            for call, row in self._among_extremes(mixed, {} if trial.has_scalars else bounds) if extremes else ():
                with skipped_if_it_raises():
                    self._check(call, [row], [])

    def at_full_width(self, trial: Trial, slots: int) -> None:
        """Some models mix rows only in a wide batch."""
        mixed = trial.of_mixed_ages()
        n = min(slots, most_rows(mixed))
        if n > trial.n:
            places = sorted({*range(0, n, -(-n // _MOST_PLACES)), n - 1})
            with self._scope(), skipped_if_it_raises():
                self._check(mixed.rows([row % trial.n for row in range(n)]), [1, n - 1], places)

    def while_running(self, call: Call, rows: Sequence[int]) -> None:
        with self._scope(), skipped_if_it_raises():
            self._check(call, rows, [])

    def _check(self, call: Call, rows: Sequence[int], places: Sequence[int]) -> None:
        """Check these rows where they are, and copies of them in `places`."""
        n = call.size
        together = self._run(call, range(n), rows)
        for number, row in enumerate(rows):
            here, alone = one_row(together, number), unpadded(call, row)
            copies = self._run(call, [row] * n, [row, *places])
            name, distance = worst(here, one_row(copies, 0), floor=1e-300)
            if distance > EXACT and self._rounds_alike(call, call.rows([row] * n), [row]):
                raise _mixing(name, "when only other rows do")
            if self._draws_globally:
                continue
            expected = self._run(alone, [0], [0])
            farthest = int(row_distances([*copies.values()], _like(copies, expected)).argmax())
            if what := self.differs_beyond_rounding(alone, one_row(copies, farthest), expected):
                is_padded = call.lengths and alone.lengths and alone.lengths[0] < tensors(call.x)[0].shape[1]
                padding = RowsMixError(f"prefill reads padding: {what} changes with it. Use lengths to mask it out")
                self._count(padding if is_padded else _mixing(what, "when a row runs alone"))
            elif distance > EXACT and (what := self.differs_beyond_rounding(alone, here, expected)):
                self._count(_mixing(what, "when only other rows do"))

    def _check_initial_state(self, n: int) -> None:
        model = self._model
        context = sample_context(model, n)
        state = model.initial_state(n, context)
        for row in range(n) if state and not self._draws_globally else ():
            alone = model.initial_state(1, {name: value[row : row + 1] for name, value in context.items()})
            name, distance = worst(one_row(state, row), alone)
            if distance > tolerance(coarsest(model.dtype, state[name].dtype)):
                raise ModelError(f"initial_state gives {name} a value that depends on the row's place in the batch")

    def _check_repeats(self, call: Call) -> None:
        first, second = (self._run(call, range(call.size), range(call.size)) for _ in range(2))
        distances = row_distances([*first.values()], [*second.values()])
        if (distances > tolerance(coarsest(self._model.dtype))).sum() >= UNEXPLAINED_TO_REFUSE:
            raise ModelError(
                f"{worst(first, second)[0]} differs between two calls with the same arguments, so the model keeps "
                "state somewhere else or draws random numbers outside torch. Return all state from step, and draw "
                "through its rng parameter"
            )

    def _among_extremes(self, call: Call, bounds: dict[int, tuple[int, int]]) -> Iterator[tuple[Call, int]]:
        """Batches in which one row, whose place is given, is as it was, and the others have extreme inputs."""
        if self._model.device.stream is not None:
            # On a GPU, a bad index or probability is not an exception, but the end of every process that shares it.
            given = call.copy()
            with OperationLog() as log:
                self._model.run(given)
            if log.makes_indices or self._draws_globally:
                return
        for number, extreme in enumerate(_EXTREMES):
            loud, row = call.copy(), (0, call.size - 1)[number % 2]
            for i, (x, mild) in enumerate(zip(tensors(loud.x), tensors(call.x), strict=True)):
                if x.is_floating_point():
                    x *= extreme
                elif i in bounds:
                    x.fill_((bounds[i][1] - 1, bounds[i][1] // 2, 0, 2 % bounds[i][1])[number])
                x[row] = mild[row]
            yield loud, row
            with skipped_if_it_raises():
                yield loud._replace(state=self._model.run(loud.copy()).state), row


class RowMonitor(CheckTimer):
    """Checks a running stage now and then, on its real batches: start-up cannot foresee every input."""

    def __init__(self, model: StepModel, check: RowCheck, trial: Trial, slots: int) -> None:
        super().__init__()
        self._model, self._check = model, check
        self._mild, self._changes_arguments = trial.calls[-1].rows([0]), bool(trial.changed)
        self._watch = ScalarWatch()
        self._random = random.Random(0)
        self.most_rows = min(slots, most_rows(self._mild))
        self.needs_watching = trial.has_scalars
        """The step makes single numbers of its batch. Where it runs eagerly, every step goes through `watch`."""

    def check(self, call: Call, live: int) -> None:
        """Check one of the call's first `live` rows. Its others, if it has any, are padding."""
        n, row = call.size, self._random.randrange(live)
        self._check.while_running(call, [row, n - 1] if live < n else [row])
        if live == n and call.lengths is None:
            # Rows that are all alike hide a fault, so one of them gives way to a mild one from start-up.
            mild = self._mild if call.draws else self._mild._replace(draws=None)
            place = self._random.randrange(1, max(2, n - 1))
            self._check.while_running(concatenate([call, mild]).rows([*range(place), n, *range(place + 1, n)]), [place])

    def watch(self, call: Call) -> StepResult:
        """Run a step, and check it if some single number in it is of a new size."""
        if call.size == 1:
            return self._model.run(call)
        saved = call.copy() if self._changes_arguments else call
        with self._watch:
            result = self._model.run(call)
        if not self._watch.found_new():
            return result
        self.check(saved, saved.size)
        return self._model.run(saved)  # The check may have overwritten a buffer in which the model answers.


def most_rows(call: Call) -> int:
    """The widest batch to check. A check holds several copies of its state."""
    row_bytes = sum(tensor[0].nbytes for tensor in (*tensors(call.x), *call.state.values()))
    return max(2, _MOST_BYTES // row_bytes)


def _like(results: State, single: State) -> list[Tensor]:
    for name, tensor in results.items():
        if tensor.shape[1:] != single[name].shape[1:]:
            raise _mixing(f"the shape of {name}", "when a row runs alone")
    return [single[name].expand_as(tensor) for name, tensor in results.items()]


def _mixing(what: str, when: str) -> RowsMixError:
    return RowsMixError(f"rows of the batch affect each other: {what} changes {when}. {_ADVICE}")
