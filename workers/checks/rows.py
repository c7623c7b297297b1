"""Checking that the rows of a batch do not affect each other, on which every result's being right depends.

A row is run in its batch, in a batch of copies of itself, and alone. The first two run the same kernels on the same
shapes, so any difference is proof, however unstable the model. Alone, or in another place, a row meets other kernels,
whose rounding may flip a near tie. Such a difference counts only if added noise cannot reproduce it.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import OperationLog, RoundingNoise, ScalarWatch, eagerly
from stepline.workers.checks.trial import Trial, all_results, concatenate, sample_context
from stepline.workers.errors import ModelError, RowsMixError, is_device_fault
from stepline.workers.models.kinds import Call, StepModel, StepResult
from stepline.workers.values import State, each, tensors

_ADVICE = (
    "Every operation must treat rows separately. Look for a reduction, softmax or reshape over dimension 0, a position "
    "that is read once for the batch, as in t[0] or t.max(), or an RNN that reads the batch as time. "
    "A model of whole sequences needs per: query"
)
_EXACT = tolerance(torch.float32)
# Noise flips a given near tie in about one try of three, so this many all miss it once in 100 billion times.
_NOISE_TRIES = 64
_NOISE_MARGIN = 4
_UNEXPLAINED_TO_REFUSE = 2
_MOST_PLACES = 32
_MOST_BYTES = 2**28
# Large enough to set off a limiter, and still finite in float16.
_EXTREMES = (3e4, -3e4, 0.0, 1e-4)
# The first checks of a running stage may take this long in all. After that, checks get this share of the time.
_OPENING_SECONDS, _SHARE = 0.02, 1 / 300


class RowCheck:
    """The check of one model. Its methods raise `RowsMixError`."""

    def __init__(self, model: StepModel, draws_globally: bool) -> None:
        """A model that draws from torch's global generator gets other numbers in another place or batch size."""
        self._model, self._draws_globally = model, draws_globally
        self._unexplained = 0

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
                with _skipped_if_it_raises():
                    self._check(call, [row], [])

    def at_full_width(self, trial: Trial, slots: int) -> None:
        """Some models mix rows only in a wide batch."""
        mixed = trial.of_mixed_ages()
        n = min(slots, most_rows(mixed))
        if n > trial.n:
            places = sorted({*range(0, n, -(-n // _MOST_PLACES)), n - 1})
            with self._scope(), _skipped_if_it_raises():
                self._check(mixed.rows([row % trial.n for row in range(n)]), [1, n - 1], places)

    def while_running(self, call: Call, rows: Sequence[int]) -> None:
        with self._scope(), _skipped_if_it_raises():
            self._check(call, rows, [])

    def differs_beyond_rounding(self, call: Call, first: State, second: State) -> str | None:
        """The name of a result, of two for the one row of `call`, that differs by more than rounding explains."""
        floats = [tensor.dtype for tensor in (*first.values(), *tensors(call.x))]
        name, distance = _worst(first, second)
        if distance <= tolerance(coarsest(self._model.dtype, *floats)):
            return None
        plain = self._run(call, [0], [0])
        for seed in range(_NOISE_TRIES):
            with RoundingNoise(self._model.device.torch_device, seed):
                noisy = all_results(self._model, self._seeded(call.copy()))
            if _NOISE_MARGIN * _worst(plain, noisy)[1] >= distance:
                return None
        return name

    def _check(self, call: Call, rows: Sequence[int], places: Sequence[int]) -> None:
        """Check these rows where they are, and copies of them in `places`."""
        n = call.size
        together = self._run(call, range(n), rows)
        for number, row in enumerate(rows):
            here, alone = _row(together, number), _alone(call, row)
            copies = self._run(call, [row] * n, [row, *places])
            name, distance = _worst(here, _row(copies, 0), floor=1e-300)
            if distance > _EXACT and self._rounds_alike(call, row):
                raise _mixing(name, "when only other rows do")
            if self._draws_globally:
                continue
            expected = self._run(alone, [0], [0])
            farthest = int(row_distances([*copies.values()], _like(copies, expected)).argmax())
            if what := self.differs_beyond_rounding(alone, _row(copies, farthest), expected):
                is_padded = call.lengths and alone.lengths and alone.lengths[0] < tensors(call.x)[0].shape[1]
                padding = RowsMixError(f"prefill reads padding: {what} changes with it. Use lengths to mask it out")
                self._count(padding if is_padded else _mixing(what, "when a row runs alone"))
            elif distance > _EXACT and (what := self.differs_beyond_rounding(alone, here, expected)):
                self._count(_mixing(what, "when only other rows do"))

    def _count(self, error: RowsMixError) -> None:
        self._unexplained += 1
        if self._unexplained >= _UNEXPLAINED_TO_REFUSE:
            raise error

    def _rounds_alike(self, call: Call, row: int) -> bool:
        """Whether the batch and the row's copies run the same kernels, and none that adds in a changing order."""
        logs = []
        for rows in (range(call.size), [row] * call.size):
            given = self._seeded(call.rows(rows))
            with OperationLog() as log:
                all_results(self._model, given)
            logs.append(log.entries)
            first, *others = (self._run(call, rows, [row]) for _ in range(3))
            if any(_worst(first, other)[1] for other in others):
                return False
        return logs[0] == logs[1]

    def _run(self, call: Call, rows: Sequence[int], kept: Sequence[int]) -> State:
        """The results of a batch of these rows, in the `kept` places, on the CPU."""
        found = all_results(self._model, self._seeded(call.rows(rows)))
        for name, tensor in found.items():
            if tensor.shape[:1] != (len(rows),):
                raise ModelError(
                    f"{name} has shape {list(tensor.shape)} in a batch of {len(rows)}, which must come first. "
                    "Look for a squeeze() without a dimension"
                )
        return {name: tensor[list(kept)].cpu() for name, tensor in found.items()}

    def _seeded(self, call: Call) -> Call:
        if self._draws_globally:
            torch.manual_seed(0)
        return call

    @contextmanager
    def _scope(self) -> Iterator[None]:
        try:
            with eagerly(), self._model.scope():
                yield
        finally:
            if self._draws_globally:
                torch.seed()

    def _check_initial_state(self, n: int) -> None:
        model = self._model
        context = sample_context(model, n)
        state = model.initial_state(n, context)
        for row in range(n) if state and not self._draws_globally else ():
            alone = model.initial_state(1, {name: value[row : row + 1] for name, value in context.items()})
            name, distance = _worst(_row(state, row), alone)
            if distance > tolerance(coarsest(model.dtype, state[name].dtype)):
                raise ModelError(f"initial_state gives {name} a value that depends on the row's place in the batch")

    def _check_repeats(self, call: Call) -> None:
        first, second = (self._run(call, range(call.size), range(call.size)) for _ in range(2))
        distances = row_distances([*first.values()], [*second.values()])
        if (distances > tolerance(coarsest(self._model.dtype))).sum() >= _UNEXPLAINED_TO_REFUSE:
            raise ModelError(
                f"{_worst(first, second)[0]} differs between two calls with the same arguments, so the model keeps "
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
            with _skipped_if_it_raises():
                yield loud._replace(state=self._model.run(loud.copy()).state), row


class RowMonitor:
    """Checks a running stage now and then, on its real batches: start-up cannot foresee every input."""

    def __init__(self, model: StepModel, check: RowCheck, trial: Trial, slots: int) -> None:
        self._model, self._check = model, check
        self._mild, self._changes_arguments = trial.calls[-1].rows([0]), bool(trial.changed)
        self._watch = ScalarWatch()
        self._random = random.Random(0)
        self._batches, self._next_batch = 0, 1
        self._opening_left, self._next_time = _OPENING_SECONDS, 0.0
        self.most_rows = min(slots, most_rows(self._mild))
        self.needs_watching = trial.has_scalars
        """The step makes single numbers of its batch. Where it runs eagerly, every step goes through `watch`."""

    def is_due(self, rows: int) -> bool:
        """Call for every batch. The first, second, fourth and so on are checked, and later ones by the clock."""
        self._batches += rows > 1
        return rows > 1 and self._batches >= self._next_batch and time.monotonic() >= self._next_time

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Charge what happens inside to the checks' share of the time."""
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self._opening_left -= seconds
        if self._opening_left > 0:
            self._next_batch = 2 * self._batches
        else:
            self._next_time = began + seconds / _SHARE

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


@contextmanager
def _skipped_if_it_raises() -> Iterator[None]:
    """A model may refuse an extreme value, and a real query's error is reported when that query runs."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RowsMixError) or is_device_fault(error):
            raise


def _alone(call: Call, row: int) -> Call:
    """One row as the plain loop gives it to the model: a prompt has no padding."""
    one = call.rows([row])
    length = one.lengths and one.lengths[0]
    return one._replace(x=each(lambda x: x[:, :length], one.x)) if length else one


def _row(results: State, row: int) -> State:
    return {name: tensor[row : row + 1] for name, tensor in results.items()}


def _like(results: State, one_row: State) -> list[Tensor]:
    for name, tensor in results.items():
        if tensor.shape[1:] != one_row[name].shape[1:]:
            raise _mixing(f"the shape of {name}", "when a row runs alone")
    return [one_row[name].expand_as(tensor) for name, tensor in results.items()]


def _worst(first: State, second: State, floor: float = 1e-3) -> tuple[str, float]:
    """The result that differs most, and by how much."""
    distances = {name: float(row_distances([first[name]], [second[name]], floor).max()) for name in first}
    return max(distances.items(), key=lambda item: item[1])


def _mixing(what: str, when: str) -> RowsMixError:
    return RowsMixError(f"rows of the batch affect each other: {what} changes {when}. {_ADVICE}")
