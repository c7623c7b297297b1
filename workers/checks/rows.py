"""Checking that the rows of a step model's batch do not affect each other, at start-up and while it runs."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from stepline.workers.checks.compare import (
    CheckTimer,
    Comparer,
    Results,
    one_row,
    skipped_if_it_raises,
    worst,
)
from stepline.workers.checks.tolerance import coarsest, tolerance
from stepline.workers.checks.tracing import ScalarWatch, eagerly
from stepline.workers.checks.trial import Trial, all_results, concatenate, sample_context
from stepline.workers.errors import USE_KV, ModelError, RowsMixError
from stepline.workers.models.kinds import Call, Model, StepModel, StepResult
from stepline.workers.values import each, tensors

_MOST_BYTES = 2**28


class ModelComparer(Comparer[Call]):
    """The comparisons for a stage's model, of steps or of whole batches."""

    def __init__(self, model: Model, draws_globally: bool, results: Callable[[Call], Results]) -> None:
        super().__init__(model.dtype, model.device.torch_device, draws_globally)
        self._model, self._results = model, results

    def results(self, batch: Call) -> Results:
        if self._draws_globally:
            torch.manual_seed(0)
        return self._results(batch)

    def inputs(self, batch: Call) -> list[Tensor]:
        return tensors(batch.x)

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
        f"{USE_KV}. A model of whole sequences needs per: query"
    )

    _model: StepModel

    def __init__(self, model: StepModel, draws_globally: bool) -> None:
        super().__init__(model, draws_globally, partial(all_results, model))

    def at_start(self, trial: Trial, bounds: dict[int, tuple[int, int]], extremes: bool) -> None:
        """Compare rows of different ages, in each place in the batch, and beside neighbours with `extremes`."""
        mixed, everyone = trial.of_mixed_ages(), range(trial.n)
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


def unpadded(call: Call, row: int) -> Call:
    """One row as the plain loop gives it to the model: a prompt has no padding."""
    one = call.rows([row])
    length = one.lengths and one.lengths[0]
    return one._replace(x=each(lambda x: x[:, :length], one.x)) if length else one


def most_rows(call: Call) -> int:
    """The widest batch to check. A check holds several copies of its state."""
    row_bytes = sum(tensor[0].nbytes for tensor in (*tensors(call.x), *call.state.values()))
    return max(2, _MOST_BYTES // row_bytes)
