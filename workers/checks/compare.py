"""What the checks of step models and of batch models share: comparing two runs, and pacing the checks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from stepline.workers.checks.tolerance import LARGE_ROW, coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import OperationLog, RoundingNoise, eagerly
from stepline.workers.errors import ModelError, RowsMixError, is_device_fault
from stepline.workers.models.kinds import Call, Model
from stepline.workers.values import State, each, tensors

EXACT = tolerance(torch.float32)
UNEXPLAINED_TO_REFUSE = 2
# Noise flips a given near tie in about one try of three, so this many all miss it once in 100 billion times.
_NOISE_TRIES = 64
_NOISE_MARGIN = 4
# The first checks of a running stage may take this long in all. After that, checks get this share of the time.
_OPENING_SECONDS, _SHARE = 0.02, 1 / 300


class Comparer:
    """Runs a model on chosen rows of a call, and tells rounding from a real difference between the results."""

    def __init__(self, model: Model, draws_globally: bool, results: Callable[[Call], State]) -> None:
        """`results` runs a call, and returns all that it gives under names that suit a message.

        A model that draws from torch's global generator gets other numbers in another place or batch size.
        """
        self._model, self._draws_globally, self._results = model, draws_globally, results
        self._unexplained = 0

    def differs_beyond_rounding(self, call: Call, first: State, second: State) -> str | None:
        """The name of a result, of two for the one row of `call`, that differs by more than rounding explains."""
        floats = [tensor.dtype for tensor in (*first.values(), *tensors(call.x))]
        name, distance = worst(first, second)
        if distance <= tolerance(coarsest(self._model.dtype, *floats)):
            return None
        plain = self._run(call, [0], [0])
        for seed in range(_NOISE_TRIES):
            with RoundingNoise(self._model.device.torch_device, seed):
                noisy = self._results(self._seeded(call.copy()))
            if _NOISE_MARGIN * worst(plain, noisy)[1] >= distance:
                return None
        return name

    def _count(self, error: RowsMixError) -> None:
        self._unexplained += 1
        if self._unexplained >= UNEXPLAINED_TO_REFUSE:
            raise error

    def _rounds_alike(self, call: Call, other: Call, kept: Sequence[int]) -> bool:
        """Whether two batches run the same kernels, and none that adds in a changing order for the `kept` rows."""
        logs = []
        for batch in (call, other):
            given = self._seeded(batch.copy())
            with OperationLog() as log:
                self._results(given)
            logs.append(log.entries)
            first, *repeats = (self._run(batch, range(batch.size), kept) for _ in range(3))
            if any(worst(first, repeat)[1] for repeat in repeats):
                return False
        return logs[0] == logs[1]

    def _run(self, call: Call, rows: Sequence[int], kept: Sequence[int]) -> State:
        """The results of a batch of these rows, in the `kept` places."""
        found = self._results(self._seeded(call.rows(rows)))
        for name, tensor in found.items():
            if tensor.shape[:1] != (len(rows),):
                raise ModelError(
                    f"{name} has shape {list(tensor.shape)} in a batch of {len(rows)}, which must come first. "
                    "Look for a squeeze() without a dimension"
                )
        return {
            name: part[list(kept)].to(part.device if part[0].numel() >= LARGE_ROW else "cpu")
            for name, part in found.items()
        }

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


class CheckTimer:
    """Says which batches of a running stage to check, so that the checks take only a small share of its time."""

    def __init__(self) -> None:
        self._batches, self._next_batch = 0, 1
        self._opening_left, self._next_time = _OPENING_SECONDS, 0.0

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


@contextmanager
def skipped_if_it_raises() -> Iterator[None]:
    """A model may refuse an extreme value, and a real query's error is reported when that query runs."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RowsMixError) or is_device_fault(error):
            raise


def unpadded(call: Call, row: int) -> Call:
    """One row as the plain loop gives it to the model: a prompt has no padding."""
    one = call.rows([row])
    length = one.lengths and one.lengths[0]
    return one._replace(x=each(lambda x: x[:, :length], one.x)) if length else one


def one_row(results: State, row: int) -> State:
    return {name: tensor[row : row + 1] for name, tensor in results.items()}


def worst(first: State, second: State, floor: float = 1e-3) -> tuple[str, float]:
    """The result that differs most, and by how much."""
    distances = {name: float(row_distances([first[name]], [second[name]], floor).max()) for name in first}
    return max(distances.items(), key=lambda item: item[1])
