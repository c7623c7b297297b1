"""Checking that the rows of a step model's batch do not affect each other, at start-up and while it runs."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from stepline.workers.checks.compare import (
    EXACT,
    Comparer,
    Results,
    one_row,
    skipped_if_it_raises,
    worst,
)
from stepline.workers.checks.history import History
from stepline.workers.checks.recording import Recording
from stepline.workers.checks.structure import Structure, structure_of
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import eagerly
from stepline.workers.checks.trial import BATCH_SIZES, Trial, all_results, concatenate, named_results, sample_context
from stepline.workers.checks.watch import CheckTimer, OutcomeWatch
from stepline.workers.errors import ModelError, RowsMixError, kv_advice
from stepline.workers.models.kinds import Call, Model, StepModel, StepResult
from stepline.workers.values import each, tensors

_MOST_BYTES = 2**28
_LONE_ROWS, _PARTS, _MOST_DRAWING_ROWS = 3, 4, 32


class ModelComparer(Comparer[Call]):
    """The comparisons for a stage's model, of steps or of whole batches."""

    def __init__(
        self, model: Model, draws_globally: bool, results: Callable[[Call], Results], history: History
    ) -> None:
        super().__init__(model.dtype, model.device.torch_device, draws_globally)
        self._model, self._results, self.history = model, results, history
        self._random = random.Random(0)
        self.structure = Structure()
        """Known after `at_start`."""

    def remember(self, call: Call) -> None:
        with self._scope():
            self.history.remember(self, call)

    def check_history(self, call: Call) -> None:
        with self._scope(), skipped_if_it_raises():
            self.history.check(self, call)

    def check_all_rows(self, call: Call) -> None:
        """Run the batch in a few random parts, and check the rows that this changes most."""
        with self._scope(), skipped_if_it_raises():
            together = self._run(call, range(call.size), range(call.size))
            distances = torch.zeros(call.size, dtype=torch.float64, device="cpu")
            order = [call.size - 1, *self._random.sample(range(call.size - 1), call.size - 1)]
            # What many rows set off happens in each large part too, so a few rows go alone.
            parts = [[row] for row in order[:_LONE_ROWS]] + [order[_LONE_ROWS + i :: _PARTS] for i in range(_PARTS)]
            for rows in filter(None, parts):
                rows.sort(key=lambda row: -call.lengths[row] if call.lengths else 0)
                apart = self._run(unpadded(call, *rows), range(len(rows)), range(len(rows)))
                found = [self._fit(together[name][rows], like) for name, like in apart.items()]
                distances[rows] = row_distances(found, [*apart.values()])
            changed = [row for row in distances.argsort(descending=True).tolist() if distances[row] > EXACT]
            # Any row of a model that draws has changed. Of another, even a single one must be enough to refuse it.
            for row in changed[:_MOST_DRAWING_ROWS] if self._draws_globally else (changed * 2)[:2]:
                self._check_row(call, row)

    def results(self, batch: Call) -> Results:
        if self._draws_globally:
            torch.manual_seed(0)
        return self._results(batch)

    def inputs(self, batch: Call) -> list[Tensor]:
        return tensors(batch.x)

    def _check_row(self, call: Call, row: int) -> None:
        self.compare(call, [row])

    def _fit(self, found: Tensor, like: Tensor) -> Tensor:
        """A result from a whole batch, in the form that it has in `like`, which is from a part of it."""
        return found

    def _record(self, call: Call) -> Recording:
        return Recording(partial(self.results, call.copy()), call.size)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        try:
            with eagerly(), self._model.scope():
                yield
        finally:
            if self._draws_globally:
                torch.seed()


class RowCheck(ModelComparer):
    """The check of one step model. Its methods raise `RowsMixError`."""

    advice = (
        "Every operation must treat rows separately. Look for a reduction, softmax or reshape over dimension 0, a "
        "position that is read once for the batch, as in t[0] or t.max(), or an RNN that reads the batch as time. "
        "A model of whole sequences needs per: query"
    )

    _model: StepModel

    def __init__(self, model: StepModel, draws_globally: bool, history: History) -> None:
        super().__init__(model, draws_globally, partial(all_results, model), history)
        self.prefill_structure = Structure()

    def at_start(self, trial: Trial, bounds: dict[int, tuple[int, int]], extremes: bool) -> None:
        """Compare rows of different ages, in each place in the batch, and beside neighbours with `extremes`."""
        mixed, everyone = trial.of_mixed_ages(), range(trial.n)
        self.advice += kv_advice(any(leaf.numel() == trial.n for leaf in mixed.state.values()))  # As a position is.
        with self._scope():
            self._check_initial_state(trial.n)
            if name := self.unrepeatable(mixed):
                raise ModelError(
                    f"{name} differs between two calls with the same arguments, so the model keeps state somewhere "
                    "else or draws random numbers outside torch. Return all state from step, and draw through its "
                    "rng parameter"
                )
            if trial.calls[0].lengths:
                self.compare(trial.calls[0], everyone, everyone)
                self.prefill_structure = self._structure(trial.calls[0])
            self.structure = self._structure(mixed)
            self.history.remember(self, mixed.rows(range(BATCH_SIZES[0])))
            self.compare(mixed, everyone, everyone)
            if extremes:
                self.compare_among_extremes(mixed, {} if trial.has_scalars else bounds)

    def at_full_width(self, trial: Trial, slots: int) -> None:
        mixed = trial.of_mixed_ages()
        if (n := min(slots, most_rows(mixed))) > trial.n:
            with self._scope():
                self.compare_at_width(mixed, n)

    def while_running(self, call: Call, rows: Sequence[int]) -> None:
        with self._scope(), skipped_if_it_raises():
            self.compare(call, rows)

    def _structure(self, call: Call) -> Structure:
        return structure_of(self._record(call.rows(range(BATCH_SIZES[0]))), self._record(call))

    def _alone(self, batch: Call, row: int) -> Call:
        return unpadded(batch, row)

    def _advanced(self, batch: Call) -> Call:
        return batch._replace(state=self._model.run(batch.copy()).state)

    def _differs_alone(self, what: str, batch: Call, alone: Call) -> RowsMixError:
        if alone.lengths and alone.lengths[0] < tensors(batch.x)[0].shape[1]:
            return RowsMixError(f"prefill reads padding: {what} changes with it. Use lengths to mask it out")
        return super()._differs_alone(what, batch, alone)

    def _check_initial_state(self, n: int) -> None:
        model = self._model
        context = sample_context(model, n)
        state = model.initial_state(n, context)
        for row in range(n) if state and not self._draws_globally else ():
            alone = model.initial_state(1, {name: value[row : row + 1] for name, value in context.items()})
            name, distance = worst(one_row(state, row), alone)
            if distance > tolerance(coarsest(model.dtype, state[name].dtype)):
                raise ModelError(f"initial_state gives {name} a value that depends on the row's place in the batch")


class RowMonitor(CheckTimer):
    """Checks a running stage now and then, on its real batches."""

    def __init__(self, model: StepModel, check: RowCheck, trial: Trial, slots: int) -> None:
        super().__init__()
        self._model, self._check, self._slots = model, check, slots
        self._sample, self._changes_arguments = trial.calls[-1].rows([0]), bool(trial.changed)
        self._watch = OutcomeWatch()
        self._random = random.Random(0)
        self.most_rows = min(slots, most_rows(self._sample))
        self.needs_watching = not (check.structure.is_row_wise and check.prefill_structure.is_row_wise)
        """Where the model runs eagerly, every call goes through `watch`."""

    def check(self, call: Call, live: int) -> None:
        """Check one of the call's first `live` rows. Its others, if it has any, are padding."""
        n, row = call.size, self._random.randrange(live)
        self._check.check_history(call)
        self._check.while_running(call, [row, n - 1] if live < n else [row])
        if live == n and call.lengths is None:
            # Rows that are all alike hide a fault, so one of them is replaced by a sample from start-up.
            place = self._random.randrange(1, max(2, n - 1))
            self._check.while_running(self._with_sample(call).rows([*range(place), n, *range(place + 1, n)]), [place])

    def watch(self, call: Call) -> StepResult:
        """Run a step or a prefill, and check it if it has a new outcome, or has changed the model's Python state."""
        model, check = self._model, self._check
        if (check.prefill_structure if call.lengths else check.structure).is_row_wise:
            return model.run(call)
        saved = call.copy() if self._changes_arguments else call
        counters = [leaf for leaf in saved.state.values() if leaf.numel() == saved.size]
        with self._watch(call.size, [*tensors(saved.x), *counters]):
            result = model.run(call)
            with skipped_if_it_raises():
                named_results(model, result)  # For the outcomes in `done` and `flush`.
        if has_changed := check.history.has_changed():
            self._watch.forget()
        if not (self._watch.found_new() or has_changed):
            return result
        # The check may overwrite a buffer in which the model answers.
        y, state, emit = each(torch.clone, result.y), {path: x.clone() for path, x in result.state.items()}, result.emit
        result = StepResult(y, state, None if emit is None else emit.clone())
        check.check_history(saved)
        if call.size > 1:
            check.check_all_rows(saved)
        if call.size > 1 and not call.lengths:
            # Rows that are all alike hide a fault, so a sample from start-up joins them. A model never gets more rows
            # than its slots, so in a full batch the sample replaces the first row.
            is_full = call.size >= self._slots
            check.check_all_rows(self._with_sample(saved).rows(range(is_full, call.size + 1)))
        return result

    def _with_sample(self, call: Call) -> Call:
        return concatenate([call, self._sample if call.cursor else self._sample._replace(cursor=None)])


def unpadded(call: Call, *rows: int) -> Call:
    """Some rows as the model would get them without the others: they are padded only to the longest."""
    part = call.rows(rows)
    length = part.lengths and max(part.lengths)
    return part._replace(x=each(lambda x: x[:, :length], part.x)) if length else part


def most_rows(call: Call) -> int:
    """The widest batch to check. A check holds several copies of its state."""
    row_bytes = sum(tensor[0].nbytes for tensor in (*tensors(call.x), *call.state.values()))
    return max(2, _MOST_BYTES // row_bytes)
