"""Where two sequences of outputs part, and by how much."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepline.workers.checks.tolerance import SMALLEST_SCALE, row_scales, value_distances
from stepline.workers.models.plain_loop import join
from stepline.workers.values import Value


class Difference:
    """Floats differ relative to their step's largest value. Integers, NaN and missing steps are equal or 1 apart."""

    def __init__(self, actual: Sequence[Value], expected: Sequence[Value], tolerance: float) -> None:
        self._lengths = len(actual), len(expected)
        shared = min(self._lengths)
        self.distances = torch.ones(max(self._lengths), dtype=torch.float64)
        """One for each step."""
        self.distances[:shared] = 0
        self._fields: list[tuple[str, Tensor, Tensor, Tensor]] = []
        if shared:
            ours, theirs = (_named(join(list(steps[:shared]))) for steps in (actual, expected))
            for name, values in ours.items():
                gaps = _gaps(values, theirs[name])
                self._fields.append((name, values, theirs[name], gaps))
                self.distances[:shared] = self.distances[:shared].maximum(gaps.amax(1))
        self._tolerance = tolerance
        beyond = (self.distances > tolerance).nonzero()
        self.step = int(beyond[0]) if len(beyond) else None
        """The first step that differs by more than the tolerance."""

    @property
    def agreed(self) -> int:
        """The steps before the first divergent one."""
        return len(self.distances) if self.step is None else self.step

    @property
    def largest(self) -> float:
        """The largest difference among the agreed steps."""
        return float(self.distances[: self.agreed].max()) if self.agreed else 0.0

    @property
    def reach(self) -> tuple[float, ...]:
        """Orders differences by how far they agree, down to the values inside a step."""
        if self.step is None:
            return (float("inf"),)
        return (self.step, *self._first_value()) if self.step < min(self._lengths) else (self.step,)

    @property
    def change(self) -> tuple[Any, Any] | None:
        """The first divergent value: the plain loop's, then the pipeline's. None if only the lengths differ."""
        if self.step is None or self.step == min(self._lengths):
            return None
        number, place = self._first_value()
        _, ours, theirs, _ = self._fields[number]
        return theirs[self.step].flatten()[place].item(), ours[self.step].flatten()[place].item()

    def at(self, step: int) -> float:
        return float(self.distances[step]) if step < len(self.distances) else 0.0

    def __str__(self) -> str:
        if self.step is None:
            return f"the largest difference is {self.largest:.1e}"
        if self.change is None:
            return "the pipeline gave {} steps and the plain loop {}".format(*self._lengths)
        number, place = self._first_value()
        name, ours, *_ = self._fields[number]
        index = [int(i) for i in torch.unravel_index(torch.tensor(place), ours.shape[1:])] if ours.dim() > 1 else []
        due, given = map(_show, self.change)
        where = f" in {name or 'y'}{index or ''}" if name or index else ""
        return f"the pipeline gave {given} and the plain loop {due}{where}"

    def _first_value(self) -> tuple[int, int]:
        """The field and the flat place of the first divergent value."""
        return next(
            (number, int(place))
            for number, (*_, gaps) in enumerate(self._fields)
            for place in (gaps[self.step] > self._tolerance).nonzero()[:1]
        )


def _named(value: Value) -> dict[str, Tensor]:
    return value if isinstance(value, dict) else {"": value}


def _gaps(actual: Tensor, expected: Tensor) -> Tensor:
    """`[T, ...]` twice gives `float64[T, values in a step]`."""
    scales = row_scales(expected)
    # A value that passes through zero keeps the rounding of the terms that cancelled there.
    return value_distances(actual, expected, scales.maximum(scales.median()).clamp(min=SMALLEST_SCALE))


def _show(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
