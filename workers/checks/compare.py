"""Finding out whether the rows of a batch affect each other. Stages and `Shared` both depend on their not doing so.

A row is run in its batch, in a batch of copies of itself, and alone. The first two run the same kernels on the same
shapes, so any difference is proof, however unstable the model. Alone, or in another place, a row meets other kernels,
whose rounding may flip a near tie. Such a difference counts only if added noise cannot reproduce it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from stepline.workers.checks.tolerance import LARGE_ROW, SMALLEST_SCALE, coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import OperationLog, RoundingNoise, eagerly
from stepline.workers.errors import ModelError, RowsMixError, is_device_fault

EXACT = tolerance(torch.float32)
# Noise flips a given near tie in about one try of three, so this many all miss it once in 100 billion times.
_NOISE_TRIES = 64
_NOISE_MARGIN = 4
_UNEXPLAINED_TO_REFUSE = 2
_MOST_PLACES = 32
# Large enough to set off a limiter, and still finite in float16.
_EXTREMES = (3e4, -3e4, 0.0, 1e-4)

Results = dict[str, Tensor]
"""All that a model gives for a batch, as `[n, ...]` tensors under names that suit a message."""


class Batch(Protocol):
    @property
    def size(self) -> int: ...

    def rows(self, index: Sequence[int]) -> Self:
        """A copy of these rows."""


B = TypeVar("B", bound=Batch)


class Comparer(Generic[B]):
    """The comparisons, which raise `RowsMixError`. A subclass says how to run a batch."""

    advice: str
    """The way out, with which each message ends."""
    least_precision: torch.dtype | None = None
    """A type whose rounding any operation may have, whatever the types of its tensors."""

    def __init__(self, dtype: torch.dtype | None, device: torch.device, draws_globally: bool = False) -> None:
        """A model that draws from torch's global generator gets other numbers in another place or batch size."""
        self._dtype, self._device, self._draws_globally = dtype, device, draws_globally
        self._unexplained = 0

    def results(self, batch: B) -> Results:
        """Run the model, which may change `batch`."""
        raise NotImplementedError

    def inputs(self, batch: B) -> list[Tensor]:
        raise NotImplementedError

    def compare(self, batch: B, rows: Sequence[int], places: Sequence[int] = ()) -> None:
        """Check these rows where they are, and copies of them in `places`."""
        n = batch.size
        together = self._run(batch, range(n), rows)
        for number, row in enumerate(rows):
            here, alone = one_row(together, number), self._alone(batch, row)
            copies = self._run(batch, [row] * n, [row, *places])
            name, distance = worst(here, one_row(copies, 0), floor=1e-300)
            if distance > EXACT and self._rounds_alike(batch, batch.rows([row] * n), [row]):
                raise self._mixing(name, "when only other rows do")
            if self._draws_globally:
                continue
            expected = self._run(alone, [0], [0])
            farthest = int(row_distances([*copies.values()], self._expanded(expected, copies)).argmax())
            if what := self.differs_beyond_rounding(alone, one_row(copies, farthest), expected):
                self._count(self._differs_alone(what, batch, alone))
            elif distance > EXACT and (what := self.differs_beyond_rounding(alone, here, expected)):
                self._count(self._mixing(what, "when only other rows do"))

    def compare_at_width(self, batch: B, n: int) -> None:
        """Check `n` rows that repeat those of `batch`. Some models mix rows only in a wide batch."""
        places = sorted({*range(0, n, -(-n // _MOST_PLACES)), n - 1})
        with skipped_if_it_raises():
            self.compare(batch.rows([row % batch.size for row in range(n)]), [1, n - 1], places)

    def compare_among_extremes(self, batch: B, bounds: dict[int, tuple[int, int]]) -> None:
        """Check a row whose neighbours have extreme inputs. `bounds` has the valid range of some integer inputs."""
        if self._device.type == "cuda" and (self._log(batch).makes_indices or self._draws_globally):
            return  # On a GPU, a bad index or probability is no exception, but the end of every process that shares it.
        for number, extreme in enumerate(_EXTREMES):
            scaled, row = batch.rows(range(batch.size)), (0, batch.size - 1)[number % 2]
            for i, (x, original) in enumerate(zip(self.inputs(scaled), self.inputs(batch), strict=True)):
                if x.is_floating_point():
                    x *= extreme
                elif i in bounds:
                    x.fill_((bounds[i][1] - 1, bounds[i][1] // 2, 0, 2 % bounds[i][1])[number])
                x[row] = original[row]
            with skipped_if_it_raises():
                self.compare(scaled, [row])
            with skipped_if_it_raises():
                self.compare(self._advanced(scaled), [row])

    def unrepeatable(self, batch: B) -> str | None:
        """The name of a result that differs between two runs of one batch."""
        first, second = (self._run(batch, range(batch.size), range(batch.size)) for _ in range(2))
        differing = row_distances([*first.values()], [*second.values()]) > tolerance(coarsest(self._dtype))
        return worst(first, second)[0] if differing.sum() >= _UNEXPLAINED_TO_REFUSE else None

    def differs_beyond_rounding(self, batch: B, first: Results, second: Results) -> str | None:
        """The name of a result, of two for the one row of `batch`, that differs by more than rounding explains."""
        floats = [tensor.dtype for tensor in (*first.values(), *self.inputs(batch))]
        name, distance = worst(first, second)
        if distance <= tolerance(coarsest(self._dtype, self.least_precision, *floats)):
            return None
        plain = self._run(batch, [0], [0])
        for seed in range(_NOISE_TRIES):
            with eagerly(), RoundingNoise(self._device, seed, self.least_precision):
                noisy = self.results(batch.rows([0]))
            if _NOISE_MARGIN * worst(plain, noisy)[1] >= distance:
                return None
        return name

    def _alone(self, batch: B, row: int) -> B:
        """One row as the model would get it without the others."""
        return batch.rows([row])

    def _advanced(self, batch: B) -> B:
        """The batch with the state that a call on it leaves, if the model has any."""
        return batch

    def _differs_alone(self, what: str, batch: B, alone: B) -> RowsMixError:
        return self._mixing(what, "when a row runs alone")

    def _mixing(self, what: str, when: str) -> RowsMixError:
        return RowsMixError(f"rows of the batch affect each other: {what} changes {when}. {self.advice}")

    def _count(self, error: RowsMixError) -> None:
        self._unexplained += 1
        if self._unexplained >= _UNEXPLAINED_TO_REFUSE:
            raise error

    def _rounds_alike(self, batch: B, other: B, kept: Sequence[int]) -> bool:
        """Whether two batches run the same kernels, and none that adds in a changing order for the `kept` rows."""
        for each in (batch, other):
            first, *repeats = (self._run(each, range(each.size), kept) for _ in range(3))
            if any(worst(first, repeat)[1] for repeat in repeats):
                return False
        return self._log(batch).entries == self._log(other).entries

    def _log(self, batch: B) -> OperationLog:
        given = batch.rows(range(batch.size))
        with eagerly(), OperationLog() as log:
            self.results(given)
        return log

    def _run(self, batch: B, rows: Sequence[int], kept: Sequence[int]) -> Results:
        """The results of a batch of these rows, in the `kept` places."""
        found = self.results(batch.rows(rows))
        for name, tensor in found.items():
            if tensor.shape[:1] != (len(rows),):
                raise ModelError(
                    f"{name} has shape {list(tensor.shape)} in a batch of {len(rows)}, which must be its first "
                    "dimension. Look for a squeeze() without a dimension"
                )
        return {
            name: part[list(kept)].to(part.device if part[0].numel() >= LARGE_ROW else "cpu")
            for name, part in found.items()
        }

    def _expanded(self, row: Results, like: Results) -> list[Tensor]:
        for name, tensor in like.items():
            if tensor.shape[1:] != row[name].shape[1:]:
                raise self._mixing(f"the shape of {name}", "when a row runs alone")
        return [row[name].expand_as(tensor) for name, tensor in like.items()]


@contextmanager
def skipped_if_it_raises() -> Iterator[None]:
    """A model may refuse an extreme value, and a real query's error is reported when that query runs."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RowsMixError) or is_device_fault(error):
            raise


def one_row(results: Results, row: int) -> Results:
    return {name: tensor[row : row + 1] for name, tensor in results.items()}


def worst(first: Results, second: Results, floor: float = SMALLEST_SCALE) -> tuple[str, float]:
    """The result that differs most, and by how much."""
    distances = {name: float(row_distances([first[name]], [second[name]], floor).max()) for name in first}
    return max(distances.items(), key=lambda item: item[1])
